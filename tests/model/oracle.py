"""Small random models, and the same logits from lmcli and from transformers."""

from copy import deepcopy
from dataclasses import replace

import numpy as np
import torch
import transformers

from lmcli.data.packing import TokenSequence, pack
from lmcli.data.tokenizer import SpecialIds
from lmcli.model.architectures import new_config
from lmcli.model.network import Network

VOCAB_SIZE, MAX_LENGTH = 61, 24
SPECIAL = SpecialIds(pad=1, unk=0, cls=2, sep=3, mask=4, bos=5, eos=6)
LABELS = ("yes", "no", "maybe")

_SHAPE = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
_POSITIONS = {"max_position_embeddings": MAX_LENGTH}
# Epsilons and bases are far from the defaults, so that one that is not read shows in the logits.
_BERT = _SHAPE | _POSITIONS | {"intermediate_size": 40, "layer_norm_eps": 1e-2}
_ROBERTA = _BERT | {"max_position_embeddings": MAX_LENGTH + 2, "type_vocab_size": 1}
_GPT = _SHAPE | _POSITIONS | {"layer_norm_epsilon": 1e-2}
_LLAMA = (
    _SHAPE | _POSITIONS | {"intermediate_size": 40, "num_key_value_heads": 2, "rms_norm_eps": 1e-2, "rope_theta": 50.0}
)
DISENTANGLED = {
    **{"relative_attention": True, "pos_att_type": "p2c|c2p", "share_att_key": True, "norm_rel_ebd": "layer_norm"},
    **{"position_biased_input": False, "position_buckets": 8, "max_relative_positions": 15},
}
SMALL = {
    "bert": _BERT,
    "distilbert": _SHAPE | _POSITIONS | {"hidden_dim": 40},
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
    "modernbert": {
        **_SHAPE,
        **_POSITIONS,
        **{"num_hidden_layers": 3, "intermediate_size": 40, "norm_eps": 1e-2, "local_attention": 6},
        **{"global_attn_every_n_layers": 2, "global_rope_theta": 300.0, "local_rope_theta": 20.0},
        **{"cls_token_id": SPECIAL.cls, "sep_token_id": SPECIAL.sep},
    },
    "mpnet": _BERT | {"max_position_embeddings": MAX_LENGTH + 2},
    "deberta-v2": _BERT | DISENTANGLED,
    "electra": _BERT | {"embedding_size": 16},
    "albert": _BERT | {"embedding_size": 16, "num_hidden_layers": 3},
    "openai-gpt": _GPT,
    "gpt2": _GPT,
    "llama": _LLAMA,
    "qwen2": _LLAMA,
    "qwen3": _LLAMA | {"head_dim": 12},
    "t5": {
        **{"d_model": 32, "num_layers": 2, "num_decoder_layers": 3, "num_heads": 3, "d_kv": 8, "d_ff": 40},
        **{"relative_attention_num_buckets": 8, "relative_attention_max_distance": 12, "layer_norm_epsilon": 1e-2},
        **{"n_positions": MAX_LENGTH, "decoder_start_token_id": SPECIAL.pad},
    },
    "bart": {
        **_POSITIONS,
        **{"d_model": 32, "encoder_layers": 2, "decoder_layers": 3, "decoder_start_token_id": SPECIAL.eos},
        **{"encoder_attention_heads": 4, "decoder_attention_heads": 4, "encoder_ffn_dim": 40, "decoder_ffn_dim": 40},
    },
}
DECODERS = ("openai-gpt", "gpt2", "llama", "qwen2", "qwen3")
ENCODER_DECODERS = ("t5", "bart")


def randomise(model):
    """Fresh models have zero biases, unit norms and tiny matrices, behind which mistakes hide."""
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        is_gain = parameter.ndim == 1 and name.endswith("weight")
        parameter.data.normal_(float(is_gain), 0.25, generator=generator)
    return model.eval()


def auto_class(head, causal, family=None):
    kinds = {
        "lm": "ForSeq2SeqLM" if family in ENCODER_DECODERS else "ForCausalLM" if causal else "ForMaskedLM",
        "nsp": "ForNextSentencePrediction",
        "sequence": "ForSequenceClassification",
        "token": "ForTokenClassification",
        "span": "ForQuestionAnswering",
        "choice": "ForMultipleChoice",
    }
    return getattr(transformers, f"AutoModel{kinds.get(head, '')}")


def their_model(family, head, **settings):
    ids = {"pad_token_id": SPECIAL.pad, "bos_token_id": SPECIAL.bos, "eos_token_id": SPECIAL.eos}
    labels = {"id2label": dict(enumerate(LABELS))} if head in ("sequence", "token") else {}
    settings = {"vocab_size": VOCAB_SIZE} | ids | labels | SMALL[family] | settings
    causal = family in DECODERS or settings.get("is_decoder")
    config = transformers.AutoConfig.for_model(family, **deepcopy(settings))  # it adds to nested ones
    return randomise(auto_class(head, causal, family).from_config(config))


def our_network(arch, heads, **options):
    shape = {
        "vocab_size": VOCAB_SIZE,
        "layers": 2,
        "width": 32,
        "attention_heads": 2,
        "max_length": MAX_LENGTH,
    }
    config = new_config(arch, heads=heads, **shape | options)
    if {"sequence", "token"} & set(heads):
        config = replace(config, labels=LABELS)
    return randomise(Network(config))


def load_theirs(folder, head, causal):
    their_class = auto_class(head, causal, transformers.AutoConfig.from_pretrained(folder).model_type)
    model, report = their_class.from_pretrained(folder, output_loading_info=True, dtype=torch.float32)
    assert not report["missing_keys"]
    assert not report["mismatched_keys"]
    return model.eval(), report["unexpected_keys"]


def ragged_batch(config, lengths=(7, 1, MAX_LENGTH, 12)):
    """Pairs of ids and segments."""
    generator = np.random.default_rng(0)
    end = [SPECIAL.eos] if config.encoder_layers else []  # where transformers' classifiers look
    return [
        (
            np.append(generator.integers(len(SPECIAL), VOCAB_SIZE, length - len(end)), end).astype(np.int64),
            (np.arange(length) > length // 2) * int(config.segment_count > 1),
        )
        for length in lengths
    ]


@torch.no_grad()
def our_logits(network, head, batch):
    """[sequences, outputs] for the heads that pool, else [tokens, outputs]; hidden states for no head."""
    rows = network.config.pooled_rows if head in ("sequence", "choice", "nsp") else np.arange
    packed = pack([TokenSequence(ids, rows(len(ids)), segments) for ids, segments in batch])
    hidden = network(packed)
    if head in ("sequence", "choice"):
        return network.sequence_logits(hidden, packed)
    readers = {"lm": network.lm_logits, "nsp": network.nsp_logits}
    readers |= dict.fromkeys(("token", "span"), network.token_logits)
    return readers[head](hidden) if head in readers else hidden


@torch.no_grad()
def their_logits(model, head, batch):
    def padded(arrays, value):
        tensors = [torch.as_tensor(array, dtype=torch.long) for array in arrays]
        return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=value)

    ids, segments = zip(*batch, strict=True)
    mask = padded(map(np.ones_like, ids), 0)
    inputs = {"input_ids": padded(ids, model.config.pad_token_id or 0), "attention_mask": mask}
    if getattr(model.config, "type_vocab_size", 0) > 1:
        inputs["token_type_ids"] = padded(segments, 0)
    if model.config.is_encoder_decoder and head == "lm":
        inputs["decoder_input_ids"] = model.prepare_decoder_input_ids_from_labels(inputs["input_ids"])
    if head == "choice":
        return model(**{name: options[None] for name, options in inputs.items()}).logits.T
    output = model(**inputs)
    if head in ("sequence", "nsp"):
        return output.logits
    if head == "span":
        return torch.stack([output.start_logits, output.end_logits], dim=-1)[mask.bool()]
    return (output.logits if head in ("lm", "token") else output.last_hidden_state)[mask.bool()]


def assert_same_logits(network, model, head, batch=None):
    batch = batch or ragged_batch(network.config)
    expected = their_logits(model, head, batch)
    assert expected.std() > (0.01 if head == "choice" else 0.1)  # one output varies only between sequences
    torch.testing.assert_close(our_logits(network, head, batch), expected, atol=1e-4, rtol=0)
