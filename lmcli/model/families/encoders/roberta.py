"""RoBERTa and XLM-R: BERT's backbone, with positions counted from just after the pad id."""

from dataclasses import replace
from typing import Any

from lmcli.model.config import ModelConfig
from lmcli.model.families.encoders.bert import BERT
from lmcli.model.families.family import StoredHead, if_causal
from lmcli.model.families.settings import Settings


def _derive(settings: Settings, fields: dict[str, Any]) -> dict[str, Any]:
    offset = settings.take("pad_token_id", 1) + 1
    return BERT.derive(settings, fields) | {
        "position_offset": offset,
        "max_length": fields["max_length"] - offset,
        "transform_activation": "gelu",
    }


def _describe(config: ModelConfig) -> dict[str, Any]:
    return BERT.describe(config) | {
        "pad_token_id": config.position_offset - 1,
        "max_position_embeddings": config.max_length + config.position_offset,
    }


_LM = {
    "transform.dense": "lm_head.dense",
    "transform.norm": "lm_head.layer_norm",
    "lm_output": "lm_head.decoder",
    "lm_bias": "lm_head.bias",
}

ROBERTA = replace(
    BERT,
    model_type="roberta",
    class_prefix="Roberta",
    keys={**BERT.keys, "vocab_size": ("vocab_size", 50265)},
    derive=_derive,
    describe=_describe,
    base="roberta",
    heads={
        "lm": StoredHead("ForMaskedLM", _LM),
        "sequence": StoredHead(
            "ForSequenceClassification", {"pooler": "classifier.dense", "classifier": "classifier.out_proj"}
        ),
        "token": BERT.heads["token"],
        "span": BERT.heads["span"],
        "choice": BERT.heads["choice"],
    },
    other_heads=if_causal(
        {
            "lm": StoredHead("ForCausalLM", _LM),
            "sequence": StoredHead(None, {"pooler": "last_token_pooler", "classifier": "last_token_classifier"}),
        }
    ),
    # Checkpoints carry a pooler that no objective trained, and that only the choice head reads.
    ignored=(*BERT.ignored, "pooler.dense.weight", "pooler.dense.bias"),
)

XLM_ROBERTA = replace(ROBERTA, model_type="xlm-roberta", class_prefix="XLMRoberta", keys=BERT.keys)
