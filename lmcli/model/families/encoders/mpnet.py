"""MPNet: RoBERTa without segments, and with T5's bias for each distance beside its learned positions."""

from dataclasses import replace

from lmcli.model.families.encoders.roberta import ROBERTA

_OFFSET = 2  # whatever the pad id is
_ATTENTION = "encoder.layer.{n}.attention"

MPNET = replace(
    ROBERTA,
    model_type="mpnet",
    class_prefix="MPNet",
    fixed={
        **ROBERTA.fixed,
        "position_offset": _OFFSET,
        "position_bias": "distance",
        "position_buckets": 32,
        "max_distance": 128,
    },
    keys={
        **{name: key for name, key in ROBERTA.keys.items() if name not in ("segment_count", "causal")},
        "vocab_size": ("vocab_size", 30527),
    },
    required={"relative_attention_num_buckets": 32},  # transformers uses as many, whatever this says
    derive=lambda settings, fields: {
        "max_length": fields["max_length"] - _OFFSET,
        "classifier_dropout": settings.take("classifier_dropout", fields["dropout"]),
    },
    describe=lambda config: {
        "max_position_embeddings": config.max_length + _OFFSET,
        "classifier_dropout": config.classifier_dropout,
    },
    base="mpnet",
    backbone={
        **ROBERTA.backbone,
        "position_bias": "encoder.relative_attention_bias",
        "blocks.{n}.attention.qkv": tuple(f"{_ATTENTION}.attn.{part}" for part in "qkv"),
        "blocks.{n}.attention.out": f"{_ATTENTION}.attn.o",
        "blocks.{n}.attention_norm": f"{_ATTENTION}.LayerNorm",
    },
)
