"""T5, with Flan-T5 and T5 v1.1: two pre-norm stacks that know positions only as a bias for each distance."""

from typing import Any

from lmcli.model.config import ModelConfig
from lmcli.model.families.family import ACTIVATION_NAMES, Family, Names, StoredHead
from lmcli.model.families.settings import Settings, refuse


def _derive(settings: Settings, fields: dict[str, Any]) -> dict[str, Any]:
    stated = settings.take("feed_forward_proj", "relu")
    named = "gelu_new" if stated == "gated-gelu" else stated.removeprefix("gated-")
    return {
        "layers": settings.take("num_decoder_layers", fields["encoder_layers"]),
        "encoder_layers": fields["encoder_layers"] or refuse("num_layers", 0),
        "gated": settings.take("is_gated_act", stated.startswith("gated-")),
        "activation": settings.choose("dense_act_fn", named, ACTIVATION_NAMES),
        "attention_dropout": fields["dropout"],
        "mlp_dropout": fields["dropout"],
        "scaled_output": settings.take("scale_decoder_outputs", fields["tied"]),
    }


def _describe(config: ModelConfig) -> dict[str, Any]:
    name = next(name for name, ours in ACTIVATION_NAMES.items() if ours == config.activation)
    return {
        "num_decoder_layers": config.layers,
        "feed_forward_proj": f"gated-{name.removesuffix('_new')}" if config.gated else name,
        "dense_act_fn": name,
        "is_gated_act": config.gated,
        "scale_decoder_outputs": config.scaled_output,
        "is_encoder_decoder": True,
    }


def _stack(ours: str, stored: str, mlp: int) -> Names:
    """`mlp` is its place among a block's layers."""
    block, layer = ours + "blocks.{n}.", stored + ".block.{n}.layer."
    return {
        ours + "position_bias": stored + ".block.0.layer.0.SelfAttention.relative_attention_bias",
        block + "attention_norm": layer + "0.layer_norm",
        block + "attention.qkv": tuple(layer + f"0.SelfAttention.{part}" for part in "qkv"),
        block + "attention.out": layer + "0.SelfAttention.o",
        block + "mlp_norm": layer + f"{mlp}.layer_norm",
        block + "mlp.up": layer + f"{mlp}.DenseReluDense.wi",
        block + "mlp.up:gated": (layer + f"{mlp}.DenseReluDense.wi_0", layer + f"{mlp}.DenseReluDense.wi_1"),
        block + "mlp.out": layer + f"{mlp}.DenseReluDense.wo",
        ours + "final_norm": stored + ".final_layer_norm",
    }


_CROSS = "decoder.block.{n}.layer.1"

T5 = Family(
    model_type="t5",
    class_prefix="T5",
    fixed={
        "causal": True,
        "learned_positions": False,
        "position_bias": "distance",
        "attention_scale": 1.0,
        "norm": "rms",
        "norm_bias": False,
        "pre_norm": True,
        "attention_bias": False,
        "mlp_bias": False,
        "pooler_activation": "tanh",
        "pooling": "last",
    },
    keys={
        "vocab_size": ("vocab_size", 32128),
        "width": ("d_model", 512),
        "encoder_layers": ("num_layers", 6),
        "attention_heads": ("num_heads", 8),
        "head_size": ("d_kv", 64),
        "mlp_width": ("d_ff", 2048),
        "max_length": ("n_positions", 512),
        "position_buckets": ("relative_attention_num_buckets", 32),
        "max_distance": ("relative_attention_max_distance", 128),
        "decoder_start": ("decoder_start_token_id", 0),
        "norm_epsilon": ("layer_norm_epsilon", 1e-6),
        "dropout": ("dropout_rate", 0.1),
        "classifier_dropout": ("classifier_dropout", 0.0),
        "tied": ("tie_word_embeddings", True),
    },
    required={"is_encoder_decoder": True, "is_decoder": False},
    derive=_derive,
    describe=_describe,
    base="transformer",
    backbone={
        "embeddings.tokens": "shared",
        **_stack("encoder.", "encoder", mlp=1),
        **_stack("", "decoder", mlp=2),
        "blocks.{n}.cross_attention_norm": _CROSS + ".layer_norm",
        "blocks.{n}.cross_attention.query": _CROSS + ".EncDecAttention.q",
        "blocks.{n}.cross_attention.key_value": (_CROSS + ".EncDecAttention.k", _CROSS + ".EncDecAttention.v"),
        "blocks.{n}.cross_attention.out": _CROSS + ".EncDecAttention.o",
    },
    heads={
        "lm": StoredHead("ForConditionalGeneration", {"lm_output": "lm_head"}, base=""),
        "sequence": StoredHead(
            "ForSequenceClassification",
            {"pooler": "classification_head.dense", "classifier": "classification_head.out_proj"},
        ),
        "span": StoredHead("ForQuestionAnswering", {"classifier": "qa_outputs"}, base=""),
    },
    token_copies=("encoder.embed_tokens", "decoder.embed_tokens"),
    ignored=("EncDecAttention.relative_attention_bias.weight",),
)
