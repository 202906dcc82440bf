"""The gradient of one step, the same however its sequences are split over ranks and micro-batches."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lmcli import events
from lmcli.errors import LmcliError
from lmcli.kernels.attention.backends import summary
from lmcli.model.config import ModelConfig
from lmcli.model.network import Network
from lmcli.runtime.device import free_cached_memory, is_out_of_memory
from lmcli.runtime.ranks import Ranks, is_lost_contact
from lmcli.tasks.base import Criterion, Example
from lmcli.training.parallel.weights import Weights, unsharded
from lmcli.training.passes import EagerPasses, Pass


def micro_batch_tokens(config: ModelConfig, device: torch.device, has_lora: bool = False, shards: int = 1) -> int:
    """A first guess at what fits. Running out of memory corrects it."""
    if device.type != "cuda":
        # On a CPU, larger batches fall out of the cache and gain nothing.
        return 2048 if device.type == "cpu" else 4096
    layers = config.layers + config.encoder_layers
    bytes_per_token = layers * (32 * config.width + 8 * config.mlp_width)
    weights = config.width * (config.vocab_size + layers * (4 * config.width + 3 * config.mlp_width))
    state_bytes = (4 if has_lora else 20) * weights / shards
    spare_bytes = 0.7 * torch.cuda.mem_get_info(device)[0] - state_bytes - 3e9  # the last is a chunk of logits
    return int(min(131072, max(1024, spare_bytes // bytes_per_token)))


def _longest_first(examples: Sequence[Example]) -> list[Example]:
    """So that attention can take equal lengths together."""
    return sorted(examples, key=len, reverse=True)


def share_of_rank(examples: Sequence[Example], ranks: Ranks) -> list[Example]:
    """Of a step's examples: about equal tokens for each rank, and sequences of like lengths."""
    ordered = _longest_first(examples)
    lengths = np.array([len(example) for example in ordered])
    owners = (np.cumsum(lengths) - lengths / 2) * ranks.count // max(1, lengths.sum())
    return [example for example, owner in zip(ordered, owners, strict=True) if owner == ranks.index]


def _sharded_failure(error: Exception, tokens: int) -> LmcliError:
    """The other ranks are in the middle of their passes, so this one cannot start its own again."""
    if not is_out_of_memory(error):
        return LmcliError(f"compiling failed: {summary(error)}. Run it again with --resume --compile off.")
    return LmcliError(
        f"out of memory with micro-batches of {tokens:,} tokens, which --shard cannot shrink as it goes. Run it again "
        f"with --resume --micro-batch-tokens {max(1, tokens // 2)}, with --activation-checkpointing, or on more ranks."
    )


class Prepared(NamedTuple):
    """A step's passes, which stay valid while their maker and the micro-batch size do."""

    maker: EagerPasses
    capacity: int
    passes: list[Pass]


class Gradients:
    def __init__(
        self, network: Network, objective: Criterion, ranks: Ranks, capacity: int, weights: Weights | None = None
    ):
        self.network, self.weights = network, weights or unsharded(network, ranks)
        self.objective = objective
        self.ranks = ranks
        self.capacity = capacity
        self.passes = EagerPasses(network, objective)
        self.is_compiled = False
        self.compile_failure = ""
        self.step_tokens = 0  # of the last step, on all ranks

    def compile(self, sample: Sequence[Sequence[Example]]) -> None:
        """Compile the passes from now on, with capacities that suit shares like those of `sample`."""
        try:
            from lmcli.training.compiled import CompiledPasses

            shares, by_block = list(map(_longest_first, sample)), self.ranks.count > 1
            self.passes, self.is_compiled = CompiledPasses(self.network, self.objective, shares, by_block), True
        except Exception as error:  # as on a Python that the compiler does not know yet
            self.stop_compiling(summary(error))

    def stop_compiling(self, failure: str) -> None:
        events.warn(f"Compiling failed, so the step runs eagerly: {failure}")
        self.passes, self.is_compiled = EagerPasses(self.network, self.objective), False
        self.compile_failure = failure

    def share_compile_failure(self) -> None:
        """On every rank, once one has failed: the step is as slow as its slowest rank, and only the leader speaks."""
        failures = self.ranks.gather(self.compile_failure.encode())
        if not self.compile_failure:
            index = next(index for index, failure in enumerate(failures) if failure)
            self.stop_compiling(f"on rank {index}, {failures[index].decode()}")

    def prepare(self, examples: Sequence[Example]) -> Prepared | None:
        """The host's work for `compute`, on any thread. None if it fails: `compute` then tries for itself."""
        maker, capacity = self.passes, self.capacity
        try:
            return Prepared(maker, capacity, maker.prepare(_longest_first(examples), capacity))
        except Exception:  # whether to make room, stop compiling or raise is decided in one place
            return None

    def _accumulate(self, passes: list[Pass], counts: list[int], scale: Callable[[Tensor], Tensor]) -> Tensor:
        self.weights.clear_gradients()
        total = torch.zeros((), device=self.network.device)
        scale(total)  # a loss scaler starts on first use, and a rank with no work needs it too
        passes = self.weights.passes_to_run(passes)
        for number, forward in enumerate(passes, 1):
            with self.network.autocast():
                terms = forward()
            loss = torch.stack([term / max(1, count) for term, count in zip(terms, counts, strict=True)]).sum()
            with self.weights.last_backward() if number == len(passes) else nullcontext():
                scale(loss).backward()
            total += loss.detach()
        return total

    def _make_room(self, share: list[Example]) -> None:
        self.weights.clear_gradients()
        free_cached_memory(self.network.device)  # cuBLAS and NCCL allocate outside torch's cache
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

    def compute(
        self,
        examples: Sequence[Example],
        scale: Callable[[Tensor], Tensor] = lambda loss: loss,
        prepared: Prepared | None = None,
    ) -> Tensor:
        """From this rank's share of a step, leave the whole step's gradient in every parameter. Returns its loss."""
        self.network.train()
        share = _longest_first(examples)
        *counts, self.step_tokens = self.ranks.total([*self.objective.target_counts(share), sum(map(len, share))])
        is_valid = prepared and (prepared.maker, prepared.capacity) == (self.passes, self.capacity)
        passes = prepared.passes if prepared and is_valid else None
        while True:
            try:
                loss = self._accumulate(passes or self.passes.prepare(share, self.capacity), counts, scale)
                break
            except Exception as error:
                passes = None
                if is_lost_contact(error) or not (is_out_of_memory(error) or self.is_compiled):
                    raise
                if self.weights.is_sharded:
                    raise _sharded_failure(error, min(self.capacity, sum(map(len, share)))) from error
                if not is_out_of_memory(error):
                    # Compilers raise all kinds, in either pass. A fault that is not theirs comes again.
                    self.stop_compiling(summary(error))
                    continue
            self._make_room(share)  # outside the handler, whose traceback keeps the activations alive
        return self.weights.sum_over_ranks(loss)
