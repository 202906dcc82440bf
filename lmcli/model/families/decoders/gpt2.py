"""GPT-2: GPT-1 with its norms moved before each branch."""

from dataclasses import replace
from typing import Any

from lmcli.model.families.decoders.gpt1 import GPT1
from lmcli.model.families.family import ACTIVATION_NAMES, StoredHead
from lmcli.model.families.settings import Settings


def _derive(settings: Settings, fields: dict[str, Any]) -> dict[str, Any]:
    return GPT1.derive(settings, fields) | {"mlp_width": settings.take("n_inner", 4 * fields["width"])}


GPT2 = replace(
    GPT1,
    model_type="gpt2",
    class_prefix="GPT2",
    fixed={**GPT1.fixed, "pre_norm": True},
    keys={
        **GPT1.keys,
        "vocab_size": ("vocab_size", 50257),
        "max_length": ("n_positions", 1024),
        "activation": ("activation_function", "gelu_new"),
    },
    activations=ACTIVATION_NAMES,
    required={"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False},
    derive=_derive,
    describe=lambda config: GPT1.describe(config) | {"n_inner": config.mlp_width},
    backbone={
        **GPT1.backbone,
        "embeddings.tokens": "wte",
        "embeddings.positions": "wpe",
        "final_norm": "ln_f",
    },
    heads={
        **GPT1.heads,
        "token": StoredHead("ForTokenClassification", {"classifier": "classifier"}),
        "span": StoredHead("ForQuestionAnswering", {"classifier": "qa_outputs"}),
    },
)
