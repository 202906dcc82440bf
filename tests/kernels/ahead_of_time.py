"""Compiles the attention kernels for a GPU that is not there, exactly as a launch on it would."""

import re
import subprocess
import tempfile
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import jit

from lmcli.kernels import triton_interpreter
from lmcli.kernels.attention.bias import PositionBias
from lmcli.kernels.attention.function import attention
from lmcli.kernels.attention.layout import packed_layout

# The most that one block may ask for, by compute capability.
SHARED_BYTES = {80: 163 * 1024, 86: 99 * 1024, 90: 227 * 1024}


def launches(head_size, dropout, dtype, lengths=(5, 70), heads=4, key_heads=2, *, bias=False, reach=128, learns=True):
    """The kernel and arguments of each launch in a forward and backward pass, by the kernel's name."""
    found = {}

    def record(kernel, grid, *args, **settings):
        # Off the GPU, bf16 is widened for the interpreter; so fp16 is traced, and relabelled here.
        args = [arg.view(dtype) if getattr(arg, "dtype", None) == torch.float16 else arg for arg in args]
        found[kernel.fn.__name__] = kernel, args, settings

    offsets = np.cumsum([0, *lengths])
    table = PositionBias(torch.zeros(heads, 2 * reach + 1, requires_grad=learns)) if bias else None
    layout = packed_layout(
        offsets, causal=False, bias="distance" if bias else None, device=torch.device("cpu"), backend="triton"
    )
    fused = torch.zeros(sum(lengths), heads + 2 * key_heads, head_size, dtype=torch.float16, requires_grad=True)
    with mock.patch.object(triton_interpreter, "interpret", record):
        out = attention(*fused.split([heads, key_heads, key_heads], 1), layout, dropout, torch.tensor([1]), bias=table)
        out.backward(torch.zeros_like(out))
    return found


def compile_launch(kernel, args, settings, capability):
    """Triton's own launch path, up to the point where it would load the binary."""
    card = SimpleNamespace(
        get_current_device=lambda: f"sm_{capability}",
        get_current_stream=lambda device: None,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    with mock.patch.object(jit, "driver", SimpleNamespace(active=card)):
        return kernel.run(*args, grid=None, warmup=True, **settings)


def spilled_bytes(compiled):
    """Each thread's stack and local memory, where registers go that do not fit."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as binary:
        binary.write(compiled.asm["cubin"])
        binary.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", binary.name]
        report = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    usage = {name: int(count) for name, count in re.findall(r"\b(STACK|LOCAL):(\d+)", report)}
    return usage["STACK"] + usage["LOCAL"]
