"""One pass that keeps what the kernels never store: every head's attention weights, and every layer's states."""

from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lmcli.data.packing import TokenSequence, pack
from lmcli.kernels.attention.bias import PositionBias
from lmcli.kernels.attention.layout import Layout
from lmcli.kernels.attention.reference import reference_attention, reference_bias
from lmcli.model.inputs import prepare_inputs
from lmcli.model.network import Network


class Trace(NamedTuple):
    attention: dict[
        str, np.ndarray
    ]  # "self", and with an encoder "encoder" and "cross": [layers, heads, queries, keys]
    states: np.ndarray  # of the first stack: [1 + layers, tokens, width], beginning with the embeddings


@dataclass(frozen=True)
class _Recording:
    layout: Layout
    weights: list[np.ndarray]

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
        spans, keys = self.layout.spans, np.arange(len(k))
        visible = torch.from_numpy((keys >= spans.key_starts[:, None]) & (keys < spans.key_ends[:, None]))
        added = (
            None if bias is None else reference_bias(bias, torch.from_numpy(keys - spans.require_positions()[:, None]))
        )
        one_hot = torch.eye(len(k))[:, None].expand(-1, k.shape[1], -1)  # as values, they give back the weights
        self.weights.append(
            reference_attention(q, k, one_hot, visible, scale=scale, added=added).transpose(0, 1).numpy()
        )
        return self.layout.plan.attend(q, k, v, dropout, seed, scale, bias)


@torch.inference_mode()
def trace(network: Network, sequence: TokenSequence) -> Trace:
    """The network is on the CPU."""
    found: dict[str, list[np.ndarray]] = {}

    def recorded(layouts: list[Layout], name: str) -> list[Layout]:
        return [replace(own, plan=_Recording(own, found.setdefault(name, []))) for own in layouts]

    packed = pack([replace(sequence, rows=np.arange(len(sequence.ids)))])
    inputs = prepare_inputs(packed, network.config, network.device, "torch")
    source = inputs.source and replace(inputs.source, layouts=recorded(inputs.source.layouts, "encoder"))
    layouts, across = recorded(inputs.layouts, "self"), recorded(inputs.cross_layouts, "cross")
    stack, states = network.transformer.stacks[0], list[np.ndarray]()
    with ExitStack() as hooks:
        for module in (stack.embeddings, *stack.blocks):
            hooks.enter_context(module.register_forward_hook(lambda _, __, x: states.append(x.numpy().copy())))
        network.transformer(replace(inputs, source=source, layouts=layouts, cross_layouts=across))
    return Trace({name: np.stack(layers) for name, layers in found.items()}, np.stack(states))
