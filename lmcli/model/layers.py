"""Small layers. They allocate their weights and leave them unset, for a loader or `initialise` to fill."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from lmcli.kernels.attention.bias import PositionBias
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


def make_norm(config: ModelConfig) -> nn.Module:
    if config.norm == "rms":
        return nn.RMSNorm(config.width, config.norm_epsilon)
    return nn.LayerNorm(config.width, config.norm_epsilon, bias=config.norm_bias)


class DistanceBias(Embedding):
    """T5's: each head learns a number for each near distance, and for far ones in ever wider buckets."""

    def __init__(self, config: ModelConfig):
        super().__init__(config.position_buckets, config.attention_heads)
        ahead = torch.arange(-config.max_distance, config.max_distance + 1)  # the key's position less the query's
        count = config.position_buckets if config.causal else config.position_buckets // 2  # for each direction
        distance, near = (-ahead).clamp(min=0) if config.causal else ahead.abs(), count // 2
        steps = (distance.clamp(min=near) / near).log() / math.log(config.max_distance / near) * (count - near)
        buckets = torch.where(distance < near, distance, (near + steps.long()).clamp(max=count - 1))
        self.buckets = nn.Buffer(buckets if config.causal else buckets + count * (ahead > 0), persistent=False)

    def table(self) -> PositionBias:
        return PositionBias(self(self.buckets).T.contiguous())


def rotary_factors(positions: Tensor, head_size: int, base: float) -> tuple[Tensor, Tensor]:
    """Cosines and signed sines, each [tokens, 1, head_size], for `rotate`."""
    frequencies = 1 / base ** (torch.arange(0, head_size, 2, device=positions.device).float() / head_size)
    angles = positions[:, None, None].float() * frequencies
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turn the pairs (i, i + head_size / 2) of x [tokens, heads, head_size]."""
    return torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, dims=-1), sin).to(x.dtype)
