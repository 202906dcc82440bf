"""Dropout. On the CPU, torch draws one number at a time; NumPy's raw bits are several times faster."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

_LEVELS = 1 << 16


def draw_seed(device: torch.device | str = "cpu") -> Tensor:
    """A seed from torch's own generator, so that `torch.manual_seed` decides every mask."""
    return torch.randint(1 << 62, (1,), device=device)


def keep_mask(shape: Sequence[int], rate: float, seed: int) -> Tensor:
    """Float32 factors on the CPU: 0 with probability `rate`, otherwise 1 / (1 - rate)."""
    count = math.prod(shape)
    draws = np.random.SFC64(seed).random_raw((count + 3) // 4).view(np.uint16)[:count]
    kept = draws >= min(round(rate * _LEVELS), _LEVELS - 1)
    return torch.from_numpy(kept.view(np.uint8)).view(*shape).float().mul_(1 / (1 - rate))


def dropout(x: Tensor, rate: float) -> Tensor:
    if rate == 0 or x.numel() == 0:
        return x
    if x.device.type != "cpu" or torch.compiler.is_compiling():
        return functional.dropout(x, rate)
    return x * keep_mask(x.shape, rate, int(draw_seed())).to(x.dtype)
