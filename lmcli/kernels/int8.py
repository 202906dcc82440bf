"""A projection whose product runs in 8-bit integers, through oneDNN.

Each token gets a scale of its own, so no token's result depends on the others. Before that, each channel is centred
and its range is shared between the activations and the weights, and the few wildest channels are left in fp32.
"""

import platform
from functools import cache
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

_WILD_CHANNELS = 6
# With fewer rows an fp32 product is added up in another order, and a last bit can flip a later rounding.
_FEWEST_ROWS = 4
_TOP = 255  # of an activation


def _product(activations: Tensor, packed: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
    return torch.ops.onednn.qlinear_pointwise.default(
        activations, 1.0, 0, packed, scales, zeros, None, 1.0, 0, torch.float32, "none", [], ""
    )


def _padded_count(rows: int) -> int:
    """oneDNN takes over a millisecond to prepare for each new count of rows, so counts keep four binary digits."""
    unit = max(_FEWEST_ROWS, 1 << max(0, rows.bit_length() - 4))
    return rows + -rows % unit


def _rows_in_bytes(x: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """q [count, inputs] and (step, low) [rows, 2], where x = low + step * q in each row. The rows of q beyond x's are
    unset. An operator meant for embedding tables does this in one pass, and puts the floats after each row's bytes."""
    fused = torch.ops.quantized.embedding_bag_byte_prepack.default(x)
    q = fused.new_empty(count, x.shape[1])
    q[: len(x)] = fused[:, :-8]
    return q, fused[:, -8:].clone(memory_format=torch.contiguous_format).view(torch.float32)


def _packed(weights: Tensor) -> Tensor:
    return torch.ops.onednn.qlinear_prepack(weights, None)


@cache
def largest_weight() -> int | None:
    """Without VNNI, two products are added in 16 bits, and overflow silently. None where oneDNN is of no use."""
    if platform.machine() not in ("x86_64", "AMD64") or not torch.backends.mkldnn.is_available():
        return None
    activations = torch.full((4, 64), _TOP, dtype=torch.uint8)
    for limit in (127, 63):
        weights = _packed(torch.full((64, 64), limit, dtype=torch.int8))
        if (_product(activations, weights, torch.ones(64), torch.zeros(64).long()) == _TOP * limit * 64).all():
            return limit
    return None


class Quantised(NamedTuple):
    """y = step * (q @ weights.T) * scales + [low, 1, x[wild]] @ rest, where x * stretch + shift = low + step * q."""

    weights: Tensor  # [outputs, inputs] int8
    scales: Tensor  # [outputs]
    rest: Tensor  # [2 + wild, outputs]
    stretch: Tensor  # [inputs], 0 for a wild channel
    shift: Tensor  # [inputs]
    wild: Tensor

    @classmethod
    def of(cls, weight: Tensor, bias: Tensor | None, sample: Tensor, limit: int) -> Self:
        """`sample` [tokens, inputs] shows how the inputs usually lie."""
        # A ReLU's many zeros are exact while they are the lowest value. Otherwise they would all err the same way.
        centre = sample.median(dim=0).values * (sample.min() < 0)
        centred = sample - centre
        # Against each token's own range, which is what sets its step.
        spread = (centred / centred.abs().amax(dim=1, keepdim=True).clamp(min=1e-12)).square().mean(dim=0).sqrt()
        # After a ReLU most channels may be silent in the sample, though not in use.
        spread = spread.clamp(min=max(1e-6, float(spread[spread > 0].median().nan_to_num())))
        size = weight.square().mean(dim=0).sqrt()
        size = size.clamp(min=max(1e-12, float(size.median()) / 16))
        wild = (spread * size).topk(min(_WILD_CHANNELS, len(size))).indices
        smoothing = (spread / size).sqrt()
        smoothed = weight * smoothing.index_fill(0, wild, 0)
        scales = torch.maximum(smoothed.amax(dim=1), -smoothed.amin(dim=1)).clamp(min=1e-20) / limit
        smoothed.div_(scales[:, None]).round_()
        stretch, centre = smoothing.reciprocal().index_fill(0, wild, 0), centre.index_fill(0, wild, 0)
        constant = weight @ centre if bias is None else weight @ centre + bias
        rest = torch.cat([torch.stack([smoothed.sum(dim=1) * scales, constant]), weight[:, wild].T])
        return cls(smoothed.to(torch.int8), scales, rest, stretch, -centre * stretch, wild)


class Int8Linear(nn.Module):
    """Passes over memory cost as much as the product, so they work in place: on the input too, if it `is_last_user`."""

    def __init__(self, quantised: Quantised, is_last_user: bool = False):
        super().__init__()
        self.quantised, self._is_last_user = quantised, is_last_user
        self._parts: dict[tuple[int, ...], tuple[Tensor, ...]] = {}

    def _part(self, outputs: slice) -> tuple[Tensor, ...]:
        """oneDNN's layout cannot be sliced, so each run of outputs is packed when it is first asked for."""
        own = self.quantised
        if (key := outputs.indices(len(own.scales))) not in self._parts:
            scales, rest = own.scales[outputs], own.rest[:, outputs].contiguous()
            self._parts[key] = _packed(own.weights[outputs]), scales, torch.zeros(len(scales)).long(), rest
        return self._parts[key]

    def forward(self, input: Tensor, outputs: slice | None = None) -> Tensor:
        own, (*weights, rest) = self.quantised, self._part(outputs or slice(None))
        if not (rows := len(input)):
            return input.new_empty(0, rest.shape[1])
        beside = input.new_ones(count := _padded_count(rows), len(rest))
        beside[:rows, 2:] = input.index_select(1, own.wild)
        stretched = torch.addcmul(own.shift, input, own.stretch, out=input if self._is_last_user else None)
        activations, step_and_low = _rows_in_bytes(stretched, count)
        beside[:rows, 0] = step_and_low[:, 1]
        product = _product(activations, *weights)
        product[:rows].mul_(step_and_low[:, :1])
        return product.addmm_(beside, rest)[:rows]
