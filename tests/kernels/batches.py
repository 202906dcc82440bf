"""Ragged batches, and the back ends that the attention tests run them on."""

import importlib.util

import numpy as np
import pytest
import torch

from lmcli.kernels.attention.layout import cache_layout, cross_layout, packed_layout

CPU = torch.device("cpu")
needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
needs_ampere = pytest.mark.skipif(
    not torch.cuda.is_available() or torch.cuda.get_device_capability() < (8, 0),
    reason="needs an NVIDIA GPU of compute capability 8.0 or later",
)


def _interpreter_works():
    if not importlib.util.find_spec("triton"):
        return False

    def release(package):
        return tuple(int(part) for part in importlib.import_module(package).__version__.split(".")[:2])

    return release("triton") > (3, 6) or release("numpy") < (2, 4)


needs_interpreter = pytest.mark.skipif(
    not _interpreter_works(), reason="needs Triton's interpreter; that of 3.6 fails under NumPy 2.4"
)


def target(backend, device, dtype, *marks):
    name = f"{backend}-{device}-{str(dtype).removeprefix('torch.')}"
    return pytest.param((backend, torch.device(device), dtype), marks=marks, id=name)


SDPA = [
    target("torch", "cpu", torch.float32),
    target("torch", "cpu", torch.bfloat16),
    target("torch", "cuda", torch.float32, needs_gpu),
    target("torch", "cuda", torch.float16, needs_gpu),
    target("torch", "cuda", torch.bfloat16, needs_ampere),
]
FLASH = [target("torch-flash", "cuda", dtype, needs_ampere) for dtype in (torch.float16, torch.bfloat16)]
TRITON = [
    target("triton", "cpu", torch.float32, needs_interpreter),
    target("triton", "cuda", torch.float16, needs_ampere, needs_triton),
    target("triton", "cuda", torch.bfloat16, needs_ampere, needs_triton),
]


def packed(lengths, causal=False, **options):
    offsets = np.cumsum([0, *lengths])
    return lambda device, backend, **more: packed_layout(
        offsets, causal=causal, device=device, backend=backend, **options | more
    )


def cached(slots, past, new, slot_size=150, **options):
    arrays = np.array(slots) * slot_size, np.array(past), np.array(new), (slots[-1] + 1) * slot_size
    return lambda device, backend, **more: cache_layout(*arrays, device=device, backend=backend, **options | more)


def cross(queries, keys, slots=None, slot_size=80):
    slotted = slots is not None
    starts = np.array(slots) * slot_size if slotted else np.cumsum([0, *keys])[:-1]
    arrays = np.cumsum([0, *queries]), starts, np.array(keys), (slots[-1] + 1) * slot_size if slotted else sum(keys)
    return lambda device, backend: cross_layout(*arrays, slotted=slotted, device=device, backend=backend)


EDGES = [0, 1, 63, 64, 0, 65, 1, 15, 17, 0]
LONG = [7, 290, 3]
BATCHES = {
    "edges": packed(EDGES),
    "edges-causal": packed(EDGES, causal=True),
    "long": packed(LONG),
    "long-causal": packed(LONG, causal=True),
    "window": packed(LONG, window=9),
    "wide-causal-window": packed(LONG, causal=True, window=170),
    "window-of-none": packed([5, 20], window=0),
    "equal": packed([32] * 3),
    "sentences": packed([5, 9, 4, 11, 7, 6, 9, 3, 10, 8, 5, 12]),
    "one-token": packed([1]),
    "rows": packed(EDGES, rows=np.array([0, 1, 2, 40, 130, 131, 192, 225])),
    "rows-of-equal-lengths": packed([24] * 4, rows=np.array([0, 5, 6, 50, 95])),
    "rows-causal-window": packed(LONG, causal=True, window=30, rows=np.arange(8, 290, 2)),
    "prefill": cached([0, 1, 2], [0, 0, 0], [70, 3, 20]),
    "prefill-last-rows": cached([0, 1, 2], [0, 0, 0], [70, 3, 20], rows=np.array([69, 72, 92])),
    "decode": cached([0, 1, 3, 4], [149, 0, 64, 17], [1, 1, 1, 1]),
    "extend-window": cached([1, 2, 3], [100, 9, 30], [5, 0, 66], window=12),
    "cross": cross([3, 0, 70, 0, 1, 9, 0], [80, 12, 5, 0, 1, 66, 4]),
    "cross-of-equal-counts": cross([4, 20, 6], [20, 6, 4]),
    "cross-decode": cross([1, 1, 1, 1], [80, 3, 17, 64], slots=[0, 1, 3, 4]),
    "cross-beams": cross([4, 0, 4, 2], [9, 30, 70, 1], slots=[1, 2, 3, 5]),
}
