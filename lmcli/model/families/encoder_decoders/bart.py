"""BART: two post-norm stacks with learned positions."""

from typing import Any

from lmcli.model.config import ModelConfig
from lmcli.model.families.family import Family, Names, StoredHead
from lmcli.model.families.settings import Settings, refuse

# The two stacks have one shape here, depth aside.
_SHARED = {"attention_heads": ("encoder_attention_heads", 16), "mlp_width": ("encoder_ffn_dim", 4096)}


def _derive(settings: Settings, fields: dict[str, Any]) -> dict[str, Any]:
    for name, (key, default) in _SHARED.items():
        if (value := settings.take(key, default)) != fields[name]:
            refuse(key, value)
    return {"encoder_layers": fields["encoder_layers"] or refuse("encoder_layers", 0)}


def _describe(config: ModelConfig) -> dict[str, Any]:
    return {key: getattr(config, name) for name, (key, _) in _SHARED.items()} | {"is_encoder_decoder": True}


def _stack(ours: str, stored: str) -> Names:
    block, layer = ours + "blocks.{n}.", stored + ".layers.{n}."
    return {
        ours + "embeddings.positions": stored + ".embed_positions",
        ours + "embeddings.norm": stored + ".layernorm_embedding",
        block + "attention.qkv": tuple(layer + f"self_attn.{part}_proj" for part in "qkv"),
        block + "attention.out": layer + "self_attn.out_proj",
        block + "attention_norm": layer + "self_attn_layer_norm",
        block + "mlp.up": layer + "fc1",
        block + "mlp.out": layer + "fc2",
        block + "mlp_norm": layer + "final_layer_norm",
    }


_CROSS = "decoder.layers.{n}.encoder_attn"

BART = Family(
    model_type="bart",
    class_prefix="Bart",
    fixed={
        "causal": True,
        "position_offset": 2,
        "embedding_norm": True,
        "pooler_activation": "tanh",
        "pooling": "last",
    },
    keys={
        "vocab_size": ("vocab_size", 50265),
        "width": ("d_model", 1024),
        "layers": ("decoder_layers", 12),
        "encoder_layers": ("encoder_layers", 12),
        "attention_heads": ("decoder_attention_heads", 16),
        "mlp_width": ("decoder_ffn_dim", 4096),
        "max_length": ("max_position_embeddings", 1024),
        "decoder_start": ("decoder_start_token_id", 2),
        "scaled_embeddings": ("scale_embedding", False),
        "activation": ("activation_function", "gelu"),
        "dropout": ("dropout", 0.1),
        "attention_dropout": ("attention_dropout", 0.0),
        "mlp_dropout": ("activation_dropout", 0.0),
        "classifier_dropout": ("classifier_dropout", 0.0),
    },
    required={"is_encoder_decoder": True, "is_decoder": False, "tie_word_embeddings": True},
    derive=_derive,
    describe=_describe,
    base="model",
    backbone={
        "embeddings.tokens": "shared",
        **_stack("encoder.", "encoder"),
        **_stack("", "decoder"),
        "blocks.{n}.cross_attention.query": _CROSS + ".q_proj",
        "blocks.{n}.cross_attention.key_value": (_CROSS + ".k_proj", _CROSS + ".v_proj"),
        "blocks.{n}.cross_attention.out": _CROSS + ".out_proj",
        "blocks.{n}.cross_attention_norm": _CROSS + "_layer_norm",
    },
    heads={
        "lm": StoredHead("ForConditionalGeneration", {"lm_output": "lm_head"}),
        "sequence": StoredHead(
            "ForSequenceClassification",
            {"pooler": "classification_head.dense", "classifier": "classification_head.out_proj"},
        ),
        "span": StoredHead("ForQuestionAnswering", {"classifier": "qa_outputs"}),
    },
    token_copies=("encoder.embed_tokens", "decoder.embed_tokens"),
    zeros=("final_logits_bias",),
    ignored=("final_logits_bias", "encoder.version", "decoder.version"),
)
