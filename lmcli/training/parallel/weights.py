"""A network's weights as the loop sees them, on one rank or several."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from lmcli.model.network import Network
from lmcli.runtime.ranks import Ranks
from lmcli.training.parallel.buckets import GradientBuckets
from lmcli.training.passes import Pass

MatrixFunction = Callable[[Tensor], Tensor]  # of a stack [count, rows, columns], each matrix on its own


class Weights:
    """All of them, on one rank."""

    is_sharded = False

    def __init__(self, network: Network):
        self.network = network

    def clear_gradients(self) -> None:
        self.network.zero_grad()

    def passes_to_run(self, passes: list[Pass]) -> list[Pass]:
        return passes

    def last_backward(self) -> AbstractContextManager[None]:
        return nullcontext()

    def sum_over_ranks(self, loss: Tensor) -> Tensor:
        """Ends a step's passes: every trained weight has its gradient afterwards. Returns the whole loss."""
        for weight in self.network.parameters():
            if weight.requires_grad and weight.grad is None:  # so that weight decay treats it alike on any ranks
                weight.grad = torch.zeros_like(weight)
        return loss

    def map_matrices(self, function: MatrixFunction, matrices: list[Tensor]) -> Sequence[Tensor]:
        """`function` of matrices of one shape, which are held as the weights are. The ranks share the work."""
        return function(torch.stack(matrices)).unbind()

    def own_part(self, tensor: Tensor) -> Tensor:
        """What this rank holds of a weight, or of its optimizer's state."""
        return tensor

    def whole(self, tensor: Tensor) -> Tensor:
        """All the ranks' parts, joined. Every rank must ask."""
        return tensor

    def held_like(self, whole: Tensor, weight: Tensor) -> Tensor:
        """The way back from `whole`."""
        return whole

    def gathered(self, to_change: bool = False) -> AbstractContextManager[None]:
        """Within it, the leader's weights are whole, or every rank's `to_change`. They cannot be computed with."""
        return nullcontext()

    def load(self, whole: Mapping[str, Tensor], strict: bool = True) -> None:
        held = {name: self.held_like(weight, self.network.get_parameter(name)) for name, weight in whole.items()}
        self.network.load_state_dict(held, strict)


class ReplicatedWeights(Weights):
    """All of them, on each of several ranks."""

    def __init__(self, network: Network, ranks: Ranks):
        super().__init__(network)
        self._ranks, self._buckets = ranks, GradientBuckets(network, ranks)

    def clear_gradients(self) -> None:
        self._buckets.clear()

    def last_backward(self) -> AbstractContextManager[None]:
        return self._buckets.sending()

    def sum_over_ranks(self, loss: Tensor) -> Tensor:
        return self._buckets.finish(loss)

    def map_matrices(self, function: MatrixFunction, matrices: list[Tensor]) -> Sequence[Tensor]:
        each = -(-len(matrices) // self._ranks.count)
        own = matrices[self._ranks.index * each :][:each]
        own += [torch.zeros_like(matrices[0])] * (each - len(own))
        return self._ranks.concatenated(function(torch.stack(own)))[: len(matrices)].unbind()


def unsharded(network: Network, ranks: Ranks) -> Weights:
    return Weights(network) if ranks.count == 1 else ReplicatedWeights(network, ranks)
