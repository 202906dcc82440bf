"""Gradients in flat buckets, each summed over the ranks while the backward pass goes on to the next.

The buckets and their order follow from the network alone. DDP rebuilds its own after the first step, so a resumed
run would add in another order than an unbroken one, and differ from it.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor

from lmcli.data.packing import fill_batches
from lmcli.model.network import Network
from lmcli.runtime.ranks import Ranks

_MOST_WEIGHTS = 1 << 23  # in a bucket, unless one matrix has more
_FEWEST_BUCKETS = 4


def _in_backward_order(network: Network) -> list[Tensor]:
    """Heads, then blocks from the top. What a stack's blocks share is done only after the lowest of them."""
    blocks = [weight for stack in network.transformer.stacks for weight in stack.blocks.parameters()]
    heads = [weight for name, weight in network.named_parameters() if not name.startswith("transformer.")]
    ordered = dict.fromkeys([*heads, *reversed(blocks), *network.parameters()])
    return [weight for weight in ordered if weight.requires_grad]


class GradientBuckets:
    def __init__(self, network: Network, ranks: Ranks):
        self._ranks, weights = ranks, _in_backward_order(network)
        size = min(_MOST_WEIGHTS, sum(map(torch.numel, weights)) // _FEWEST_BUCKETS)
        self._groups = list(fill_batches(weights, torch.numel, size))
        # The last entry of the last bucket carries the loss.
        self._sizes = [[*map(torch.numel, group), int(group is self._groups[-1])] for group in self._groups]
        self._buckets = [torch.zeros(sum(sizes), device=network.device) for sizes in self._sizes]
        self._waits: list[Callable[[], None]] = []  # of this step's buckets that have been sent

    def _attach(self, index: int) -> None:
        for weight, view in zip(self._groups[index], self._buckets[index].split(self._sizes[index]), strict=False):
            weight.grad = view.view_as(weight)

    def clear(self) -> None:
        """If a step is tried again, the buckets that it has sent were complete, and are kept out of the way."""
        for index, group in enumerate(self._groups):
            if index < len(self._waits):
                for weight in group:
                    weight.grad = None
            else:
                self._buckets[index].zero_()
                self._attach(index)

    def _send_next(self) -> None:
        if not self._waits:
            # The hosts meet first: NCCL ends the job if it waits ten minutes, as for a rank that compiles again.
            self._ranks.maximum([0.0])
        self._waits.append(self._ranks.start_sum(self._buckets[len(self._waits)]))

    @contextmanager
    def sending(self) -> Iterator[None]:
        """Around a step's last backward pass. A bucket leaves once it is full and those before it have left."""
        missing = list(map(len, self._groups))

        def arrived(index: int, weight: Tensor) -> None:
            missing[index] -= 1
            while len(self._waits) < len(missing) - 1 and not missing[len(self._waits)]:
                self._send_next()

        with ExitStack() as hooks:
            for index, group in enumerate(self._groups):
                for weight in group:
                    hooks.enter_context(weight.register_post_accumulate_grad_hook(partial(arrived, index)))
            yield

    def finish(self, loss: Tensor) -> Tensor:
        """Leave the sums in the weights' gradients, and return that of the loss."""
        self._buckets[-1][-1] = loss
        while len(self._waits) < len(self._buckets):
            self._send_next()
        for index, wait in enumerate(self._waits):
            wait()
            self._attach(index)
        self._waits = []
        return self._buckets[-1][-1].clone()
