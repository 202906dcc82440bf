"""GPT-1: a post-norm decoder with learned positions."""

from typing import Any

from lmcli.model.families.family import Family, StoredHead
from lmcli.model.families.settings import Settings


def _derive(settings: Settings, fields: dict[str, Any]) -> dict[str, Any]:
    settings.merge_dropout("embd_pdrop", 0.1, fields["dropout"])
    return {"mlp_width": 4 * fields["width"]}


GPT1 = Family(
    model_type="openai-gpt",
    class_prefix="OpenAIGPT",
    fixed={"causal": True, "pooling": "last", "sequence_bias": False},
    keys={
        "vocab_size": ("vocab_size", 40478),
        "width": ("n_embd", 768),
        "layers": ("n_layer", 12),
        "attention_heads": ("n_head", 12),
        "max_length": ("n_positions", 512),
        "norm_epsilon": ("layer_norm_epsilon", 1e-5),
        "activation": ("afn", "gelu"),
        "dropout": ("resid_pdrop", 0.1),
        "attention_dropout": ("attn_pdrop", 0.1),
        "classifier_dropout": ("classifier_dropout", 0.1),
        "tied": ("tie_word_embeddings", True),
    },
    # This family alone means the tanh form by "gelu".
    activations={"gelu": "gelu_tanh", "relu": "relu", "silu": "silu", "swish": "silu"},
    derive=_derive,
    describe=lambda config: {"embd_pdrop": config.dropout},
    base="transformer",
    backbone={
        "embeddings.tokens": "tokens_embed",
        "embeddings.positions": "positions_embed",
        "blocks.{n}.attention.qkv": "h.{n}.attn.c_attn",
        "blocks.{n}.attention.out": "h.{n}.attn.c_proj",
        "blocks.{n}.attention_norm": "h.{n}.ln_1",
        "blocks.{n}.mlp.up": "h.{n}.mlp.c_fc",
        "blocks.{n}.mlp.out": "h.{n}.mlp.c_proj",
        "blocks.{n}.mlp_norm": "h.{n}.ln_2",
    },
    transposed=True,
    heads={
        "lm": StoredHead("LMHeadModel", {"lm_output": "lm_head"}),
        "sequence": StoredHead("ForSequenceClassification", {"classifier": "score"}),
        "token": StoredHead(None, {"classifier": "classifier"}),
        "span": StoredHead(None, {"classifier": "qa_outputs"}),
    },
    ignored=("position_ids", ".attn.bias", ".attn.masked_bias"),
)
