"""Small random weights in the files of published models: their config.json but for the sizes, and their leftovers."""

import json

import pytest
import torch
import transformers
from safetensors.torch import save_file

from lmcli.model.files.folder import load_network, save_network
from tests.model import oracle
from tests.model.oracle import SPECIAL, assert_same_logits, load_theirs, ragged_batch

SIZES = {"vocab_size": oracle.VOCAB_SIZE, "hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2}
_ENCODER = {"hidden_act": "gelu", "hidden_dropout_prob": 0.1, "attention_probs_dropout_prob": 0.1}
_ENCODER |= {"initializer_range": 0.02, "max_position_embeddings": 512}
DEBERTA_V3 = _ENCODER | {
    **{"model_type": "deberta-v2", "layer_norm_eps": 1e-7, "type_vocab_size": 0, "position_biased_input": False},
    **{"relative_attention": True, "position_buckets": 256, "max_relative_positions": -1},
    **{"norm_rel_ebd": "layer_norm", "share_att_key": True, "pos_att_type": "p2c|c2p"},
}
ELECTRA = _ENCODER | {
    **{"model_type": "electra", "embedding_size": 16, "layer_norm_eps": 1e-12, "type_vocab_size": 2, "pad_token_id": 0},
    **{"summary_activation": "gelu", "summary_last_dropout": 0.1, "summary_type": "first", "summary_use_proj": True},
}
_DECODER = {"hidden_act": "silu", "attention_dropout": 0.0, "num_key_value_heads": 1, "tie_word_embeddings": True}
_DECODER |= {"torch_dtype": "bfloat16", "use_cache": True, "bos_token_id": SPECIAL.bos, "eos_token_id": SPECIAL.eos}
_QWEN = _DECODER | {"rms_norm_eps": 1e-6, "rope_theta": 1000000, "use_sliding_window": False}
QWEN2 = _QWEN | {"model_type": "qwen2", "max_position_embeddings": 32768, "sliding_window": 32768}
QWEN2 |= {"max_window_layers": 1}
QWEN3 = _QWEN | {"model_type": "qwen3", "max_position_embeddings": 40960, "sliding_window": None, "head_dim": 128}
QWEN3 |= {"max_window_layers": 2, "attention_bias": False, "rope_scaling": None}
LLAMA_3 = _DECODER | {
    **{"model_type": "llama", "head_dim": 64, "rms_norm_eps": 1e-5, "max_position_embeddings": 131072},
    "rope_theta": 500000.0,
    "rope_scaling": {
        **{"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
        "original_max_position_embeddings": 8192,
    },
}
DEBERTA_LEFTOVERS = [
    *(f"deberta.embeddings.{name}" for name in ("position_embeddings.weight", "position_embeddings._weight")),
    *("deberta.embeddings.word_embeddings._weight", "lm_predictions.lm_head.bias"),
    *(f"lm_predictions.lm_head.{name}.{kind}" for name in ("dense", "LayerNorm") for kind in ("weight", "bias")),
    *(
        f"mask_predictions.{name}.{kind}"
        for name in ("dense", "LayerNorm", "classifier")
        for kind in ("weight", "bias")
    ),
]
UNUSED_PROJECTION = ["electra.embeddings_project.weight", "electra.embeddings_project.bias"]
# config.json, the class that holds its weights, the head that lmcli is to find, and tensors that nothing reads.
LAYOUTS = {
    "deberta-v3": (DEBERTA_V3, "DebertaV2Model", None, DEBERTA_LEFTOVERS),
    "electra-small-discriminator": (ELECTRA, "ElectraForPreTraining", None, []),
    "electra-base-discriminator": (ELECTRA | {"embedding_size": 32}, "ElectraForPreTraining", None, UNUSED_PROJECTION),
    "electra-base-generator": (ELECTRA | {"embedding_size": 48}, "ElectraForMaskedLM", "lm", []),
    "qwen2.5": (QWEN2, "Qwen2ForCausalLM", "lm", []),
    "qwen3": (QWEN3, "Qwen3ForCausalLM", "lm", []),
    "llama-3.2": (LLAMA_3, "LlamaForCausalLM", "lm", []),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_it_comes_in_without_a_warning_and_goes_back_out(name, tmp_path, messages):
    entries, class_name, head, leftovers = LAYOUTS[name]
    is_bare = class_name == "DebertaV2Model"  # whose file names no class, and keeps the backbone's prefix
    (tmp_path / "config.json").write_text(
        json.dumps(SIZES | entries | ({} if is_bare else {"architectures": [class_name]}))
    )
    source = oracle.randomise(getattr(transformers, class_name)(transformers.AutoConfig.from_pretrained(tmp_path)))
    dtype = getattr(torch, entries.get("torch_dtype", "float32"))
    tensors = {"deberta." * is_bare + key: own.to(dtype, copy=True) for key, own in source.state_dict().items()}
    save_file(tensors | {key: torch.ones(2, 2) for key in leftovers}, tmp_path / "model.safetensors")

    network = load_network(tmp_path)
    config = network.config
    assert (config.heads, messages) == ((head,) if head else (), [])
    # DeBERTa has no last position, and its buckets widen from a distance of 128 and end at 512.
    batch = ragged_batch(config, (512 if name.startswith("electra") else 540, 1, 9))
    assert_same_logits(network, load_theirs(tmp_path, head, config.causal)[0], head, batch)
    save_network(network, tmp_path / "ours", SPECIAL)
    again, unexpected = load_theirs(tmp_path / "ours", head, config.causal)
    assert not unexpected
    assert_same_logits(network, again, head, batch)
