"""A packed batch made ready for the transformer: all host work happens here, none in the forward pass."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor

from lmcli.data.packing import Packed
from lmcli.kernels.attention.layout import Layout, cache_layout, cross_layout, packed_layout
from lmcli.kernels.transfer import to_device
from lmcli.model.cache import KeyValueCache
from lmcli.model.config import ModelConfig


@dataclass(frozen=True)
class Inputs:
    ids: Tensor  # [tokens]
    segments: Tensor
    positions: Tensor
    rows: Tensor | None  # the tokens whose outputs are read; None for all
    layouts: list[Layout]  # one for each layer
    cache: Tensor | None = None  # [layers, 2, keys, key_value_heads, head_size]
    cache_places: Tensor | None = None  # [tokens], where in the cache each token goes
    reach: int | None = None  # no two tokens of a sequence are further apart. None where a graph must not know it
    # For a decoder with an encoder: either what the encoder is to read, or its keys and values, laid out as `cache`.
    source: "Inputs | None" = None
    source_cache: Tensor | None = None
    cross_layouts: list[Layout] = field(default_factory=list)


def _reading_itself(packed: Packed, start: int) -> Packed:
    """Given one text, as for a classifier, the encoder reads it and the decoder reads it one token behind."""
    behind = np.where(packed.positions == 0, start, np.roll(packed.ids, 1))
    source = replace(packed, rows=np.arange(len(packed.ids)), row_offsets=packed.offsets)
    return replace(packed, ids=behind, source=source, readers=np.arange(len(packed.offsets)))


def _cross_layouts(
    packed: Packed, readers: np.ndarray, layers: int, layout_for: Callable[[np.ndarray], Layout]
) -> list[Layout]:
    every = layout_for(packed.offsets[readers])
    last = every if len(packed.rows) == len(packed.ids) else layout_for(packed.row_offsets[readers])
    return [every] * (layers - 1) + [last]


def prepare_inputs(
    packed: Packed,
    config: ModelConfig,
    device: torch.device,
    backend: str,
    past: KeyValueCache | None = None,
    slots: np.ndarray | None = None,
    encoded: KeyValueCache | None = None,
    *,
    keep_windows: bool = False,
) -> Inputs:
    """With `past`, sequence i continues what its slot `slots[i]` holds, and that slot grows by it.

    With `encoded`, the sequences attend to its first slots, as `packed.readers` shares them out.
    """
    if config.encoder_layers and packed.readers is None:
        packed = _reading_itself(packed, config.decoder_start)
    positions, lengths = packed.positions, packed.lengths
    rows = None if len(packed.rows) == len(packed.ids) else packed.rows
    places = None
    if past is None:
        build = partial(packed_layout, packed.offsets, causal=config.causal)
    else:
        slots = np.arange(len(lengths)) if slots is None else slots
        starts, past_lengths = slots * past.capacity, past.lengths[slots]
        build = partial(cache_layout, starts, past_lengths, lengths, past.entries.shape[2])
        positions = positions + np.repeat(past_lengths, lengths)
        places = to_device(positions + np.repeat(starts, lengths), device)
        past.lengths[slots] += lengths
    if positions.max(initial=0) >= config.longest:
        raise ValueError(f"a sequence is longer than the model's {config.max_length} positions")

    @cache
    def layout(window: int | None, rows_only: bool) -> Layout:
        own = rows if rows_only else None
        return build(window=window, rows=own, bias=config.position_bias, device=device, backend=backend)

    def reach(layer: int) -> int | None:
        window = config.window(layer)
        hides_nothing = window is None or window >= positions.max(initial=0)
        return None if hides_nothing and not keep_windows else window

    last = config.layers - 1
    inputs = Inputs(
        ids=to_device(packed.ids, device),
        segments=to_device(np.minimum(packed.segments, max(config.segment_count - 1, 0)), device),
        positions=to_device(positions, device),
        rows=None if rows is None else to_device(rows, device),
        layouts=[layout(reach(layer), layer == last and rows is not None) for layer in range(config.layers)],
        cache=None if past is None else past.entries,
        cache_places=places,
        reach=int(positions.max(initial=0)),
    )
    if packed.readers is None:
        return inputs
    if encoded is not None:
        count = len(packed.readers) - 1
        keys = np.arange(count) * encoded.capacity, encoded.lengths[:count], encoded.entries.shape[2]
        inputs = replace(inputs, source_cache=encoded.entries)
    else:
        assert packed.source is not None and config.encoder is not None
        keys = packed.source.offsets[:-1], packed.source.lengths, len(packed.source.ids)
        inputs = replace(inputs, source=prepare_inputs(packed.source, config.encoder, device, backend))

    def across(query_offsets: np.ndarray) -> Layout:
        return cross_layout(query_offsets, *keys, slotted=encoded is not None, device=device, backend=backend)

    return replace(inputs, cross_layouts=_cross_layouts(packed, packed.readers, config.layers, across))


def traceable_inputs(packed: Packed, config: ModelConfig, device: torch.device, backend: str) -> Inputs:
    """Inputs whose compiled graph depends on the counts of tokens and rows alone. They serve one pass."""
    from lmcli.kernels.attention.opaque import traceable  # registers operators, which only a compiled run needs

    # Which layers share a layout is part of the graph, so it must not follow the lengths.
    inputs = prepare_inputs(packed, config, device, backend, keep_windows=True)
    return replace(inputs, reach=None, layouts=[traceable(layout) for layout in inputs.layouts])
