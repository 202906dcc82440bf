"""The Triton back end as PyTorch sees it: a plan, and a differentiable operator that compiles."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from lmcli.kernels.attention.bias import PositionBias
from lmcli.kernels.attention.spans import Spans
from lmcli.kernels.attention.triton import launch as triton_launch
from lmcli.kernels.attention.triton.kernels import ALIGNMENT
from lmcli.kernels.transfer import to_device


class TritonPlan:
    """For a packed layout, every shape and number here follows from the counts of queries and keys,
    so batches of one capacity share a compiled graph."""

    def __init__(self, spans: Spans, device: torch.device, biased: bool):
        # The rows' ranges never move back, so the rows that see a key are a range too.
        query_starts, query_ends = (
            np.bincount(bounds, minlength=spans.key_count + 1)[:-1].cumsum()
            for bounds in (spans.key_ends, spans.key_starts)
        )
        # A tile never spans two slots of a cache, or it would walk the empty keys between them.
        segments = np.unique(spans.query_offsets) if spans.cached else np.array([0, spans.query_count])
        tiled_from = segments[:-1] - segments[:-1] % ALIGNMENT.value
        self.longest_segment = int((segments[1:] - tiled_from).max(initial=0))
        self.key_ranges, self.query_ranges, self.segments = (
            to_device(array.astype(np.int32), device)
            for array in (
                np.stack([spans.key_starts, spans.key_ends], axis=1),
                np.stack([query_starts, query_ends], axis=1),
                segments,
            )
        )
        self.own_keys = to_device(spans.require_positions().astype(np.int32), device) if biased else None

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        dropout: float,
        seed: Tensor | None,
        scale: float,
        bias: PositionBias | None,
    ) -> Tensor:
        if bias is not None and (self.own_keys is None or bias.columns is not None):
            raise ValueError("this Triton plan lacks the position bias. Name the bias when you make the layout.")
        if q.dtype == torch.bfloat16 and not q.is_cuda:  # the interpreter's bf16 products are wrong
            return self.attend(q.float(), k.float(), v.float(), dropout, seed, scale, bias).to(q.dtype)
        run = attention_op if torch.compiler.is_compiling() else _Eager.apply
        table = None if bias is None or bias.by_distance is None else bias.by_distance.float()
        ranges = self.key_ranges, self.query_ranges, self.own_keys, self.segments, self.longest_segment
        return run(q, k, v, table, *ranges, float(dropout), seed if dropout else None, float(scale))[0]


attention_op = torch.library.custom_op("lmcli::attention", triton_launch.forward, mutates_args=())
_backward_op = torch.library.custom_op("lmcli::attention_backward", triton_launch.backward, mutates_args=())


@attention_op.register_fake
def _forward_shapes(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), q.new_empty((q.shape[1], q.shape[0]), dtype=torch.float32)


@_backward_op.register_fake
def _backward_shapes(out_grad: Tensor, q: Tensor, k: Tensor, v: Tensor, table: Tensor, *rest: Any) -> list[Tensor]:
    table_learns = rest[-1]
    return [tensor.new_empty(tensor.shape) for tensor in (q, k, v, table)[: 3 + table_learns]]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    q, k, v, table, key_ranges, query_ranges, own_keys, _, _, ctx.dropout, seed, ctx.scale = inputs
    ctx.save_for_backward(q, k, v, table, *output, key_ranges, query_ranges, own_keys, seed)
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _gradients(backward: Any, ctx: Any, out_grad: Tensor) -> tuple[Tensor | None, ...]:
    *saved, seed = ctx.saved_tensors
    grads = backward(out_grad, *saved, ctx.dropout, seed, ctx.scale, ctx.needs_input_grad[3])
    return *grads, *[None] * (len(ctx.needs_input_grad) - len(grads))


attention_op.register_autograd(lambda ctx, out_grad, _: _gradients(_backward_op, ctx, out_grad), setup_context=_save)


class _Eager(torch.autograd.Function):
    """The same operator without the dispatcher's round trips through Python, and its imports."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor]:
        output = triton_launch.forward(*inputs)
        _save(ctx, inputs, output)
        return output

    @staticmethod
    def backward(ctx: Any, out_grad: Tensor, _: None) -> tuple[Tensor | None, ...]:
        return _gradients(triton_launch.backward, ctx, out_grad)
