"""Position biases. Off a GPU, Triton runs in its interpreter."""

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

from lmcli.kernels.attention.bias import PositionBias
from lmcli.kernels.attention.check import TOLERANCES, layout_error
from lmcli.kernels.attention.function import attention
from lmcli.kernels.attention.opaque import traceable
from lmcli.kernels.attention.sdpa import bands
from tests.kernels.batches import BATCHES, CPU, SDPA, TRITON, cached, cross, needs_interpreter, needs_triton, packed

SELF_ATTENTION = [name for name in BATCHES if not name.startswith("cross")]
QUICK = ["edges", "rows-causal-window", "decode", "extend-window"]  # in the interpreter
both_kinds = pytest.mark.parametrize("kind", ["distance", "disentangled"])


def random_bias(kind, count, heads=2, learns=True):
    if kind == "distance":
        return PositionBias(torch.randn(heads, 9, requires_grad=learns))
    by_query, by_key = (torch.randn(count, heads, 4, requires_grad=learns) for _ in range(2))
    return PositionBias(None, by_query, by_key, torch.tensor([0, 0, 1, 2, 3]))


def test_the_bias_of_the_definition_picks_the_key():
    """Independent of the reference: with values that name their keys, a huge bias shows where it fell."""
    layout, zeros = packed([2, 5])(CPU, "torch"), torch.zeros(7, 1, 1)

    def picked(bias):
        return attention(zeros, zeros, torch.arange(7.0)[:, None, None], layout, bias=bias).flatten().tolist()

    next_key = [1, 0.5, 3, 4, 5, 6, 4]
    assert picked(PositionBias(torch.tensor([[0, 0, 0, 99.0, 0]]))) == pytest.approx(next_key)
    second, columns = torch.tensor([0, 99.0]).repeat(7, 1, 1), torch.tensor([0, 0, 0, 1, 0])
    assert picked(PositionBias(by_query=second, columns=columns)) == pytest.approx(next_key)
    second[:6] = 0
    assert picked(PositionBias(by_key=second, columns=columns)) == pytest.approx([0.5, 0.5, 4, 4, 4, 6, 4])


@both_kinds
@pytest.mark.parametrize("target", SDPA)
@pytest.mark.parametrize("batch", SELF_ATTENTION)
def test_sdpa_matches_float64(target, batch, kind):
    backend, device, dtype = target
    error = layout_error(BATCHES[batch](device, backend), device, dtype, 16, heads=4, key_heads=2, scale=0.4, bias=kind)
    assert error < TOLERANCES[dtype]


def triton_error(target, batch, size=64, **options):
    backend, device, dtype = target
    layout = batch(device, backend, bias="distance")
    assert layout.backend == "triton"
    return layout_error(layout, device, dtype, size, **{"heads": 1, "scale": 0.2, "bias": "distance"} | options)


@pytest.mark.parametrize("target", TRITON)
@pytest.mark.parametrize(
    "batch", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in SELF_ATTENTION]
)
def test_triton_matches_float64(target, batch):
    assert triton_error(target, BATCHES[batch]) < TOLERANCES[target[2]]


@pytest.mark.parametrize("target", TRITON)
@pytest.mark.parametrize(
    "options",
    [
        {"reach": 1},
        {"reach": 128},
        {"heads": 4, "key_heads": 2},
        {"dropout": 0.2},
        {"bias_learns": False},
        {"size": 32, "scale": 1.0},
        {"size": 128},
    ],
    ids=str,
)
def test_triton_with_other_tables_heads_and_dropout(target, options):
    assert triton_error(target, packed([3, 70]), **options) < TOLERANCES[target[2]]


@needs_interpreter
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_interpreter_in_half_precision(dtype):
    assert triton_error(("triton", CPU, dtype), packed([9, 70], causal=True), dropout=0.2) < TOLERANCES[dtype]


@pytest.mark.parametrize("target", SDPA[:1] + TRITON)
def test_the_tables_gradient_repeats_bit_for_bit(target):
    backend, device, dtype = target
    x, table = torch.randn(50, 1, 64, device=device, dtype=dtype), torch.randn(1, 9, device=device, requires_grad=True)
    layout, seed = packed([10, 40], bias="distance")(device, backend), torch.tensor([3], device=device)
    first, second = (
        torch.autograd.grad(attention(x, x, x, layout, 0.1, seed, bias=PositionBias(table)), table, x)[0]
        for _ in range(2)
    )
    assert first.any() and torch.equal(first, second)


@both_kinds
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("lengths", [[5, 9, 7], [150] * 6, [300, 300], [60, 59, 58] * 5])
def test_dropout_on_a_cpu_gives_the_bias_its_gradient(lengths, causal, kind):
    layout = packed(lengths, causal=causal)(CPU, "torch")
    assert layout_error(layout, CPU, torch.float32, 64, 0.1, heads=3, scale=0.2, bias=kind) < 1e-4


@both_kinds
@pytest.mark.parametrize("batch", ["edges-causal", "long", "decode", "rows"])
def test_inference_takes_the_fused_kernel_and_agrees(batch, kind):
    layout = BATCHES[batch](CPU, "torch")
    q, (k, v) = torch.randn(layout.query_count, 2, 8), torch.randn(2, layout.key_count, 2, 8)
    bias = random_bias(kind, layout.key_count)
    if kind == "disentangled":
        bias = PositionBias(None, bias.by_query[: len(q)], bias.by_key, bias.columns)
    with torch.no_grad(), torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.FLASH_ATTENTION):
        found = attention(q, k, v, layout, bias=bias)
    wanted = attention(q, k, v, layout, bias=bias)
    assert wanted.requires_grad
    torch.testing.assert_close(found, wanted)


def stack(x, layouts, bias, dropout, recompute=False):
    def layer(x, layout, bias, seed):
        return x + attention(x, x, x, layout, dropout, seed, scale=0.3, bias=bias)

    for number, layout in enumerate(layouts):
        arguments = x, layout, bias, torch.tensor([number])
        x = checkpoint(layer, *arguments, use_reentrant=False) if recompute else layer(*arguments)
    return x


@both_kinds
@pytest.mark.parametrize("dropout", [0.0, 0.2])
def test_checkpointed_layers_give_the_same_bits(kind, dropout):
    x, bias = torch.randn(330, 2, 8, requires_grad=True), random_bias(kind, 330)
    runs = []
    for recompute in (False, True):
        out = stack(x, [packed([9, 300, 11, 10], causal=True)(CPU, "torch")] * 3, bias, dropout, recompute)
        runs.append((out, *torch.autograd.grad(out, [x, *bias.terms], out)))
    assert all(map(torch.equal, *runs))


def test_a_table_is_spread_once_for_a_layout_and_again_for_a_new_pass(monkeypatch):
    spreads, index = [], bands.distance_index
    monkeypatch.setattr(bands, "distance_index", lambda *arguments: spreads.append(1) or index(*arguments))
    layout, x, table = packed([9, 10])(CPU, "torch"), torch.randn(19, 2, 8), torch.randn(2, 9, requires_grad=True)
    first = stack(x, [layout] * 3, PositionBias(table), 0.0, recompute=True)
    first.sum().backward()
    assert len(spreads) == 1
    table.data.neg_()
    assert not torch.allclose(stack(x, [layout] * 3, PositionBias(table), 0.0), first)


@pytest.mark.parametrize(("kind", "learns"), [("distance", True), ("distance", False), ("disentangled", True)])
def test_a_compiled_graph_gives_the_eager_gradients(kind, learns):
    def model(x, layouts, *tensors):
        return stack(x, layouts, PositionBias(*tensors), 0.1, recompute=True)

    torch.compiler.reset()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    x, bias = torch.randn(30, 2, 8, requires_grad=True), random_bias(kind, 30, learns=learns)
    layout, tensors = packed([4, 0, 26])(CPU, "torch"), (bias.by_distance, bias.by_query, bias.by_key, bias.columns)
    opaque = [traceable(layout) for _ in range(2)]
    found, wanted = (
        (out, *torch.autograd.grad(out, [x, *bias.terms * learns], out))
        for out in (compiled(x, opaque, *tensors), model(x, [layout] * 2, *tensors))
    )
    torch.testing.assert_close(found, wanted)


def test_no_queries_give_the_table_a_zero_gradient():
    keys, bias = torch.randn(6, 2, 8), random_bias("distance", 6)
    out = attention(keys[:0], keys, keys, packed([4, 2], rows=[])(CPU, "torch"), bias=bias)
    assert not torch.autograd.grad(out.sum(), bias.terms)[0].any()


@pytest.mark.parametrize(
    ("backend", "kind"), [("torch-flash", "distance"), ("torch-flash", "disentangled"), ("triton", "disentangled")]
)
def test_sdpa_takes_over_from_a_back_end_that_lacks_the_bias(backend, kind):
    for batch in (packed([5, 9], bias=kind), cached([0, 1], [3, 8], [1, 1], bias=kind)):
        layout = batch(CPU, backend)
        assert layout.backend == "torch" and layout_error(layout, CPU, torch.float32, 8, bias=kind) < 1e-4


@pytest.mark.parametrize(
    ("batch", "backend", "bias", "cause"),
    [
        (packed([6]), "torch", PositionBias(torch.zeros(3, 5)), "2 heads"),
        (packed([6]), "torch", PositionBias(torch.zeros(2, 4)), "odd width"),
        (packed([6]), "torch", PositionBias(by_key=torch.zeros(6, 2, 4)), "needs `columns`"),
        (packed([6]), "torch", PositionBias(by_query=torch.zeros(5, 2, 4), columns=torch.arange(3)), "by_query must"),
        (packed([6]), "torch-flash", PositionBias(torch.zeros(2, 5)), "Name the bias"),
        pytest.param(packed([6]), "triton", PositionBias(torch.zeros(2, 5)), "Name the bias", marks=needs_triton),
        (packed([6], bias="alibi"), "torch", None, "unknown position bias"),
        (cross([2, 4], np.array([4, 2])), "torch", PositionBias(torch.zeros(2, 5)), "cross-attention"),
    ],
)
def test_a_bias_that_does_not_fit_is_refused(batch, backend, bias, cause):
    with pytest.raises(ValueError, match=cause):
        attention(*torch.zeros(3, 6, 2, 32), batch(CPU, backend), bias=bias)
