"""ELECTRA: BERT whose embeddings may have a width of their own. Only its generators have a language-model head."""

from dataclasses import replace
from typing import Any

from lmcli.model.families.encoders.bert import BERT
from lmcli.model.families.family import StoredHead, if_causal, weights_and_biases
from lmcli.model.families.settings import Settings, refuse


def _derive(settings: Settings, fields: dict[str, Any]) -> dict[str, Any]:
    width = settings.take("embedding_size", 128) or refuse("embedding_size", 0)
    return BERT.derive(settings, fields) | {
        "embedding_width": 0 if width == fields["width"] else width,
        "transform_activation": "gelu",
    }


_LM = {
    "transform.dense": "generator_predictions.dense",
    "transform.norm": "generator_predictions.LayerNorm",
    "lm_output": "generator_lm_head",
    "lm_bias": "generator_lm_head.bias",
}

ELECTRA = replace(
    BERT,
    model_type="electra",
    class_prefix="Electra",
    fixed={**BERT.fixed, "pooler_activation": "gelu"},
    keys={
        **BERT.keys,
        "width": ("hidden_size", 256),
        "attention_heads": ("num_attention_heads", 4),
        "mlp_width": ("intermediate_size", 1024),
    },
    required={
        **BERT.required,
        # These shape the choice head.
        "summary_type": "first",
        "summary_use_proj": True,
        "summary_proj_to_labels": False,
        "summary_activation": "gelu",
    },
    derive=_derive,
    describe=lambda config: BERT.describe(config) | {"embedding_size": config.table_width},
    base="electra",
    backbone={**BERT.backbone, "embeddings.projection": "embeddings_project"},
    heads={
        "lm": StoredHead("ForMaskedLM", _LM),
        "sequence": StoredHead(
            "ForSequenceClassification", {"pooler": "classifier.dense", "classifier": "classifier.out_proj"}
        ),
        "token": BERT.heads["token"],
        "span": BERT.heads["span"],
        "choice": StoredHead("ForMultipleChoice", {"pooler": "sequence_summary.summary", "classifier": "classifier"}),
    },
    other_heads=if_causal(
        {
            "lm": StoredHead("ForCausalLM", _LM),
            "sequence": StoredHead(None, {"pooler": "last_token_pooler", "classifier": "last_token_classifier"}),
        }
    ),
    # The head that spots replaced tokens serves only pretraining. The larger discriminators also store a
    # projection between their two equal widths, which transformers does not apply.
    ignored=(
        *BERT.ignored,
        *weights_and_biases("discriminator_predictions.dense", "discriminator_predictions.dense_prediction"),
        *weights_and_biases("embeddings_project"),
    ),
)
