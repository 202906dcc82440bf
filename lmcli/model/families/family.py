"""What a model family declares: tables that serve both for reading a folder and for writing one."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lmcli.model.config import CLASSIFIER_HEADS, Activation, Head, ModelConfig
from lmcli.model.families.settings import Settings

# One of our modules -> its stored name, or the names of the parts that it joins. {n} is the layer.
# An entry whose module ends in ":gated" takes the plain one's place in a model with a gated MLP.
Names = Mapping[str, str | tuple[str, ...]]

# Of several names for one function, the first is written.
ACTIVATION_NAMES: dict[str, Activation] = {
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
    "tanh": "tanh",
}


class StoredHead(NamedTuple):
    class_suffix: str | None  # None: no class of transformers computes this head
    names: Names  # {base} is the backbone's prefix
    base: str | None = None  # where this head's class keeps the backbone under a prefix of its own


def if_causal(heads: Mapping[Head, StoredHead]) -> Callable[[ModelConfig], Mapping[Head, StoredHead]]:
    return lambda config: heads if config.causal else {}


def weights_and_biases(*modules: str) -> tuple[str, ...]:
    return tuple(f"{module}.{kind}" for module in modules for kind in ("weight", "bias"))


@dataclass(frozen=True)
class Family:
    model_type: str
    class_prefix: str

    fixed: Mapping[str, Any]  # ModelConfig fields that config.json has no say in
    keys: Mapping[str, tuple[str, Any]]  # ModelConfig field -> its key in config.json, and the default
    # The fields and entries that are no plain copy of one another. `derive` gets the fields read so far.
    derive: Callable[[Settings, dict[str, Any]], dict[str, Any]]
    describe: Callable[[ModelConfig], dict[str, Any]]

    base: str  # the prefix of the backbone's names when a head is stored with it
    backbone: Names
    heads: Mapping[Head, StoredHead]

    # The heads that a config stores otherwise, as an encoder does that reads one way.
    other_heads: Callable[[ModelConfig], Mapping[Head, StoredHead]] = lambda config: {}
    required: Mapping[str, Any] = field(default_factory=dict)  # key -> the only value implemented
    activations: Mapping[str, Activation] = field(default_factory=lambda: ACTIVATION_NAMES)
    transposed: bool = False  # the blocks' matrices are stored as [in, out]
    ignored: tuple[str, ...] = ()  # endings of stored names that nothing reads
    token_copies: tuple[str, ...] = ()  # other modules under which the token table may be stored
    zeros: tuple[str, ...] = ()  # stored tensors that are implemented only as all zero

    def heads_for(self, config: ModelConfig) -> Mapping[Head, StoredHead]:
        heads = {**self.heads, **self.other_heads(config)}
        if config.bilstm_width:  # under names that no class of transformers would take for its own head
            heads |= {head: StoredHead(None, {"classifier": f"bilstm_{head}"}) for head in CLASSIFIER_HEADS}
        return heads
