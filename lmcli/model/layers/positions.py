"""The ways in which attention learns how far apart two tokens are."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lmcli.kernels.attention.bias import PositionBias
from lmcli.model.config import ModelConfig, RotaryScaling
from lmcli.model.layers import Embedding, make_norm

Rotary = tuple[Tensor, Tensor]  # cosines and signed sines, each [tokens, 1, head_size]


def rotary_factors(positions: Tensor, head_size: int, base: float, scaling: RotaryScaling | None = None) -> Rotary:
    frequencies = 1 / base ** (torch.arange(0, head_size, 2, device=positions.device).float() / head_size)
    if scaling is not None:
        turns = scaling.trained_length / (2 * math.pi / frequencies)
        kept = ((turns - scaling.low) / (scaling.high - scaling.low)).clamp(0, 1)
        frequencies = (1 - kept) * frequencies / scaling.factor + kept * frequencies
    angles = positions[:, None, None].float() * frequencies
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turn the pairs (i, i + head_size / 2) of x [tokens, heads, head_size]."""
    return torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, dims=-1), sin).to(x.dtype)


class DistanceBias(Embedding):
    """T5's and MPNet's: each head learns a number for each near distance, and far ones share ever wider buckets."""

    def __init__(self, config: ModelConfig):
        super().__init__(config.position_buckets, config.attention_heads)
        ahead = torch.arange(-config.max_distance, config.max_distance + 1)  # the key's position less the query's
        count = config.position_buckets if config.causal else config.position_buckets // 2  # for each direction
        distance, near = (-ahead).clamp(min=0) if config.causal else ahead.abs(), count // 2
        steps = (distance.clamp(min=near) / near).log() / math.log(config.max_distance / near) * (count - near)
        buckets = torch.where(distance < near, distance, (near + steps.long()).clamp(max=count - 1))
        self.buckets = nn.Buffer(buckets if config.causal else buckets + count * (ahead > 0), persistent=False)

    def for_pass(self, reach: int | None) -> PositionBias:
        return PositionBias(self(self.buckets).T.contiguous())


class Distances(NamedTuple):
    """What each layer makes its own disentangled bias from."""

    vectors: Tensor  # [buckets, width]
    columns: Tensor  # as in `PositionBias`


class DistanceVectors(nn.Module):
    """DeBERTa's: a vector for each bucket of distances, which every layer projects as it does a token."""

    def __init__(self, config: ModelConfig):
        super().__init__()
        count = config.position_buckets or config.max_distance  # for each direction
        behind = torch.arange(config.max_distance, -config.max_distance - 1, -1)  # the query's position less the key's
        if near := config.position_buckets // 2:
            widest = torch.tensor((config.max_distance - 1) / near).log()
            far = near + ((behind.abs().clamp(min=near) / near).log() / widest * (near - 1)).ceil().long()
            behind = torch.where(behind.abs() <= near, behind, far * behind.sign())
        self.table, self.norm = Embedding(2 * count, config.width), make_norm(config)
        self.buckets = nn.Buffer((behind + count).clamp(0, 2 * count - 1), persistent=False)
        self._on_host: list[int] = self.buckets.tolist()

    def for_pass(self, reach: int | None) -> Distances:
        """Only the buckets of distances up to `reach`, since each token is multiplied by every one of them."""
        middle = len(self._on_host) // 2
        reach = middle if reach is None else min(max(reach, 1), middle)
        first, last = self._on_host[middle + reach], self._on_host[middle - reach]
        vectors = self.norm(self.table.weight[first : last + 1])
        return Distances(vectors, self.buckets[middle - reach : middle + reach + 1] - first)


POSITION_BIASES: dict[str, type[DistanceBias | DistanceVectors]] = {
    "distance": DistanceBias,
    "disentangled": DistanceVectors,
}
