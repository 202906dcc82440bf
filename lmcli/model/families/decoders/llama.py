"""Llama: a rotary decoder with RMS norms, a gated MLP and grouped key/value heads."""

from typing import Any

from lmcli.errors import InputError
from lmcli.model.config import ModelConfig, RotaryScaling
from lmcli.model.families.family import Family, StoredHead
from lmcli.model.families.settings import Settings

_SCALING_KEYS = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")


def _scaling(settings: Settings, entries: Settings, max_length: int) -> RotaryScaling:
    factor, low, high = (entries.take(key, 0.0) for key in _SCALING_KEYS[:3])
    scaling = RotaryScaling(factor, low, high, entries.take(_SCALING_KEYS[3], max_length))
    if not (factor and 0 < low < high and scaling.trained_length):
        raise InputError(
            "Llama 3's rotary scaling needs a factor, a low_freq_factor and a larger high_freq_factor. Correct them."
        )
    settings.require(_SCALING_KEYS[3], scaling.trained_length)  # transformers 5 would prefer this one, and 4 not
    return scaling


def _derive(settings: Settings, fields: dict[str, Any]) -> dict[str, Any]:
    parameters = settings.take("rope_parameters", {})
    base, kind, entries = settings.rotary(parameters, settings.take("rope_theta", 10e3), "llama3")
    return {
        "key_value_heads": settings.take("num_key_value_heads", fields["key_value_heads"]),
        "head_size": settings.take("head_dim", fields["head_size"]),
        "rotary_bases": (base,) * fields["layers"],
        "rotary_scaling": _scaling(settings, entries, fields["max_length"]) if kind == "llama3" else None,
    }


def _describe(config: ModelConfig) -> dict[str, Any]:
    """transformers 4 reads `rope_theta` and `rope_scaling`, and 5 `rope_parameters`."""
    base, scaling = config.rotary_bases[0], config.rotary_scaling
    scaled = {"rope_type": "llama3", **dict(zip(_SCALING_KEYS, scaling, strict=True))} if scaling else {}
    return {
        "num_key_value_heads": config.key_value_heads,
        "head_dim": config.head_size,
        "rope_theta": base,
        **({"rope_scaling": scaled} if scaled else {}),
        "rope_parameters": {"rope_type": "default", "rope_theta": base} | scaled,
    }


LLAMA = Family(
    model_type="llama",
    class_prefix="Llama",
    fixed={
        "causal": True,
        "norm": "rms",
        "norm_bias": False,
        "pre_norm": True,
        "gated": True,
        "pooling": "last",
        "sequence_bias": False,
    },
    keys={
        "vocab_size": ("vocab_size", 32000),
        "width": ("hidden_size", 4096),
        "layers": ("num_hidden_layers", 32),
        "attention_heads": ("num_attention_heads", 32),
        "mlp_width": ("intermediate_size", 11008),
        "max_length": ("max_position_embeddings", 2048),
        "norm_epsilon": ("rms_norm_eps", 1e-6),
        "activation": ("hidden_act", "silu"),
        "attention_bias": ("attention_bias", False),
        "mlp_bias": ("mlp_bias", False),
        "dropout": ("lmcli_residual_dropout", 0.0),  # transformers' Llama has none
        "attention_dropout": ("attention_dropout", 0.0),
        "classifier_dropout": ("classifier_dropout", 0.0),
        "tied": ("tie_word_embeddings", False),
    },
    required={"rope_interleaved": False, "sliding_window": None, "token_classification_bias": True},
    derive=_derive,
    describe=_describe,
    base="model",
    backbone={
        "embeddings.tokens": "embed_tokens",
        "blocks.{n}.attention_norm": "layers.{n}.input_layernorm",
        "blocks.{n}.attention.qkv": (
            "layers.{n}.self_attn.q_proj",
            "layers.{n}.self_attn.k_proj",
            "layers.{n}.self_attn.v_proj",
        ),
        "blocks.{n}.attention.out": "layers.{n}.self_attn.o_proj",
        "blocks.{n}.mlp_norm": "layers.{n}.post_attention_layernorm",
        "blocks.{n}.mlp.up": ("layers.{n}.mlp.gate_proj", "layers.{n}.mlp.up_proj"),
        "blocks.{n}.mlp.out": "layers.{n}.mlp.down_proj",
        "final_norm": "norm",
    },
    heads={
        "lm": StoredHead("ForCausalLM", {"lm_output": "lm_head"}),
        "sequence": StoredHead("ForSequenceClassification", {"classifier": "score"}),
        "token": StoredHead("ForTokenClassification", {"classifier": "score"}),
        "span": StoredHead("ForQuestionAnswering", {"classifier": "qa_outputs"}, base="transformer"),
    },
    ignored=("inv_freq",),
)
