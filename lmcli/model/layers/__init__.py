"""Small layers. They allocate their weights and leave them unset, for a loader or `initialise` to fill."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from lmcli.kernels.linear import is_plain_cpu, linear
from lmcli.model.config import ModelConfig

_GELU_SLOPE = torch.tensor(2 * math.sqrt(2 / math.pi), device="cpu")


def gelu(x: Tensor) -> Tensor:
    """In place where no gradient is needed, which keeps a CPU's cache for the next product."""
    return functional.gelu(x) if x.requires_grad or not is_plain_cpu(x) else torch.ops.aten.gelu_.default(x)


def gelu_tanh(x: Tensor) -> Tensor:
    """Through a sigmoid where no gradient is needed: on a CPU, torch's tanh takes four times as long."""
    if x.requires_grad or not is_plain_cpu(x):
        return functional.gelu(x, approximate="tanh")
    return torch.addcmul(_GELU_SLOPE, x, x, value=0.044715 * float(_GELU_SLOPE)).mul_(x).sigmoid_().mul_(x)


# They may overwrite their input.
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": gelu,
    "gelu_tanh": gelu_tanh,
    "relu": functional.relu,
    "silu": functional.silu,
    "tanh": torch.tanh,
}


class Linear(nn.Linear):
    """A projection. Its callers never touch its weight, so another module with this `forward` can take its place."""

    def reset_parameters(self) -> None:
        """Drawing weights that a checkpoint then replaces would cost seconds at every start."""

    def forward(self, input: Tensor, outputs: slice | None = None) -> Tensor:
        """With `outputs`, only those columns of the result are computed."""
        if outputs is None:
            return linear(input, self.weight, self.bias)
        return linear(input, self.weight[outputs], None if self.bias is None else self.bias[outputs])


class Embedding(nn.Embedding):
    def reset_parameters(self) -> None:
        """As for `Linear`."""


def make_norm(config: ModelConfig, width: int | None = None) -> nn.Module:
    if config.norm == "rms":
        return nn.RMSNorm(width or config.width, config.norm_epsilon)
    return nn.LayerNorm(width or config.width, config.norm_epsilon, bias=config.norm_bias)
