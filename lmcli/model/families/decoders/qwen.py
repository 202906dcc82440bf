"""Qwen2 and Qwen3: Llama with biases on its queries, keys and values, or with norms on its queries and keys."""

from dataclasses import replace
from typing import Any

from lmcli.model.families.decoders.llama import LLAMA
from lmcli.model.families.settings import Settings, refuse


def _derive(settings: Settings, fields: dict[str, Any]) -> dict[str, Any]:
    kinds = settings.take("layer_types", [])
    if any(kind != "full_attention" for kind in kinds):
        refuse("layer_types", kinds)
    return LLAMA.derive(settings, fields)


QWEN2 = replace(
    LLAMA,
    model_type="qwen2",
    class_prefix="Qwen2",
    fixed={**LLAMA.fixed, "attention_bias": True, "qkv_bias_only": True, "mlp_bias": False},
    keys={
        **{name: key for name, key in LLAMA.keys.items() if name not in ("attention_bias", "mlp_bias")},
        "vocab_size": ("vocab_size", 151936),
        "mlp_width": ("intermediate_size", 22016),
        "max_length": ("max_position_embeddings", 32768),
    },
    # Published models name a `sliding_window`, which means nothing while this switch is off.
    required={"use_sliding_window": False, "token_classification_bias": True},
    derive=_derive,
)

QWEN3 = replace(
    QWEN2,
    model_type="qwen3",
    class_prefix="Qwen3",
    fixed={**LLAMA.fixed, "qk_norm": True, "mlp_bias": False},
    keys={**QWEN2.keys, "head_size": ("head_dim", 128), "attention_bias": ("attention_bias", False)},
    backbone={
        **LLAMA.backbone,
        "blocks.{n}.attention.query_norm": "layers.{n}.self_attn.q_norm",
        "blocks.{n}.attention.key_norm": "layers.{n}.self_attn.k_norm",
    },
)
