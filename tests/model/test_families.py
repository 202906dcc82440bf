"""Every family and head against transformers, in both directions."""

import json
from dataclasses import replace

import pytest
import torch

from lmcli.errors import InputError
from lmcli.model.architectures import ARCHITECTURES
from lmcli.model.families import FAMILIES, config_from_json, config_to_json
from lmcli.model.files.folder import load_network, save_network
from lmcli.model.network import Network
from tests.model import oracle
from tests.model.oracle import LABELS, SPECIAL, assert_same_logits, load_theirs, our_network, their_model

TASK_HEADS = ("lm", "sequence", "token", "span")
# Of the four pairs in a head of 8, one keeps its speed, one is blended and two are slowed.
LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 0.5, "high_freq_factor": 2.0}
LLAMA_3 |= {"original_max_position_embeddings": 16}
NOT_IN_TRANSFORMERS = {("openai-gpt", "token"), ("openai-gpt", "span")}
NOT_IN_TRANSFORMERS |= {(family, head) for family in oracle.ENCODER_DECODERS for head in ("token", None)}
PLAIN_DEBERTA = {
    "relative_attention": False,
    "pos_att_type": None,
    "norm_rel_ebd": "none",
    "position_biased_input": True,
}
CASES = [
    (family, head, {})
    for family in FAMILIES
    for head in (*TASK_HEADS, None)
    if (family, head) not in NOT_IN_TRANSFORMERS and (family, head) not in (("bert", None), ("albert", None))
]
CASES += [
    (family, "lm", {"tie_word_embeddings": family.startswith(("llama", "qwen"))})
    for family in FAMILIES
    if family != "bart"
]
CASES += [(family, "choice", {}) for family in FAMILIES if "choice" in FAMILIES[family].heads]
CASES += [
    ("bert", "nsp", {}),
    ("bert", "pooler", {}),
    ("bert", "lm", {"is_decoder": True}),
    ("bert", "token", {"is_decoder": True}),
    ("bert", "lm", {"hidden_act": "relu"}),
    ("bert", "lm", {"hidden_act": "gelu_fast"}),
    ("bert", "sequence", {"id2label": {0: "similarity"}}),
    ("distilbert", "lm", {"activation": "relu", "sinusoidal_pos_embds": True}),
    ("roberta", "lm", {"hidden_act": "gelu_pytorch_tanh", "is_decoder": True}),
    ("roberta", "lm", {"pad_token_id": 0}),
    ("modernbert", "sequence", {"classifier_pooling": "mean", "classifier_activation": "silu"}),
    ("modernbert", "lm", dict.fromkeys(("norm_bias", "attention_bias", "mlp_bias", "classifier_bias"), True)),
    ("modernbert", "lm", {"decoder_bias": False, "local_attention": 9}),
    ("modernbert", "lm", {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}),
    ("mpnet", "lm", {"hidden_act": "relu"}),
    ("deberta-v2", "lm", {"legacy": False, "hidden_act": "relu"}),
    ("deberta-v2", "lm", {"position_buckets": -1, "max_relative_positions": 5}),
    ("deberta-v2", "lm", {"position_buckets": 20, "max_relative_positions": -1}),
    ("deberta-v2", "token", {"position_biased_input": True, "type_vocab_size": 2}),
    ("deberta-v2", "sequence", {"pooler_hidden_act": "tanh", "pos_att_type": ["p2c", "c2p"]}),
    ("deberta-v2", "lm", PLAIN_DEBERTA),
    ("electra", "lm", {"embedding_size": 32, "hidden_act": "relu"}),
    ("electra", "lm", {"is_decoder": True}),
    ("albert", "pooler", {}),
    ("albert", "lm", {"embedding_size": 32, "hidden_act": "relu"}),
    ("openai-gpt", "lm", {"afn": "swish"}),
    ("gpt2", "lm", {"n_inner": 32, "activation_function": "gelu", "reorder_and_upcast_attn": True}),
    ("llama", "lm", {"head_dim": 12, "num_key_value_heads": 1, "attention_bias": True, "mlp_bias": True}),
    ("llama", "lm", {"rope_scaling": LLAMA_3}),
    ("qwen2", "lm", {"head_dim": 12, "sliding_window": 4, "max_window_layers": 0}),
    ("qwen3", "lm", {"attention_bias": True}),
    ("t5", "lm", {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}),
    ("t5", "lm", {"feed_forward_proj": "gated-silu"}),
    ("bart", "lm", {"scale_embedding": True, "activation_function": "relu", "activation_dropout": 0.2}),
]


def case_name(value):
    return ",".join(value) or "plain" if isinstance(value, dict | tuple) else None


@pytest.mark.parametrize(("family", "head", "settings"), CASES, ids=case_name)
def test_their_model_comes_in_and_goes_back_out(family, head, settings, tmp_path, messages):
    model = their_model(family, head, **settings)
    model.save_pretrained(tmp_path / "theirs")
    network = load_network(tmp_path / "theirs")
    assert network.config.heads == ((head,) if head else ())
    assert not messages
    assert_same_logits(network, model, head)

    save_network(network, tmp_path / "ours", SPECIAL)
    assert load_network(tmp_path / "ours").config == network.config
    if head is None and family.endswith(("roberta", "mpnet")):
        return  # its bare class has a pooler, which no head reads and which we leave behind
    again, unexpected = load_theirs(tmp_path / "ours", head, network.config.causal)
    assert not unexpected
    assert again.config.architectures == [type(model).__name__]
    assert again.config.id2label == model.config.id2label
    assert_same_logits(network, again, head)


@pytest.mark.parametrize("head", TASK_HEADS)
@pytest.mark.parametrize(("arch", "causal"), [*((arch, None) for arch in ARCHITECTURES), ("bert", True)])
def test_our_model_survives_a_save(arch, causal, head, tmp_path, messages):
    network = our_network(arch, (head,), causal=causal, dropout=0.25, max_length=80)
    config = network.config
    save_network(network, tmp_path, SPECIAL)
    loaded = load_network(tmp_path)
    assert loaded.config == config
    assert not messages
    torch.testing.assert_close(loaded.state_dict(), network.state_dict(), rtol=0, atol=0)

    claimed = json.loads((tmp_path / "config.json").read_text())["architectures"]
    if (config.family, head) in NOT_IN_TRANSFORMERS or (causal and head == "sequence"):
        assert claimed in (["BertModel"], ["OpenAIGPTModel"])
    else:
        model, unexpected = load_theirs(tmp_path, head, config.causal)
        assert (claimed, list(unexpected)) == ([type(model).__name__], [])
        assert_same_logits(network, model, head, oracle.ragged_batch(config, (80, 1, 9)))


def test_a_bert_with_both_objectives_serves_either(tmp_path):
    network = our_network("bert", ("lm", "nsp"))
    save_network(network, tmp_path, SPECIAL)
    assert load_network(tmp_path).config == network.config
    for head in network.config.heads:
        model, _ = load_theirs(tmp_path, head, causal=False)
        assert model.config.architectures == ["BertForPreTraining"]
        assert_same_logits(network, model, head)


def test_transformers_cannot_mistake_a_last_token_classifier_for_its_own(tmp_path):
    save_network(our_network("bert", ("sequence",), causal=True), tmp_path, SPECIAL)
    _, report = oracle.auto_class("sequence", True).from_pretrained(tmp_path, output_loading_info=True)
    assert "classifier.weight" in report["missing_keys"]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_new_head_on_a_pretrained_config_is_the_familys_own(family, tmp_path):
    their_model(family, "lm").save_pretrained(tmp_path / "pretrained")
    config = replace(load_network(tmp_path / "pretrained").config, heads=("sequence",), labels=LABELS)
    config = replace(config, dropout=0.3, attention_dropout=0.2, classifier_dropout=0.4)
    if family == "t5":  # which has one rate
        config = replace(config, attention_dropout=0.3, mlp_dropout=0.3)
    network = oracle.randomise(Network(config))
    save_network(network, tmp_path / "tuned", SPECIAL)
    assert load_network(tmp_path / "tuned").config == config
    assert_same_logits(network, load_theirs(tmp_path / "tuned", "sequence", config.causal)[0], "sequence")


@pytest.mark.parametrize("family", FAMILIES)
def test_absent_keys_have_transformers_defaults(family):
    defaults = oracle.transformers.AutoConfig.for_model(family).to_dict()
    assert config_from_json({"model_type": family}) == config_from_json(defaults)


def test_modernbert_is_read_and_written_in_both_spellings():
    old = {"model_type": "modernbert", **oracle.SMALL["modernbert"]}
    config = config_from_json(old)
    assert (config.windows, config.rotary_bases) == ((None, 3, None), (300, 20, 300))
    assert config_from_json(old | {"local_rope_theta": None}).rotary_bases == (300, 300, 300)
    written = config_to_json(config)
    old_keys = ("global_attn_every_n_layers", "global_rope_theta", "local_rope_theta")
    for absent in (old_keys, ("layer_types", "rope_parameters")):
        assert config_from_json({key: written[key] for key in written if key not in absent}) == config


def test_llama_is_read_and_written_in_both_spellings():
    written = config_to_json(config_from_json({"model_type": "llama", "rope_theta": 50}))
    assert written["rope_theta"] == written["rope_parameters"]["rope_theta"] == 50


def test_llama_3s_scaling_is_read_and_written_in_both_spellings():
    config = config_from_json({"model_type": "llama", "rope_theta": 50, "rope_scaling": LLAMA_3})
    assert config.rotary_scaling == (8, 0.5, 2, 16)
    written = config_to_json(config)
    assert written["rope_scaling"] == LLAMA_3
    for absent in (("rope_theta", "rope_scaling"), ("rope_parameters",)):
        assert config_from_json({key: written[key] for key in written if key not in absent}) == config


def test_a_second_dropout_rate_is_not_merged_in_silence(messages):
    assert config_from_json({"model_type": "gpt2", "embd_pdrop": 0, "resid_pdrop": 0.2}).dropout == 0.2
    assert "embd_pdrop is 0.0" in messages[0]


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("mamba", {}, "family 'mamba' is not implemented. lmcli reads bert, "),
        (None, {}, "has no model_type"),
        ("llama", {"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "needs a factor, a low_freq_factor and"),
        ("llama", {"rope_scaling": LLAMA_3, "original_max_position_embeddings": 8}, "original_max_position"),
        ("modernbert", {"rope_scaling": LLAMA_3}, 'rotary scaling = "llama3"'),
        ("qwen2", {"rope_scaling": {"type": "yarn", "factor": 4.0}}, 'rotary scaling = "yarn"'),
        ("qwen2", {"use_sliding_window": True}, "use_sliding_window"),
        ("qwen3", {"layer_types": ["sliding_attention"] * 32}, "layer_types"),
        ("mpnet", {"relative_attention_num_buckets": 64}, "relative_attention_num_buckets"),
        ("mpnet", {"is_decoder": True}, "is_decoder"),
        ("albert", {"num_hidden_groups": 2}, "num_hidden_groups"),
        ("albert", {"inner_group_num": 2}, "inner_group_num"),
        ("albert", {"embedding_size": 0}, "embedding_size"),
        ("electra", {"summary_type": "mean"}, "summary_type"),
        ("electra", {"position_embedding_type": "relative_key"}, "relative_key"),
        ("deberta", {}, "family 'deberta' is not implemented"),
        ("deberta-v2", {"conv_kernel_size": 3}, "conv_kernel_size"),
        ("deberta-v2", {"embedding_size": 128}, "embedding_size"),
        ("deberta-v2", {"attention_head_size": 32}, "attention_head_size"),
        ("deberta-v2", {"pos_att_type": "c2p"}, "pos_att_type"),
        ("deberta-v2", oracle.DISENTANGLED | {"pos_att_type": "c2p"}, "pos_att_type"),
        ("deberta-v2", oracle.DISENTANGLED | {"share_att_key": False}, "share_att_key"),
        ("deberta-v2", oracle.DISENTANGLED | {"norm_rel_ebd": None}, "norm_rel_ebd"),
        ("deberta-v2", oracle.DISENTANGLED | {"position_buckets": 7}, "position_buckets"),
        ("deberta-v2", oracle.DISENTANGLED | {"position_buckets": 64}, "do not fill 64 buckets"),
        ("llama", {"rope_scaling": {"type": "linear", "factor": 2}}, 'rotary scaling = "linear"'),
        ("llama", {"rope_parameters": {"rope_type": "yarn"}}, 'rotary scaling = "yarn"'),
        ("llama", {"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ("llama", {"rope_interleaved": True}, "rope_interleaved"),
        ("llama", {"is_causal": False}, "is_causal"),
        ("llama", {"quantization_config": {"quant_method": "gptq"}}, "quantization_config"),
        ("llama", {"num_key_value_heads": 5}, "cannot share 5"),
        ("modernbert", {"rope_parameters": {"sliding_attention": {"rope_type": "yarn"}}}, "rotary scaling"),
        ("modernbert", {"rope_scaling": {"type": "linear"}}, "rotary scaling"),
        ("modernbert", {"layer_types": ["full_attention"]}, "lists 1 layers, not 22"),
        ("modernbert", {"layer_types": ["chunked_attention"] * 22}, "layer_types"),
        ("modernbert", {"global_attn_every_n_layers": 0}, "global_attn_every_n_layers"),
        ("modernbert", {"classifier_pooling": "max"}, "classifier_pooling"),
        ("bert", {"position_embedding_type": "relative_key"}, "relative_key"),
        ("bert", {"add_cross_attention": True}, "add_cross_attention"),
        ("bert", {"hidden_act": "mish"}, 'hidden_act = "mish"'),
        ("bert", {"pruned_heads": {"0": [1]}}, "pruned_heads"),
        ("bert", {"auto_map": {"AutoModel": "custom.Model"}}, "auto_map"),
        ("bert", {"hidden_size": "768"}, 'hidden_size must be a whole number, not "768"'),
        ("bert", {"num_hidden_layers": True}, "num_hidden_layers must be a whole number"),
        ("bert", {"layer_norm_eps": -1}, "layer_norm_eps must be a number"),
        ("bert", {"num_attention_heads": 7}, "into 7 heads"),
        ("gpt2", {"scale_attn_weights": False}, "scale_attn_weights"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
    ],
)
def test_what_is_not_implemented_is_refused(family, settings, message):
    with pytest.raises(InputError, match=message):
        config_from_json({"model_type": family} | settings)
