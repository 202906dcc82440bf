"""`--shard`, on FSDP2: each rank holds some rows of every weight, of its gradient and of its optimizer's state.

A block's weights are gathered for as long as it runs, so all ranks must run the same blocks in the same order.
Imported only by a run that shards.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor

from lmcli.model.network import Network
from lmcli.runtime.ranks import Ranks
from lmcli.training.parallel.weights import MatrixFunction, Weights
from lmcli.training.passes import Pass

T = TypeVar("T")


class _Root(nn.Module):
    """Owns what lies outside the blocks. Heads and losses read those weights directly, so it wraps a whole pass."""

    def __init__(self, network: Network):
        super().__init__()
        self.network = network

    def forward(self, work: Callable[[], T]) -> T:
        if torch.is_grad_enabled():
            # FSDP sums the gradients that exist, and a head that one rank's batch leaves unused would have none.
            for weight in self.parameters():
                if weight.requires_grad and not isinstance(weight, DTensor):
                    weight.grad = torch.zeros_like(weight)
        return work()


def _from_own_rows(rows: Tensor, like: Tensor) -> Tensor:
    assert isinstance(like, DTensor)
    return DTensor.from_local(rows, like.device_mesh, like.placements, shape=like.shape, stride=like.stride())


class ShardedWeights(Weights):
    """The network comes on the CPU and goes to `device` a block at a time. `spare_pass` is any pass at all."""

    is_sharded = True

    def __init__(self, network: Network, ranks: Ranks, device: torch.device, spare_pass: Pass):
        super().__init__(network)
        self._ranks, self._spare_pass = ranks, spare_pass
        mesh = init_device_mesh(device.type, (ranks.count,))
        blocks: list[Any] = [block for stack in network.transformer.stacks for block in stack.blocks]
        for block in blocks:
            fully_shard(block, mesh=mesh)
            register_fsdp_forward_method(block, "encoded_keys_and_values")
        self._root: Any = fully_shard(_Root(network), mesh=mesh, reshard_after_forward=False)
        for module in (*blocks, self._root):  # each rank's loss is already divided by the whole step's targets
            module.set_gradient_divide_factor(1.0)
            module.set_force_sum_reduction_for_comms(True)
        network.run_sharded = self._infer

    def _infer(self, work: Callable[[], T]) -> T:
        with torch.no_grad():  # FSDP keeps its buffers, and those of inference mode could not train afterwards
            outputs = self._root(work)
        self._root.reshard()
        return outputs

    def _idle_pass(self) -> list[Tensor]:
        return [0 * term for term in self._spare_pass()]

    def passes_to_run(self, passes: list[Pass]) -> list[Pass]:
        (most,) = self._ranks.maximum([len(passes)])
        return [partial(self._root, work) for work in [*passes, *[self._idle_pass] * (int(most) - len(passes))]]

    def sum_over_ranks(self, loss: Tensor) -> Tensor:
        self._ranks.start_sum(loss)()
        return super().sum_over_ranks(loss)

    def _height(self, tensor: Tensor) -> int:
        """Of each rank's rows. The last ranks may have fewer, or none."""
        return -(-len(tensor) // self._ranks.count)

    def map_matrices(self, function: MatrixFunction, matrices: list[Tensor]) -> Sequence[Tensor]:
        """The ranks trade their rows of all the matrices for all the rows of some, and back."""
        ranks, first, own = self._ranks, matrices[0], torch.stack(list(map(self.own_part, matrices)))
        count, rows, columns = own.shape
        parts = own.new_zeros(ranks.count, -(-count // ranks.count), self._height(first), columns)
        parts.flatten(0, 1)[:count, :rows] = own
        whole = ranks.exchanged(parts).transpose(0, 1).flatten(1, 2)
        whole[:, : len(first)] = function(whole[:, : len(first)])
        parts = ranks.exchanged(whole.unflatten(1, (ranks.count, -1)).transpose(0, 1))
        return [_from_own_rows(part[:rows], first) for part in parts.flatten(0, 1)[:count]]

    def own_part(self, tensor: Tensor) -> Tensor:
        return tensor.to_local() if isinstance(tensor, DTensor) else tensor

    def whole(self, tensor: Tensor) -> Tensor:
        return tensor.full_tensor().detach().cpu() if isinstance(tensor, DTensor) else tensor

    def held_like(self, whole: Tensor, weight: Tensor) -> Tensor:
        if whole.dim() == 0:  # Adam's count of steps
            return whole
        height = self._height(whole)
        return _from_own_rows(whole[self._ranks.index * height :][:height].to(weight.device), weight)

    @contextmanager
    def gathered(self, to_change: bool = False) -> Iterator[None]:
        places = [(module, *own) for module in self.network.modules() for own in module.named_parameters(recurse=False)]
        for module, name, weight in places:
            whole = self.whole(weight)
            if to_change or self._ranks.is_leader:
                setattr(module, name, nn.Parameter(whole, weight.requires_grad))
        try:
            yield
        finally:
            for module, name, weight in places:
                if to_change:
                    weight.detach().copy_(self.held_like(module.get_parameter(name).detach(), weight))
                setattr(module, name, weight)
