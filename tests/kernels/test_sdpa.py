import subprocess
import sys

import numpy as np
import pytest
import torch

from lmcli.kernels.attention.check import layout_error, recover_kept
from lmcli.kernels.attention.function import attention
from lmcli.kernels.attention.sdpa import plan as sdpa
from tests.kernels.batches import CPU, cached, packed


@pytest.fixture
def calls(monkeypatch):
    """The arguments of every SDPA call."""
    found = []

    def spy(q, k, v, mask, **options):
        found.append({"q": q, "k": k, "mask": mask, **options})
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, **options)

    monkeypatch.setattr(sdpa, "scaled_dot_product_attention", spy)
    return found


def run(batch):
    layout = batch(CPU, "torch")
    q, fused = torch.randn(layout.query_count, 2, 8), torch.randn(layout.key_count, 2, 2, 8)
    attention(q, *fused.unbind(1), layout)
    return q, fused


def is_view(block, of):
    return block.untyped_storage().data_ptr() == of.untyped_storage().data_ptr()


@pytest.mark.parametrize("causal", [False, True])
def test_equal_runs_are_views_with_no_mask(calls, causal):
    q, fused = run(packed([128] * 6 + [40] + [128] * 5, causal=causal))
    assert [len(call["q"]) for call in calls] == [6, 1, 5]
    for call in calls:
        assert is_view(call["q"], q) and is_view(call["k"], fused)
        assert call["mask"] is None and call["is_causal"] == causal


def test_chosen_rows_leave_equal_keys_in_place(calls):
    _, fused = run(packed([64] * 8, rows=np.array([0, 1, 2, 70, 300, 301])))
    (call,) = calls
    assert is_view(call["k"], fused) and call["q"].shape[2] == 3 and call["mask"] is None


def test_near_lengths_share_a_call_and_a_long_one_does_not_pad_them(calls):
    run(packed([9, 12, 10, 11] * 8 + [400] + [12, 9] * 4))
    assert sorted((len(call["k"]), call["k"].shape[2]) for call in calls) == [(1, 400), (40, 12)]


def test_a_decoding_step_reads_the_cache_in_place(calls):
    _, cache = run(cached([0, 1, 2, 3], [20, 5, 11, 30], [1, 1, 1, 1]))
    (call,) = calls
    assert is_view(call["k"], cache) and call["k"].shape[2] == 31


def test_a_window_costs_in_proportion_to_the_length(calls):
    run(packed([4096], window=64))
    assert sum(call["q"].shape[2] * call["k"].shape[2] for call in calls) <= 4096 * 256


@pytest.mark.parametrize("seed", range(30))
def test_random_batches_match_float64(seed):
    random = np.random.default_rng(seed)
    count = random.integers(2, 9)
    lengths = random.integers(0, random.choice([8, 40, 330]), count) + (np.arange(count) == 0)
    options = {"window": random.choice([None, 3, 50])}
    if seed % 2:
        options["rows"] = np.union1d(0, np.flatnonzero(random.random(lengths.sum()) < random.choice([0.05, 0.7])))
    if seed % 3:
        batch = packed(lengths, causal=seed % 3 == 1, **options)
    else:
        slots = np.sort(random.choice(9, count, replace=False))
        batch = cached(slots, random.integers(0, 20, count), lengths, lengths.max() + 20, **options)
    assert layout_error(batch(CPU, "torch"), CPU, torch.float32, 8) < 1e-4


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("lengths", "window"), [([40] * 3, None), ([40, 37, 5], None), ([90, 20], 8)])
def test_training_in_bf16_takes_plain_products(calls, lengths, window, causal):
    layout = packed(lengths, causal=causal, window=window)(CPU, "torch")
    assert layout_error(layout, CPU, torch.bfloat16, 8, heads=4, key_heads=2) < 0.03
    assert not calls


@pytest.mark.parametrize("lengths", [[150] * 6, [200, 200], [60, 59, 58] * 8])
@pytest.mark.parametrize("causal", [False, True])
def test_dropout_on_batches_too_large_for_one_pass(lengths, causal):
    layout = packed(lengths, causal=causal)(CPU, "torch")
    assert layout_error(layout, CPU, torch.float32, 64, 0.1, heads=4, key_heads=2) < 1e-4


def test_each_slice_of_a_large_batch_has_its_own_mask():
    layout = packed([256] * 3)(CPU, "torch")
    q = torch.zeros(768, 2, 64)
    kept = recover_kept(q, q, layout, 0.5, torch.tensor([1]))
    masks = [kept[head, at : at + 256, at : at + 256] for head in (0, 1) for at in (0, 256, 512)]
    assert len({mask.numpy().tobytes() for mask in masks}) == 6


@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_autocast_with_queries_wider_than_values(dropout):
    layout = packed([200] * 4)(CPU, "torch")
    q, k, v = (torch.randn(800, 2, 32, requires_grad=True) for _ in range(3))
    with torch.autocast("cpu", torch.bfloat16):
        out = attention(q, k, v.bfloat16(), layout, dropout, torch.tensor([1]))
    out.sum().backward()
    assert out.dtype == torch.bfloat16
    torch.testing.assert_close(out.float(), attention(q, k, v, layout, dropout, torch.tensor([1])), atol=0.03, rtol=0)


def test_the_cpu_path_imports_no_compiler():
    script = """
import sys, torch
before = set(sys.modules)
from lmcli.kernels.attention.function import attention
from lmcli.kernels.attention.backends import choose_attention
from lmcli.kernels.attention.layout import packed_layout
cpu = torch.device("cpu")
backend = choose_attention("auto", cpu, torch.float32, 64).backend
layout = packed_layout([0, 3, 8, 10], causal=False, device=cpu, backend=backend)
q = torch.randn(10, 2, 64, requires_grad=True)
(attention(q, q, q, layout) + attention(q, q, q, layout, 0.1, torch.tensor([1]))).sum().backward()
print([name for name in set(sys.modules) - before if name.startswith(("triton", "torch._dynamo", "sympy"))])
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "[]\n"
