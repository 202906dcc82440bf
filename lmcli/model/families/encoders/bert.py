"""BERT, with MiniLM and the multilingual models."""

from typing import Any

from lmcli.model.config import ModelConfig
from lmcli.model.families.family import Family, StoredHead, if_causal
from lmcli.model.families.settings import Settings


def _derive(settings: Settings, fields: dict[str, Any]) -> dict[str, Any]:
    return {
        "transform_activation": fields["activation"],
        "classifier_dropout": settings.take("classifier_dropout", fields["dropout"]),
        "pooling": "last" if fields["causal"] else "first",
    }


def _describe(config: ModelConfig) -> dict[str, Any]:
    return {"classifier_dropout": config.classifier_dropout}


_POOLER = {"pooler": "{base}.pooler.dense"}
_LM = {
    "transform.dense": "cls.predictions.transform.dense",
    "transform.norm": "cls.predictions.transform.LayerNorm",
    "lm_output": "cls.predictions.decoder",
    "lm_bias": "cls.predictions.bias",
}

BERT = Family(
    model_type="bert",
    class_prefix="Bert",
    fixed={"embedding_norm": True, "lm_bias": True, "transform_before": ("lm",), "pooler_activation": "tanh"},
    keys={
        "vocab_size": ("vocab_size", 30522),
        "width": ("hidden_size", 768),
        "layers": ("num_hidden_layers", 12),
        "attention_heads": ("num_attention_heads", 12),
        "mlp_width": ("intermediate_size", 3072),
        "max_length": ("max_position_embeddings", 512),
        "segment_count": ("type_vocab_size", 2),
        "causal": ("is_decoder", False),
        "norm_epsilon": ("layer_norm_eps", 1e-12),
        "activation": ("hidden_act", "gelu"),
        "dropout": ("hidden_dropout_prob", 0.1),
        "attention_dropout": ("attention_probs_dropout_prob", 0.1),
        "tied": ("tie_word_embeddings", True),
    },
    required={"position_embedding_type": "absolute"},
    derive=_derive,
    describe=_describe,
    base="bert",
    backbone={
        "embeddings.tokens": "embeddings.word_embeddings",
        "embeddings.positions": "embeddings.position_embeddings",
        "embeddings.segments": "embeddings.token_type_embeddings",
        "embeddings.norm": "embeddings.LayerNorm",
        "blocks.{n}.attention.qkv": (
            "encoder.layer.{n}.attention.self.query",
            "encoder.layer.{n}.attention.self.key",
            "encoder.layer.{n}.attention.self.value",
        ),
        "blocks.{n}.attention.out": "encoder.layer.{n}.attention.output.dense",
        "blocks.{n}.attention_norm": "encoder.layer.{n}.attention.output.LayerNorm",
        "blocks.{n}.mlp.up": "encoder.layer.{n}.intermediate.dense",
        "blocks.{n}.mlp.out": "encoder.layer.{n}.output.dense",
        "blocks.{n}.mlp_norm": "encoder.layer.{n}.output.LayerNorm",
    },
    heads={
        "lm": StoredHead("ForMaskedLM", _LM),
        "nsp": StoredHead("ForNextSentencePrediction", _POOLER | {"nsp": "cls.seq_relationship"}),
        "sequence": StoredHead("ForSequenceClassification", _POOLER | {"classifier": "classifier"}),
        "token": StoredHead("ForTokenClassification", {"classifier": "classifier"}),
        "span": StoredHead("ForQuestionAnswering", {"classifier": "qa_outputs"}),
        "choice": StoredHead("ForMultipleChoice", _POOLER | {"classifier": "classifier"}),
        "pooler": StoredHead(None, _POOLER),
    },
    other_heads=if_causal(
        {
            "lm": StoredHead("LMHeadModel", _LM),
            # transformers would pool the first token; under this name it reports a missing head instead.
            "sequence": StoredHead(None, _POOLER | {"classifier": "last_token_classifier"}),
        }
    ),
    ignored=("position_ids", "token_type_ids"),
)
