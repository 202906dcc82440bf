"""Times a back end's forward and backward pass."""

import statistics
import time
from collections.abc import Callable

import numpy as np
import torch

from lmcli.kernels.attention.bias import PositionBias
from lmcli.kernels.attention.function import attention
from lmcli.kernels.attention.layout import packed_layout
from lmcli.runtime.device import synchronize


def sentence_lengths(count: int) -> np.ndarray:
    """Lengths like those of fine-tuning data: about 25 tokens, with a tail of longer ones."""
    return 3 + np.random.default_rng(0).gamma(3, 7.5, count).astype(np.int64)


def time_attention(
    backend: str,
    lengths: np.ndarray,
    device: torch.device,
    dtype: torch.dtype,
    *,
    heads: int,
    head_size: int,
    causal: bool = False,
    dropout: float = 0.0,
    bias: str | None = None,
) -> float:
    """Seconds for a forward and backward pass. The layout, which all layers share, is not counted.

    `bias` is None or "distance", for a table like T5's that learns.
    """
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.random.fork_rng([device] if device.type == "cuda" else []),
    ):
        layout = packed_layout(np.cumsum([0, *lengths]), causal=causal, bias=bias, device=device, backend=backend)
        fused = torch.randn(layout.key_count, 3, heads, head_size, device=device, dtype=dtype)
        q, k, v = (part.requires_grad_() for part in fused.unbind(1))
        out_grad, seed = torch.randn_like(q), torch.tensor([1], device=device)
        tables = [torch.randn(heads, 257, device=device, requires_grad=True)] if bias else []
        shared = PositionBias(tables[0]) if bias else None  # as by a model's layers
        return median_seconds(
            lambda: torch.autograd.grad(
                attention(q, k, v, layout, dropout, seed, bias=shared), (q, k, v, *tables), out_grad
            ),
            device,
        )


def median_seconds(run: Callable[[], object], device: torch.device) -> float:
    """Calls are queued back to back, as a model's layers are, so launching counts only if it is the limit."""
    calls = 10 if device.type == "cuda" else 1
    run()  # compiles, and warms the allocator
    timings = []
    for _ in range(5):
        synchronize(device)
        start = time.perf_counter()
        for _ in range(calls):
            run()
        synchronize(device)
        timings.append((time.perf_counter() - start) / calls)
    return statistics.median(timings)
