"""DeBERTa-v2 and v3: BERT whose attention sets each token against vectors for distances."""

from typing import Any

from lmcli.model.config import ModelConfig
from lmcli.model.families.encoders.bert import BERT
from lmcli.model.families.family import Family, StoredHead, weights_and_biases
from lmcli.model.families.settings import Settings, refuse

_TERMS = ["c2p", "p2c"]  # a token's query against a distance's key, and the reverse


def _names(settings: Settings, key: str) -> list[str]:
    """A list, which older files write as one string: "p2c|c2p"."""
    is_joined = isinstance(settings.remaining.get(key), str)
    names = settings.take(key, "").lower().split("|") if is_joined else settings.take(key, [])
    return sorted({str(name).strip() for name in names} - {"none", ""})


def _count(settings: Settings, key: str) -> int:
    """0 where it is unset, which these files write as -1."""
    if settings.remaining.get(key) == -1:
        del settings.remaining[key]
    return settings.take(key, 0)


def _positions(settings: Settings, fields: dict[str, Any]) -> dict[str, Any]:
    terms, norms = _names(settings, "pos_att_type"), _names(settings, "norm_rel_ebd")
    buckets, reach = _count(settings, "position_buckets"), _count(settings, "max_relative_positions")
    if not settings.take("relative_attention", False):
        return refuse("pos_att_type", terms) if terms else {}  # they would still scale the scores
    if terms != _TERMS:
        refuse("pos_att_type", terms)
    if norms != ["layer_norm"]:
        refuse("norm_rel_ebd", "|".join(norms) or "none")
    if not settings.take("share_att_key", False):
        refuse("share_att_key", False)
    if buckets % 2 or buckets == 2:
        refuse("position_buckets", buckets)
    return {
        "position_bias": "disentangled",
        "position_buckets": buckets,
        "max_distance": reach or fields["max_length"],
        "attention_scale": (3 * fields["head_size"]) ** -0.5,  # each score is a sum of three products
    }


def _derive(settings: Settings, fields: dict[str, Any]) -> dict[str, Any]:
    for key in ("embedding_size", "pooler_hidden_size"):
        settings.require(key, fields["width"])
    settings.require("attention_head_size", fields["head_size"])
    return _positions(settings, fields) | {
        "transform_activation": fields["activation"],
        "classifier_dropout": settings.take("cls_dropout", fields["dropout"]),
        "tied": fields["tied"] or settings.remaining.get("legacy") is False,  # that head has no table of its own
    }


def _describe(config: ModelConfig) -> dict[str, Any]:
    relative = {
        "relative_attention": True,
        "pos_att_type": _TERMS,
        "norm_rel_ebd": "layer_norm",
        "share_att_key": True,
        "position_buckets": config.position_buckets or -1,
        "max_relative_positions": config.max_distance,
    }
    return {"cls_dropout": config.classifier_dropout} | (relative if config.position_bias else {})


_POOLED = {"pooler": "pooler.dense", "classifier": "classifier"}
_NEWER_LM = {
    "transform.dense": "lm_predictions.lm_head.dense",
    "transform.norm": "lm_predictions.lm_head.LayerNorm",
    "lm_output": "lm_predictions.lm_head",
    "lm_bias": "lm_predictions.lm_head.bias",
}

DEBERTA = Family(
    model_type="deberta-v2",
    class_prefix="DebertaV2",
    fixed={"embedding_norm": True, "lm_bias": True, "transform_before": ("lm",)},
    keys={
        **{name: key for name, key in BERT.keys.items() if name != "causal"},
        "vocab_size": ("vocab_size", 128100),
        "width": ("hidden_size", 1536),
        "layers": ("num_hidden_layers", 24),
        "attention_heads": ("num_attention_heads", 24),
        "mlp_width": ("intermediate_size", 6144),
        "segment_count": ("type_vocab_size", 0),
        "norm_epsilon": ("layer_norm_eps", 1e-7),
        "learned_positions": ("position_biased_input", True),
        "pooler_activation": ("pooler_hidden_act", "gelu"),
    },
    required={"conv_kernel_size": 0},
    derive=_derive,
    describe=_describe,
    base="deberta",
    backbone={
        **BERT.backbone,
        "position_bias.table": "encoder.rel_embeddings",
        "position_bias.norm": "encoder.LayerNorm",
        "blocks.{n}.attention.qkv": tuple(
            f"encoder.layer.{{n}}.attention.self.{part}_proj" for part in ("query", "key", "value")
        ),
    },
    heads={
        "lm": BERT.heads["lm"],
        "sequence": StoredHead("ForSequenceClassification", _POOLED),
        "token": BERT.heads["token"],
        "span": BERT.heads["span"],
        "choice": StoredHead("ForMultipleChoice", _POOLED),
    },
    other_heads=lambda config: (
        {"lm": StoredHead("ForMaskedLM", _NEWER_LM)} if config.extra.get("legacy") is False else {}
    ),
    # What pretraining left in the published files. transformers reads none of it, unless `legacy` is false.
    ignored=(
        *("position_ids", "position_embeddings.weight", "_embeddings._weight", _NEWER_LM["lm_bias"]),
        *weights_and_biases(_NEWER_LM["transform.dense"], _NEWER_LM["transform.norm"]),
        *weights_and_biases("mask_predictions.dense", "mask_predictions.LayerNorm", "mask_predictions.classifier"),
    ),
)
