"""Checks a back end's output and gradients against the float64 reference."""

import math
from functools import partial

import numpy as np
import torch
from torch import Tensor

from lmcli.kernels.attention.bias import PositionBias
from lmcli.kernels.attention.function import attention
from lmcli.kernels.attention.layout import Layout, cache_layout, cross_layout, packed_layout
from lmcli.kernels.attention.reference import reference_attention, reference_bias
from lmcli.runtime.device import fork_rng

TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def self_check(
    backend: str,
    device: torch.device,
    dtype: torch.dtype,
    head_size: int = 64,
    *,
    dropout: bool = False,
    bias: str | None = None,
) -> float:
    """The worst relative error over packed, causal, windowed, chosen-row, cached and cross-attention batches.

    A sound back end stays under `TOLERANCES[dtype]`. PyTorch's generators are left as they were.
    """
    # On a GPU, one sequence is long enough to run the kernels' pipelined loops through all their stages.
    offsets = np.cumsum([0, 3, 0, 1, 65, 700 if device.type == "cuda" else 210, 17])
    rows = np.arange(2, offsets[-1], 7)
    slots, past, new = np.array([0, 80, 240]), np.array([70, 0, 33]), np.array([1, 9, 1])
    packed = partial(packed_layout, offsets, bias=bias, device=device, backend=backend)
    layouts = [
        packed(causal=False),
        packed(causal=True),
        packed(causal=False, window=20),
        packed(causal=True, window=40),
        packed(causal=False, rows=rows),
        cache_layout(slots, past, new, 320, bias=bias, device=device, backend=backend),
    ]
    across = partial(cross_layout, np.array([0, 70, 70, 75]), device=device, backend=backend)
    crossing = [
        across(np.array([0, 9, 20]), np.array([9, 11, 130]), 150, slotted=False),
        across(slots, past + new, 320, slotted=True),
    ]
    error = partial(layout_error, device=device, dtype=dtype, head_size=head_size)
    errors = [error(layout, bias=bias) for layout in layouts]
    errors += [error(layout, scale=1 / head_size) for layout in crossing]
    if bias:  # as under LoRA, which takes another kernel
        errors.append(error(layouts[0], dropout=0.25 * dropout, scale=1 / head_size, bias=bias, bias_learns=False))
    if dropout:
        errors += [error(layout, dropout=0.25, bias=bias) for layout in layouts[:2]]
        errors.append(error(crossing[0], dropout=0.25))
    return max(errors)


def layout_error(
    layout: Layout,
    device: torch.device,
    dtype: torch.dtype,
    head_size: int,
    dropout: float = 0.0,
    heads: int = 2,
    key_heads: int = 1,
    *,
    scale: float | None = None,
    bias: str | None = None,
    bias_learns: bool = True,
    reach: int = 20,
) -> float:
    """The worst error of the output and all gradients, each relative to its largest value.

    `bias` is a kind of position bias, which is drawn at random for distances up to `reach`.
    """
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast(device.type, enabled=False):
        generator = torch.Generator().manual_seed(0)
        q, out_grad = torch.randn(2, layout.query_count, heads, head_size, generator=generator).to(dtype)
        k, v = torch.randn(2, layout.key_count, key_heads, head_size, generator=generator).to(dtype)
        shapes: dict[str | None, dict[str, tuple[int, ...]]] = {
            None: {},
            "distance": {"by_distance": (heads, 2 * reach + 1)},
            "disentangled": {"by_query": (len(q), heads, 7), "by_key": (len(k), heads, 7)},
        }
        terms = {name: torch.randn(shape, generator=generator).to(dtype) for name, shape in shapes[bias].items()}
        columns = torch.randint(7, (2 * reach + 1,), generator=generator)

        def position_bias(device: torch.device, dtype: torch.dtype) -> PositionBias:
            leaves = {
                name: term.to(device, dtype, copy=True).requires_grad_(bias_learns) for name, term in terms.items()
            }
            return PositionBias(**leaves, columns=columns.to(device) if bias == "disentangled" else None)

        keys = np.arange(layout.key_count)
        spans = layout.spans
        visible = torch.from_numpy((keys >= spans.key_starts[:, None]) & (keys < spans.key_ends[:, None]))

        inputs = [tensor.to(device, copy=True).requires_grad_() for tensor in (q, k, v)]
        seed, keep = torch.tensor([2**40 + 1], device=device), None
        if dropout:
            kept = recover_kept(inputs[0], inputs[1], layout, dropout, seed) & visible
            draws = kept[:, visible].double()
            # Five standard errors, and FlashAttention rounds the rate to 8 bits.
            margin = 5 * math.sqrt(dropout * (1 - dropout) / draws.numel()) + 2**-8
            if abs(draws.mean() - (1 - dropout)) > margin:
                return math.inf
            keep = kept.double() / (1 - dropout)
        given = position_bias(device, torch.float32)
        with fork_rng(device):  # on a GPU, PyTorch's back ends draw from its generator and not from `seed`
            out = attention(
                inputs[0], inputs[1], inputs[2], layout, dropout, seed, scale=scale, bias=given if bias else None
            )
        found = out.detach(), *torch.autograd.grad(out, inputs + given.terms * bias_learns, out_grad.to(device))

        q, k, v = (tensor.double().requires_grad_() for tensor in (q, k, v))
        exact = position_bias(q.device, torch.float64)
        added = reference_bias(exact, torch.from_numpy(keys - spans.require_positions()[:, None])) if bias else None
        out = reference_attention(q, k, v, visible, keep, scale=scale, added=added)
        wanted = out.detach(), *torch.autograd.grad(out, (q, k, v, *exact.terms * bias_learns), out_grad.double())
        return max(relative_error(*pair) for pair in zip(found, wanted, strict=True))


def relative_error(found: Tensor, wanted: Tensor) -> float:
    # The floor is for gradients that are exactly zero, as in a sequence of one token.
    error = float((found.cpu().double() - wanted).abs().max() / wanted.abs().max().clamp(min=0.1))
    return math.inf if math.isnan(error) else error


def recover_kept(q: Tensor, k: Tensor, layout: Layout, dropout: float, seed: Tensor) -> Tensor:
    """Which weights dropout keeps, [heads, queries, keys]; it means nothing outside a row's range.

    With zero scores and one-hot values, an output is positive just where its key was kept.
    """
    size = q.shape[2]
    passes = -(-int((layout.spans.key_ends - layout.spans.key_starts).max()) // size)
    columns = torch.arange(layout.key_count) % (passes * size)  # no two keys of one row share a column
    outputs = []
    for first in range(0, passes * size, size):
        values = (columns[:, None] == torch.arange(first, first + size))[:, None].expand(k.shape)
        with fork_rng(q.device):
            outputs.append(attention(q * 0, k, values.contiguous().to(k), layout, dropout, seed).detach().cpu())
    return (torch.cat(outputs, 2) > 0)[:, :, columns].transpose(0, 1)
