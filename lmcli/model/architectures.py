"""The four layouts that lmcli trains from scratch, at any size."""

from dataclasses import replace
from typing import Any, Literal

from lmcli.errors import InputError
from lmcli.model.config import Head, ModelConfig

ARCHITECTURES = ("bert", "gpt1", "modernbert", "llama")
# Layers and width.
SIZES = {"tiny": (2, 128), "mini": (4, 256), "small": (6, 512), "base": (12, 768), "large": (24, 1024)}
HEAD_SIZE = 64


def _bert(width: int, layers: int) -> dict[str, Any]:
    return {
        "family": "bert",
        "mlp_width": 4 * width,
        "segment_count": 2,
        "norm_epsilon": 1e-12,
        "embedding_norm": True,
        "lm_bias": True,
        "transform_before": ("lm",),
        "pooler_activation": "tanh",
    }


def _gpt1(width: int, layers: int) -> dict[str, Any]:
    return {
        "family": "openai-gpt",
        "mlp_width": 4 * width,
        "causal": True,
        "activation": "gelu_tanh",
        "pooling": "last",
        "sequence_bias": False,
    }


def _modernbert(width: int, layers: int) -> dict[str, Any]:
    is_global = [layer % 3 == 0 for layer in range(layers)]
    return {
        "family": "modernbert",
        "mlp_width": 3 * width // 2,
        "windows": tuple(None if sees_all else 64 for sees_all in is_global),
        "rotary_bases": tuple(160_000.0 if sees_all else 10_000.0 for sees_all in is_global),
        "pre_norm": True,
        "embedding_norm": True,
        "gated": True,
        "norm_bias": False,
        "attention_bias": False,
        "mlp_bias": False,
        "lm_bias": True,
        "transform_before": ("lm", "sequence", "token", "span"),
        "transform_bias": False,
        "pooling": "mean",
    }


def _llama(width: int, layers: int) -> dict[str, Any]:
    return {
        "family": "llama",
        "mlp_width": 64 * max(1, round(8 * width / 3 / 64)),
        "causal": True,
        "rotary_bases": (10_000.0,) * layers,
        "norm": "rms",
        "pre_norm": True,
        "activation": "silu",
        "gated": True,
        "norm_bias": False,
        "attention_bias": False,
        "mlp_bias": False,
        "pooling": "last",
        "sequence_bias": False,
    }


_LAYOUTS = {"bert": _bert, "gpt1": _gpt1, "modernbert": _modernbert, "llama": _llama}


def _head_count(width: int, asked: int | None) -> int:
    if asked is None:
        if width < 1 or width % HEAD_SIZE:
            raise InputError(
                f"a width of {width} does not split into heads of {HEAD_SIZE}. "
                f"Choose a multiple of {HEAD_SIZE}, or give --heads."
            )
        return width // HEAD_SIZE
    if asked < 1 or width % asked:
        raise InputError(f"a width of {width} does not split into {asked} heads. Change --width or --heads.")
    return asked


def new_config(
    arch: str,
    *,
    vocab_size: int,
    layers: int,
    width: int,
    attention_heads: int | None = None,
    max_length: int,
    heads: tuple[Head, ...],
    causal: bool | None = None,
    dropout: float = 0.0,
) -> ModelConfig:
    """`causal` left out is the architecture's own direction; only BERT can take the other one."""
    if arch not in _LAYOUTS:
        raise InputError(f"there is no architecture {arch!r}. Choose from {', '.join(ARCHITECTURES)}.")
    head_count = _head_count(width, attention_heads)
    config = ModelConfig(
        vocab_size=vocab_size,
        width=width,
        layers=layers,
        attention_heads=head_count,
        key_value_heads=head_count,
        head_size=width // head_count,
        max_length=max_length,
        dropout=dropout,
        attention_dropout=dropout,
        classifier_dropout=dropout,
        heads=heads,
        **_LAYOUTS[arch](width, layers),
    )
    if causal is False and config.causal:
        raise InputError(f"{arch} reads left to right only. For an encoder use --arch bert or modernbert.")
    if causal and not config.causal:
        if arch != "bert":
            raise InputError(f"{arch} reads in both directions. For a decoder use --arch llama, gpt1 or bert.")
        config = replace(config, causal=True, pooling="last")
    if "nsp" in heads and (config.causal or not config.segment_count):
        raise InputError(
            "next-sentence prediction needs segment embeddings and a pooler that sees both sentences. Use --arch bert."
        )
    return config


def template_style(config: ModelConfig) -> Literal["bert", "encoder", "decoder"]:
    """Which special tokens go around a text, and whether the second of a pair is marked as a segment."""
    if config.causal:
        return "decoder"
    return "bert" if config.segment_count > 1 else "encoder"
