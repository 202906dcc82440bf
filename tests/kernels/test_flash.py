"""What the flash plan asks of PyTorch's operator. The kernel itself is tested on a GPU, in test_attention."""

import pytest
import torch

from lmcli.kernels.attention.function import attention
from lmcli.kernels.attention.reference import reference_attention
from tests.kernels.batches import BATCHES, CPU


@pytest.fixture
def flash_calls():
    """Gives the real operator, with its real schema, a CPU kernel that follows its documentation."""
    calls = []

    def kernel(q, k, v, query_offsets, key_offsets, longest, _, dropout, causal, debug, scale, **window):
        calls.append(longest)
        assert query_offsets.dtype == torch.int32 and torch.equal(query_offsets, key_offsets)
        assert query_offsets.diff().min() > 0 and query_offsets.diff().max() == longest
        owner = torch.repeat_interleave(query_offsets.diff())
        back = torch.arange(len(q))[:, None] - torch.arange(len(k))
        left, right = window["window_size_left"], 0 if causal else window["window_size_right"]
        visible = (owner[:, None] == owner) & ((back <= left) | (left < 0)) & ((-back <= right) | (right < 0))
        return reference_attention(q, k, v, visible, scale=scale).to(q.dtype), *(torch.empty(0) for _ in range(4))

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", kernel, "CPU")
        yield calls


@pytest.mark.parametrize("batch", BATCHES)
def test_flash_is_used_where_it_applies_and_agrees_with_sdpa(flash_calls, batch):
    layout = BATCHES[batch](CPU, "torch-flash")
    q, (k, v) = torch.randn(layout.query_count, 2, 8), torch.randn(2, layout.key_count, 1, 8)
    wanted = attention(q, k, v, BATCHES[batch](CPU, "torch"), scale=0.7)
    torch.testing.assert_close(attention(q, k, v, layout, scale=0.7), wanted)
    assert bool(flash_calls) != batch.startswith(("one-token", "rows", "prefill", "decode", "extend", "cross"))
