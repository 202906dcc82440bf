"""ModernBERT: pre-norm and rotary, with sliding windows between the layers that see everything."""

from typing import Any

from lmcli.errors import InputError
from lmcli.model.config import ModelConfig
from lmcli.model.families.family import Family, StoredHead
from lmcli.model.families.settings import Settings, refuse

_GLOBAL, _LOCAL = "full_attention", "sliding_attention"


def _layer_types(layers: int, global_every: int) -> list[str]:
    return [_LOCAL if layer % global_every else _GLOBAL for layer in range(layers)]


def _derive(settings: Settings, fields: dict[str, Any]) -> dict[str, Any]:
    """transformers 4 spells the pattern and the bases as flat keys; 5 lists them, and its spelling wins."""
    global_every = settings.take("global_attn_every_n_layers", 3) or refuse("global_attn_every_n_layers", 0)
    kinds = settings.take("layer_types", _layer_types(fields["layers"], global_every))
    if len(kinds) != fields["layers"]:
        raise InputError(f"layer_types lists {len(kinds)} layers, not {fields['layers']}. Correct it.")
    if any(kind not in (_GLOBAL, _LOCAL) for kind in kinds):
        refuse("layer_types", kinds)
    window = settings.take("sliding_window", settings.take("local_attention", 128) // 2)

    rotary = Settings(settings.take("rope_parameters", {}))
    global_base, *_ = settings.rotary(rotary.take(_GLOBAL, {}), settings.take("global_rope_theta", 160e3))
    shares_base = settings.remaining.get("local_rope_theta", 0) is None
    local_default = settings.take("local_rope_theta", global_base if shares_base else 10e3)
    local_base, *_ = settings.rotary(rotary.take(_LOCAL, {}), local_default)
    if rotary.remaining:
        refuse("rope_parameters", rotary.remaining)

    settings.merge_dropout("embedding_dropout", 0.0, fields["dropout"])
    return {
        "windows": tuple(window if kind == _LOCAL else None for kind in kinds),
        "rotary_bases": tuple(local_base if kind == _LOCAL else global_base for kind in kinds),
        "pooling": settings.choose("classifier_pooling", "cls", {"cls": "first", "mean": "mean"}),
    }


def _describe(config: ModelConfig) -> dict[str, Any]:
    kinds = [_GLOBAL if window is None else _LOCAL for window in config.windows]
    bases = {_GLOBAL: 160e3, _LOCAL: 10e3} | dict(zip(kinds, config.rotary_bases, strict=True))
    periods = (n for n in (3, *range(1, config.layers + 1)) if _layer_types(config.layers, n) == kinds)
    return {
        "global_attn_every_n_layers": next(periods, None),  # where none fits, transformers 4 fails loudly
        "layer_types": kinds,
        "local_attention": 2 * next((window for window in config.windows if window is not None), 64),
        "global_rope_theta": bases[_GLOBAL],
        "local_rope_theta": bases[_LOCAL],
        "rope_parameters": {kind: {"rope_type": "default", "rope_theta": base} for kind, base in bases.items()},
        "embedding_dropout": config.dropout,
        "classifier_pooling": "mean" if config.pooling == "mean" else "cls",
    }


_TRANSFORM = {"transform.dense": "head.dense", "transform.norm": "head.norm"}
_CLASSIFIER = _TRANSFORM | {"classifier": "classifier"}

MODERNBERT = Family(
    model_type="modernbert",
    class_prefix="ModernBert",
    fixed={
        "pre_norm": True,
        "embedding_norm": True,
        "gated": True,
        "transform_before": ("lm", "sequence", "token", "span"),
    },
    keys={
        "vocab_size": ("vocab_size", 50368),
        "width": ("hidden_size", 768),
        "layers": ("num_hidden_layers", 22),
        "attention_heads": ("num_attention_heads", 12),
        "mlp_width": ("intermediate_size", 1152),
        "max_length": ("max_position_embeddings", 8192),
        "norm_epsilon": ("norm_eps", 1e-5),
        "activation": ("hidden_activation", "gelu"),
        "norm_bias": ("norm_bias", False),
        "attention_bias": ("attention_bias", False),
        "mlp_bias": ("mlp_bias", False),
        "dropout": ("mlp_dropout", 0.0),
        "attention_dropout": ("attention_dropout", 0.0),
        "classifier_dropout": ("classifier_dropout", 0.0),
        "tied": ("tie_word_embeddings", True),
        "lm_bias": ("decoder_bias", True),
        "transform_activation": ("classifier_activation", "gelu"),
        "transform_bias": ("classifier_bias", False),
    },
    derive=_derive,
    describe=_describe,
    base="model",
    backbone={
        "embeddings.tokens": "embeddings.tok_embeddings",
        "embeddings.norm": "embeddings.norm",
        "blocks.{n}.attention_norm": "layers.{n}.attn_norm",
        "blocks.{n}.attention.qkv": "layers.{n}.attn.Wqkv",
        "blocks.{n}.attention.out": "layers.{n}.attn.Wo",
        "blocks.{n}.mlp_norm": "layers.{n}.mlp_norm",
        "blocks.{n}.mlp.up": "layers.{n}.mlp.Wi",
        "blocks.{n}.mlp.out": "layers.{n}.mlp.Wo",
        "final_norm": "final_norm",
    },
    heads={
        "lm": StoredHead("ForMaskedLM", _TRANSFORM | {"lm_output": "decoder", "lm_bias": "decoder.bias"}),
        "sequence": StoredHead("ForSequenceClassification", _CLASSIFIER),
        "token": StoredHead("ForTokenClassification", _CLASSIFIER),
        "span": StoredHead("ForQuestionAnswering", _CLASSIFIER),
        "choice": StoredHead("ForMultipleChoice", _CLASSIFIER),
    },
    ignored=("inv_freq",),
)
