"""A decoder's pass over texts that share their beginnings, with each shared token computed once.

All texts may share the start of one `PrefixCache`, whose keys and values are kept from pass to pass. The rest of
a text is a stem, and its possible endings are branches. A token sees the prefix, its stem and its own branch.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from lmcli.data.packing import TokenSequence, pack
from lmcli.kernels.attention.bias import PositionBias
from lmcli.kernels.attention.sdpa.plan import CUDA_KERNELS
from lmcli.model.cache import KeyValueCache
from lmcli.model.inputs import prepare_inputs
from lmcli.model.network import Network

# Query rows in one call. Few on a CPU, since a band also works through the keys of the other texts in it.
_BAND_ROWS = {"cpu": 128, "mps": 512, "cuda": 1024}


@dataclass(frozen=True)
class Tree:
    prefix_length: int  # how many of the prefix's tokens come before the stem
    stem: np.ndarray  # at least one token
    branches: Sequence[np.ndarray]

    def __len__(self) -> int:
        return len(self.stem) + sum(map(len, self.branches))


class PrefixCache:
    def __init__(self, network: Network, ids: np.ndarray):
        past = KeyValueCache(network.config, 1, len(ids), network.device, network.compute_dtype)
        if len(ids):
            network(pack([TokenSequence(ids, np.array([len(ids) - 1]))]), past)
        self.entries = past.entries  # [layers, 2, tokens, key_value_heads, head_size]


@dataclass(frozen=True)
class _Band:
    queries: slice
    prefix: slice
    keys: slice
    visible: Tensor  # [queries, the prefix's keys and then the others]


@dataclass(frozen=True)
class _TreePlan:
    prefix: Tensor  # [2, tokens, key_value_heads, head_size], of one layer
    bands: list[_Band]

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
        if bias is not None:
            raise ValueError("shared prefixes take no position bias")
        parts, repeats = [], q.shape[1] // k.shape[1]
        for band in self.bands:
            held = self.prefix[:, band.prefix].to(v.dtype)
            pair = [torch.cat([past, new[band.keys]]) for past, new in zip(held, (k, v), strict=True)]
            if repeats > 1:  # the CUDA kernel that takes a mask does not take grouped heads
                pair = [part.repeat_interleave(repeats, dim=1) for part in pair]
            queries, keys, values = (part.transpose(0, 1)[None] for part in (q[band.queries], *pair))
            parts.append(
                scaled_dot_product_attention(queries, keys, values, band.visible, scale=scale)[0].transpose(0, 1)
            )
        return torch.cat(parts)


def _token_table(trees: Sequence[Tree]) -> np.ndarray:
    """[5, tokens]: position, prefix length, the stem's start and end, and the start of the token's own piece."""
    pieces, start = [], 0
    for tree in trees:
        stem = (start, start + len(tree.stem))
        for number, ids in enumerate((tree.stem, *tree.branches)):
            first_position = tree.prefix_length + (len(tree.stem) if number else 0)
            pieces.append((len(ids), first_position - start, tree.prefix_length, *stem, start))
            start += len(ids)
    lengths, *columns = np.array(pieces).T
    table = np.repeat(columns, lengths, axis=1)
    table[0] += np.arange(start)
    return table


def _bands(network: Network, table: np.ndarray, rows: np.ndarray, window: int | None) -> list[_Band]:
    bands, height = [], _BAND_ROWS[network.device.type]
    for first in range(0, len(rows), height):
        own = rows[first : first + height]
        position, prefix_length, stem_start, stem_end, piece_start = table[:, own, None]
        prefix, keys = np.arange(prefix_length.max()), np.arange(stem_start.min(), own[-1] + 1)
        in_line = (keys <= own[:, None]) & (keys >= stem_start) & ((keys < stem_end) | (keys >= piece_start))
        visible = np.concatenate([prefix < prefix_length, in_line], axis=1)
        if window is not None:
            visible &= position - np.concatenate([prefix, table[0, keys]]) <= window
        places = slice(first, first + height), slice(len(prefix)), slice(keys[0], keys[-1] + 1)
        bands.append(_Band(*places, network.tensor(visible)))
    return bands


def read_trees(network: Network, prefix: PrefixCache, trees: Sequence[Tree]) -> Tensor:
    """Hidden states [rows, width]: for each tree its stem's last token, then every token of each branch."""
    pieces = []
    for tree in trees:
        pieces.append(TokenSequence(tree.stem, np.array([len(tree.stem) - 1])))
        pieces += [TokenSequence(ids, np.arange(len(ids))) for ids in tree.branches if len(ids)]
    config, packed, table = network.config, pack(pieces), _token_table(trees)

    @cache
    def bands(window: int | None, is_last: bool) -> list[_Band]:
        return _bands(network, table, packed.rows if is_last else np.arange(len(packed.ids)), window)

    # Prepared as separate sequences, which then get their true positions and what each may see.
    apart = prepare_inputs(packed, config, network.device, "torch")
    layouts = [
        replace(layout, plan=_TreePlan(prefix.entries[layer], bands(config.window(layer), layer == config.layers - 1)))
        for layer, layout in enumerate(apart.layouts)
    ]
    with sdpa_kernel(CUDA_KERNELS):
        return network.transformer(replace(apart, positions=network.tensor(table[0]), layouts=layouts))
