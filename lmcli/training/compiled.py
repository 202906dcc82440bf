"""Forward passes through `torch.compile`: one graph for each capacity. Imported only by a run that compiles."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch._dynamo
from torch import Tensor

from lmcli.data.packing import Packed, fill_batches
from lmcli.model.capacity import Size, choose_capacities, filled
from lmcli.model.inputs import Inputs, prepare_inputs, traceable_inputs
from lmcli.model.layers.attention import Context
from lmcli.model.network import Network
from lmcli.model.transformer import Block
from lmcli.tasks.base import Criterion, Example
from lmcli.training.passes import EagerPasses, Pass, Preparing

BACKEND: Any = "inductor"


def _size(batch: Sequence[Example]) -> Size:
    return Size(sum(map(len, batch)), sum(len(example.rows) for example in batch))


def even_batches(share: Sequence[Example], most_tokens: int) -> list[list[Example]]:
    """As few micro-batches as filling each would give, but of about one size: a small last one is mostly filler."""
    if not share:
        return []
    count = len(list(fill_batches(share, len, most_tokens)))
    limit = -(-sum(map(len, share)) // count) + max(map(len, share)) - 1
    return list(fill_batches(share, len, min(most_tokens, limit)))


def _hidden_states(network: Network, inputs: Inputs) -> Tensor:
    return network.transformer(inputs)


def _by_block(traced: Callable[..., Any], compute: Callable[..., Tensor], network: Network, prepared: Any) -> Any:
    def as_first_layer(block: Block, x: Tensor, context: Context) -> Tensor:
        """With its number out of sight, blocks that are alike share a graph."""
        inputs = replace(context.inputs, layouts=[context.inputs.layouts[context.layer]])
        return compute(block, x, replace(context, inputs=inputs, layer=0))

    network.transformer.compiled_block = as_first_layer
    try:
        return traced(network, prepared)
    finally:
        network.transformer.compiled_block = None


class CompiledPasses(EagerPasses):
    """An objective that prepares its batches is compiled with its loss; any other gets a compiled transformer.

    Capacities follow from `sample`, this rank's share of some steps, and never from what a run has met so far:
    so a resumed run has the same ones. The rare batch that none of them holds runs eagerly.

    One graph gives all its gradients at the end. So on several ranks the blocks are compiled `by_block`, and the
    ranks exchange weights and gradients between them.
    """

    def __init__(self, network: Network, objective: Criterion, sample: Sequence[Sequence[Example]], by_block: bool):
        super().__init__(network, objective)
        self.works_ahead = True
        self._sample = sample
        self._capacities: dict[int, list[Size]] = {}
        self._graphs: set[tuple[Size, bool]] = set()
        self._in_use: list[Inputs] = []  # a backward pass finds its attention plans only while these live
        traced = objective.prepared_losses if isinstance(objective, Preparing) else _hidden_states
        compiled = partial(torch.compile, backend=BACKEND, fullgraph=True, dynamic=False)
        self._compiled = partial(_by_block, traced, compiled(Block.compute)) if by_block else compiled(traced)

    @property
    def graph_count(self) -> int:
        return len(self._graphs)

    def capacities(self, most_tokens: int) -> list[Size]:
        if most_tokens not in self._capacities:
            batches = (batch for share in self._sample for batch in even_batches(share, most_tokens))
            self._capacities[most_tokens] = choose_capacities(list(map(_size, batches)))
        return self._capacities[most_tokens]

    def prepare(self, share: Sequence[Example], most_tokens: int) -> list[Pass]:
        capacities = self.capacities(most_tokens)
        return [self._pass(batch, capacities) for batch in even_batches(share, most_tokens)]

    def _pass(self, batch: list[Example], capacities: list[Size]) -> Pass:
        if not isinstance(self.objective, Preparing):
            return partial(self._through_task, batch, capacities)
        capacity = _smallest_for(_size(batch), capacities)
        if capacity is None:
            return self.eager_pass(batch)
        return partial(self._run, capacity, self.objective.prepare(self.network, batch, capacity))

    def _run(self, capacity: Size, prepared: Any) -> Any:
        graph = capacity, self.network.transformer.recompute_activations
        if graph in self._graphs:
            return self._compiled(self.network, prepared)
        self._graphs.add(graph)
        # The limit of 8 counts the graphs of every run in this process, as in a sweep from Python.
        with torch._dynamo.config.patch(recompile_limit=torch._dynamo.config.accumulated_recompile_limit):
            return self._compiled(self.network, prepared)

    def _through_task(self, batch: list[Example], capacities: list[Size]) -> list[Tensor]:
        self._in_use = []
        self.network.compiled_forward = partial(self._forward, capacities)
        try:
            return self.objective.summed_losses(self.network, batch)
        finally:
            self.network.compiled_forward = None

    def _forward(self, capacities: list[Size], packed: Packed) -> Tensor:
        network = self.network
        place = network.config, network.device, network.attention_backend
        if len(packed.rows) == len(packed.ids):  # a task may read every token, whatever rows its examples name
            capacities = [Size(tokens, tokens) for tokens, _ in capacities]
        capacity = _smallest_for(Size(len(packed.ids), len(packed.rows)), capacities)
        if capacity is None:
            return network.transformer(prepare_inputs(packed, *place))
        self._in_use.append(traceable_inputs(filled(packed, capacity, network.config.max_length), *place))
        return self._run(capacity, self._in_use[-1])[: len(packed.rows)]


def _smallest_for(batch: Size, capacities: list[Size]) -> Size | None:
    return next((capacity for capacity in capacities if capacity.holds(batch)), None)
