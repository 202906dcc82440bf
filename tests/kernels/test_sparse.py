"""A CPU's decoding step, against SDPA."""

import numpy as np
import pytest
import torch

from lmcli.kernels.attention.bias import PositionBias
from lmcli.kernels.attention.function import attention
from lmcli.kernels.attention.layout import cache_layout, cross_layout
from lmcli.kernels.attention.sdpa.plan import SdpaPlan
from lmcli.kernels.attention.sparse import SparsePlan

CPU, SLOT = torch.device("cpu"), 300
PAST, NEW = np.array([7, 0, 290, 0, 30, 1]), np.array([1, 40, 1, 1, 3, 1])
STARTS = np.array([0, 1, 2, 4, 5, 6]) * SLOT


def tensors(queries, key_heads):
    generator = torch.Generator().manual_seed(0)
    q = torch.randn(queries, 4, 24, generator=generator) * 20  # scores that would overflow a bare exp
    return q, *torch.randn(2, 7 * SLOT, key_heads, 24, generator=generator)


@pytest.mark.parametrize("key_heads", [4, 2])
@pytest.mark.parametrize("kind", ["plain", "window", "bias", "cross"])
@torch.inference_mode()
def test_it_equals_sdpa_with_long_sequences_among_the_short(kind, key_heads):
    place = {"device": CPU, "backend": "torch"}
    if kind == "cross":
        layout = cross_layout(np.append(0, NEW.cumsum()), STARTS, PAST + NEW, 7 * SLOT, slotted=True, **place)
    else:
        layout = cache_layout(STARTS, PAST, NEW, 7 * SLOT, window=5 if kind == "window" else None, **place)
    assert isinstance(layout.plan, SparsePlan)
    bias, scale = (PositionBias(torch.linspace(-9, 9, 44).view(4, 11)), 1.0) if kind == "bias" else (None, 24**-0.5)
    q, k, v = tensors(NEW.sum(), key_heads)
    expected = SdpaPlan(layout.spans, CPU).attend(q, k, v, 0.0, None, scale, bias)
    torch.testing.assert_close(attention(q, k, v, layout, scale=scale, bias=bias), expected, atol=1e-4, rtol=0)


@torch.inference_mode()
def test_no_bit_depends_on_the_batch():
    def attend(q, chosen):
        layout = cache_layout(STARTS[chosen], PAST[chosen], NEW[chosen], 7 * SLOT, device=CPU, backend="torch-unpadded")
        return attention(q, k, v, layout)

    q, k, v = tensors(NEW.sum(), 2)
    alone = [attend(own, [at]) for at, own in enumerate(q.split(NEW.tolist()))]
    assert torch.equal(attend(q, slice(None)), torch.cat(alone))
