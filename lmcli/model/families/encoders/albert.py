"""ALBERT: BERT with narrow embeddings, and with one block that serves as every layer."""

from typing import Any

from lmcli.model.families.encoders.bert import BERT
from lmcli.model.families.family import Family, StoredHead, weights_and_biases
from lmcli.model.families.settings import Settings, refuse


def _derive(settings: Settings, fields: dict[str, Any]) -> dict[str, Any]:
    return {
        "embedding_width": fields["embedding_width"] or refuse("embedding_size", 0),
        "transform_activation": fields["activation"],
    }


_BLOCK = "encoder.albert_layer_groups.{n}.albert_layers.0"
_POOLER = {"pooler": "{base}.pooler"}

ALBERT = Family(
    model_type="albert",
    class_prefix="Albert",
    fixed={**BERT.fixed, "shared_layers": True},
    keys={
        **{name: key for name, key in BERT.keys.items() if name != "causal"},
        "vocab_size": ("vocab_size", 30000),
        "embedding_width": ("embedding_size", 128),
        "width": ("hidden_size", 4096),
        "attention_heads": ("num_attention_heads", 64),
        "mlp_width": ("intermediate_size", 16384),
        "activation": ("hidden_act", "gelu_new"),
        "dropout": ("hidden_dropout_prob", 0.0),
        "attention_dropout": ("attention_probs_dropout_prob", 0.0),
        "classifier_dropout": ("classifier_dropout_prob", 0.1),
    },
    required={**BERT.required, "num_hidden_groups": 1, "inner_group_num": 1},
    derive=_derive,
    describe=lambda config: {},
    base="albert",
    backbone={
        **{ours: stored for ours, stored in BERT.backbone.items() if ours.startswith("embeddings.")},
        "embeddings.projection": "encoder.embedding_hidden_mapping_in",
        "blocks.{n}.attention.qkv": tuple(f"{_BLOCK}.attention.{part}" for part in ("query", "key", "value")),
        "blocks.{n}.attention.out": f"{_BLOCK}.attention.dense",
        "blocks.{n}.attention_norm": f"{_BLOCK}.attention.LayerNorm",
        "blocks.{n}.mlp.up": f"{_BLOCK}.ffn",
        "blocks.{n}.mlp.out": f"{_BLOCK}.ffn_output",
        "blocks.{n}.mlp_norm": f"{_BLOCK}.full_layer_layer_norm",
    },
    heads={
        "lm": StoredHead(
            "ForMaskedLM",
            {
                "transform.dense": "predictions.dense",
                "transform.norm": "predictions.LayerNorm",
                "lm_output": "predictions.decoder",
                "lm_bias": "predictions.bias",
            },
        ),
        "sequence": StoredHead("ForSequenceClassification", _POOLER | {"classifier": "classifier"}),
        "token": BERT.heads["token"],
        "span": BERT.heads["span"],
        "choice": StoredHead("ForMultipleChoice", _POOLER | {"classifier": "classifier"}),
        "pooler": StoredHead(None, _POOLER),
    },
    ignored=(*BERT.ignored, *weights_and_biases("sop_classifier.classifier")),  # sentence order serves only pretraining
)
