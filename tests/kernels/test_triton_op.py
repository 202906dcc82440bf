import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from lmcli.kernels.attention.bias import PositionBias
from lmcli.kernels.attention.check import TOLERANCES, relative_error
from lmcli.kernels.attention.function import attention
from lmcli.kernels.attention.triton.tiles import TILES
from tests.kernels.batches import CPU, TRITON, cached, needs_ampere, needs_interpreter, needs_triton, packed

pytestmark = needs_triton


@pytest.mark.parametrize("target", TRITON)
@pytest.mark.parametrize("bias", [None, "distance"])
def test_batches_of_one_capacity_share_one_graph_and_match_eager(target, bias):
    backend, device, dtype = target

    tables = [torch.randn(1, 9, device=device, requires_grad=True)] if bias else []

    def layer(fused, layout, seed):
        return attention(*fused.unbind(1), layout, 0.1, seed, bias=PositionBias(*tables) if bias else None)

    torch.compiler.reset()
    counter = CompileCounterWithBackend("inductor" if device.type == "cuda" else "aot_eager")
    compiled = torch.compile(layer, backend=counter, fullgraph=True)
    for step, lengths in enumerate([[30], [4, 0, 26], [10, 9, 8, 3]]):
        layout, seed = packed(lengths, bias=bias)(device, backend), torch.tensor([step], device=device)
        fused = torch.randn(30, 3, 1, 64, device=device, dtype=dtype, requires_grad=True)
        found, wanted = (
            (out, *torch.autograd.grad(out, [fused, *tables], out))
            for out in (compiled(fused, layout, seed), layer(fused, layout, seed))
        )
        assert all(map(torch.equal, found, wanted))
    assert counter.frame_count == 1


@needs_interpreter
@pytest.mark.parametrize("table", ["none", "learning", "frozen"])
def test_the_operator_keeps_the_rules_of_torch_library(table):
    from lmcli.kernels.attention.triton.operator import attention_op

    plan = packed([3, 6], rows=[0, 4], bias=None if table == "none" else "distance")(CPU, "triton").plan
    tensors = [torch.randn(count, 1, 32, requires_grad=True) for count in (2, 9, 9)]
    tensors.append(None if table == "none" else torch.randn(1, 5, requires_grad=table == "learning"))
    ranges = plan.key_ranges, plan.query_ranges, plan.own_keys, plan.segments, plan.longest_segment
    arguments = *tensors, *ranges, 0.0, None, 0.2
    assert set(torch.library.opcheck(attention_op, arguments).values()) == {"SUCCESS"}


@needs_interpreter
@pytest.mark.parametrize(
    ("batch", "wanted"),
    [
        (packed([128, 128]), {"inner": 8, "boundary": 0}),
        (packed([256], causal=True), {"inner": 6, "boundary": 4}),
        (packed([8] * 32), {"inner": 0, "boundary": 4}),
        (cached([0, 5], [63, 69], [1, 1], slot_size=640), {"inner": 2, "boundary": 1}),
    ],
)
def test_only_visible_tiles_are_visited_and_only_boundary_ones_masked(monkeypatch, batch, wanted):
    from lmcli.kernels import triton_interpreter
    from lmcli.kernels.attention.triton import kernels as triton_kernels

    visits, call = dict.fromkeys(wanted, 0), triton_interpreter._call

    def counting(helper, *args, **kwargs):
        if helper is triton_kernels._step:
            visits["boundary" if args[-1] else "inner"] += 1
        return call(helper, *args, **kwargs)

    monkeypatch.setattr(triton_interpreter, "_call", counting)
    shipped = TILES[64, False, False]
    monkeypatch.setitem(
        TILES, (64, False, False), shipped._replace(forward=shipped.forward._replace(queries=64, keys=64))
    )
    layout = batch(CPU, "triton")
    keys = torch.zeros(layout.key_count, 1, 64)
    attention(keys[: layout.query_count], keys, keys, layout)
    assert visits == wanted


@pytest.mark.parametrize("target", TRITON[:2])
def test_rows_further_than_32_bits_from_the_first(target):
    from lmcli.kernels.attention.triton.launch import _aligned

    backend, device, _ = target
    count, stride = 520, 2**22
    try:  # on a CPU, the pages between the rows are never touched
        storage = torch.empty(count * stride, device=device, dtype=torch.float16).view(count, -1, 64)
    except RuntimeError:
        pytest.skip("needs 4.4 GB of address space")
    far = storage[:, :1].copy_(torch.randn(count, 1, 64))
    assert _aligned(far) is far
    near = far.contiguous()
    layout = packed([514, 6], rows=range(514, 520))(device, backend)
    found, wanted = (attention(near[514:], keys, keys, layout) for keys in (far, near))
    assert torch.equal(found, wanted)


@needs_ampere
def test_a_cuda_graph_draws_a_new_mask_from_a_new_seed():
    device = torch.device("cuda")
    layout, seed = packed([100, 28])(device, "triton"), torch.tensor([1], device=device)
    q = torch.randn(128, 2, 64, device=device, dtype=torch.bfloat16)
    first = attention(q, q, q, layout, 0.5, seed)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = attention(q, q, q, layout, 0.5, seed)
    seed += 1
    graph.replay()
    assert torch.equal(out, attention(q, q, q, layout, 0.5, seed))
    assert relative_error(out, first.cpu().double()) > TOLERANCES[q.dtype]
