"""The gradient of one step, the same however its sequences are split over ranks and micro-batches."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from lmcli import events
from lmcli.data.packing import fill_batches
from lmcli.errors import LmcliError
from lmcli.model.config import ModelConfig
from lmcli.model.network import Network
from lmcli.runtime.device import is_out_of_memory
from lmcli.runtime.ranks import Ranks
from lmcli.tasks.base import Example, Objective


def micro_batch_tokens(config: ModelConfig, device: torch.device) -> int:
    """A first guess at what fits. Running out of memory corrects it."""
    if device.type != "cuda":
        # On a CPU, larger batches fall out of the cache and gain nothing.
        return 2048 if device.type == "cpu" else 4096
    bytes_per_token = config.layers * (32 * config.width + 8 * config.mlp_width)
    state_bytes = 20 * config.width * (config.vocab_size + config.layers * (4 * config.width + 3 * config.mlp_width))
    spare_bytes = 0.7 * torch.cuda.mem_get_info(device)[0] - state_bytes - 3e9  # the last is a chunk of logits
    return int(min(131072, max(1024, spare_bytes // bytes_per_token)))


def share_of_rank(examples: Sequence[Example], ranks: Ranks) -> list[Example]:
    """Runs of about equal tokens, sorted by length so that attention can take equal lengths together."""
    ordered = sorted(examples, key=len, reverse=True)
    lengths = np.array([len(example) for example in ordered])
    owners = (np.cumsum(lengths) - lengths / 2) * ranks.count // max(1, lengths.sum())
    return [example for example, owner in zip(ordered, owners, strict=True) if owner == ranks.index]


class Gradients:
    def __init__(self, network: Network, objective: Objective, ranks: Ranks, capacity: int):
        self.network = network
        self.objective = objective
        self.ranks = ranks
        self.capacity = capacity
        self._parameters = list(network.parameters())
        # One flat all-reduce adds in the same order at every step. DDP rebuilds its buckets after the first
        # step, so a resumed run would add in another order than an unbroken one, and differ from it.
        self._sizes = [parameter.numel() for parameter in self._parameters]
        self._flat = torch.zeros(sum(self._sizes) + 1, device=network.device) if ranks.count > 1 else None

    def _clear(self) -> None:
        if self._flat is None:
            self.network.zero_grad()
            return
        for parameter, view in zip(self._parameters, self._flat.zero_()[:-1].split(self._sizes), strict=True):
            parameter.grad = view.view_as(parameter)

    def _accumulate(self, share: list[Example], counts: list[int], scale: Callable[[Tensor], Tensor]) -> Tensor:
        self._clear()
        total = torch.zeros((), device=self.network.device)
        scale(total)  # a loss scaler starts on first use, and a rank with no work needs it too
        for batch in fill_batches(share, len, self.capacity):
            with self.network.autocast():
                terms = self.objective.summed_losses(self.network, batch)
            loss = torch.stack([term / max(1, count) for term, count in zip(terms, counts, strict=True)]).sum()
            scale(loss).backward()
            total += loss.detach()
        return total

    def _make_room(self, share: list[Example]) -> None:
        tokens = min(self.capacity, sum(map(len, share)))
        if share and tokens > len(share[0]):
            self.capacity = tokens // 2
            events.warn(f"Out of memory: going on with micro-batches of {self.capacity:,} tokens.")
        elif not self.network.transformer.recompute_activations:
            self.network.transformer.recompute_activations = True
            events.warn("Out of memory on one sequence: going on with activation checkpointing.")
        else:
            raise LmcliError("one sequence does not fit in memory. Lower --max-length, or take a smaller model.")

    def adopt(self, capacity: int, recompute_activations: bool) -> None:
        """Take over what another rank learned by running out of memory, so that a checkpoint records it."""
        transformer = self.network.transformer
        if capacity < self.capacity:
            events.warn(f"Out of memory on another rank: going on with micro-batches of {capacity:,} tokens.")
        if recompute_activations and not transformer.recompute_activations:
            events.warn("Out of memory on another rank: going on with activation checkpointing.")
        self.capacity, transformer.recompute_activations = capacity, recompute_activations

    def compute(self, examples: Sequence[Example], scale: Callable[[Tensor], Tensor] = lambda loss: loss) -> Tensor:
        """Leave the step's gradient in every parameter, on every rank, and return its loss."""
        self.network.train()
        counts = self.objective.target_counts(examples)
        share = share_of_rank(examples, self.ranks)
        while True:
            try:
                loss = self._accumulate(share, counts, scale)
                break
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            self._make_room(share)  # outside the handler, whose traceback keeps the activations alive
        if self._flat is not None:
            self._flat[-1] = loss
            self.ranks.sum_in_place(self._flat)
            return self._flat[-1].clone()
        for parameter in self._parameters:
            if parameter.grad is None:  # as on several ranks, so that weight decay treats it alike
                parameter.grad = torch.zeros_like(parameter)
        return loss
