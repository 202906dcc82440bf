"""PyTorch's attention back ends inside a compiled graph.

Their calls and shapes change with every batch, so the graph holds one operator that looks a plan up by its number.
The backward pass runs the plan again: the compiler may reuse the buffers that the first run's autograd would need.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from lmcli.kernels.attention.bias import PositionBias
from lmcli.kernels.attention.layout import Layout, Plan


class OpaquePlan:
    """One layer's attention in one pass. Whoever made it must keep it until the backward pass is done."""

    def __init__(self, plan: Plan):
        self.plan = plan
        self.generator_state: Tensor | None = None
        _plans[number := next(_numbers)] = self
        self.number = torch.tensor([number])  # on the host, where reading it waits for nothing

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
        bias = bias or PositionBias()
        tensors = q, k, v, bias.by_distance, bias.by_query, bias.by_key, bias.columns, self.number, seed
        return planned_attention(*tensors, float(dropout), float(scale), any(term.requires_grad for term in bias.terms))

    @contextmanager
    def same_draws(self, device: torch.device, dropout: float) -> Iterator[None]:
        """Off the CPU, masks come from the device's generator and not from the seed: later runs rewind it."""
        if not dropout or device.type == "cpu":
            yield
            return
        generator = torch.get_device_module(device)
        present = generator.get_rng_state(device)
        if self.generator_state is None:
            self.generator_state = present
            yield
            return
        generator.set_rng_state(self.generator_state, device)
        try:
            yield
        finally:
            generator.set_rng_state(present, device)


_plans: WeakValueDictionary[int, OpaquePlan] = WeakValueDictionary()
_numbers = count()


def traceable(layout: Layout) -> Layout:
    """A layout of which a graph depends on the counts of queries and keys alone, as Triton's already does."""
    return layout if layout.backend == "triton" else replace(layout, plan=OpaquePlan(layout.plan))


@contextmanager
def _attending(
    q: Tensor, k: Tensor, v: Tensor, by_distance: Tensor | None, by_query: Tensor | None, by_key: Tensor | None,
    columns: Tensor | None, number: Tensor, seed: Tensor | None, dropout: float, scale: float, bias_learns: bool,
) -> Iterator[tuple[Tensor, list[Tensor]]]:  # fmt: skip
    """The output and its inputs, tied by autograd on every run, so that every run picks the same kernels."""
    opaque = _plans[number.tolist()[0]]
    # An operator runs with autograd switched off in the dispatcher, and leaving inference mode switches it on.
    with torch.inference_mode(False), torch.enable_grad(), opaque.same_draws(q.device, dropout):
        q, k, v = (tensor.detach().requires_grad_() for tensor in (q, k, v))
        by_distance, by_query, by_key = (
            None if term is None else term.detach().requires_grad_(bias_learns)
            for term in (by_distance, by_query, by_key)
        )
        bias = PositionBias(by_distance, by_query, by_key, columns)
        out = opaque.plan.attend(q, k, v, dropout, seed, scale, bias if bias.terms else None)
        yield out, [q, k, v, *(bias.terms if bias_learns else [])]


_ARGUMENTS = (
    "Tensor q, Tensor k, Tensor v, Tensor? by_distance, Tensor? by_query, Tensor? by_key, "
    "Tensor? columns, Tensor number, Tensor? seed, float dropout, float scale, bool bias_learns"
)


@torch.library.custom_op("lmcli::planned_attention", mutates_args=(), schema=f"({_ARGUMENTS}) -> Tensor")
def planned_attention(*arguments: Any) -> Tensor:
    with _attending(*arguments) as (out, _):
        return out.detach().contiguous()


@torch.library.custom_op(
    "lmcli::planned_attention_backward", mutates_args=(), schema=f"(Tensor out_grad, {_ARGUMENTS}) -> Tensor[]"
)
def _backward(out_grad: Tensor, *arguments: Any) -> list[Tensor]:
    with _attending(*arguments) as (out, inputs):
        grads = torch.autograd.grad(out, inputs, out_grad)
    # Copies, since a fused kernel may return three views of one buffer, and an operator may not.
    return [grad.clone(memory_format=torch.contiguous_format) for grad in grads]


def _learners(arguments: Sequence[Any]) -> list[int]:
    """Which arguments get a gradient: q, k and v, and the bias's terms unless they are frozen."""
    return [at for at in range(6 if arguments[-1] else 3) if arguments[at] is not None]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:-3])
    ctx.settings = inputs[-3:]


def _gradients(ctx: Any, out_grad: Tensor) -> tuple[Tensor | None, ...]:
    arguments = *ctx.saved_tensors, *ctx.settings
    grads = dict(zip(_learners(arguments), _backward(out_grad, *arguments), strict=True))
    return tuple(grads.get(at) for at in range(len(arguments)))


planned_attention.register_fake(lambda q, *_: q.new_empty(q.shape))
planned_attention.register_autograd(_gradients, setup_context=_save)
_backward.register_fake(lambda _, *rest: [rest[at].new_empty(rest[at].shape) for at in _learners(rest)])
