"""Keys and values that are computed once and read for every new token."""

import numpy as np
import torch
from torch import Tensor

from lmcli.kernels.transfer import to_device
from lmcli.model.config import ModelConfig


class KeyValueCache:
    """One slot of `capacity` tokens for each sequence. Attention reads the unused places too, so they are finite."""

    def __init__(self, config: ModelConfig, slots: int, capacity: int, device: torch.device, dtype: torch.dtype):
        shape = (config.layers, 2, slots * capacity, config.key_value_heads, config.head_size)
        self.entries = torch.zeros(shape, device=device, dtype=dtype)
        self.capacity = capacity
        self.lengths = np.zeros(slots, np.int64)

    def _by_slot(self) -> Tensor:
        return self.entries.unflatten(2, (len(self.lengths), self.capacity))

    @property
    def token_bytes(self) -> int:
        layers, pair, _, heads, size = self.entries.shape
        return layers * pair * heads * size * self.entries.element_size()

    def resize(self, slots: int, capacity: int) -> None:
        """What the slots hold stays, and must fit."""
        held = self._by_slot()[:, :, :slots, : self.lengths.max(initial=0)]
        self.entries = held.new_zeros(len(held), 2, slots * capacity, *held.shape[4:])
        self.lengths, self.capacity = np.pad(self.lengths, (0, slots))[:slots], capacity
        self._by_slot()[:, :, : held.shape[2], : held.shape[3]] = held

    def places(self, slots: np.ndarray, lengths: np.ndarray) -> Tensor:
        """Where the first `lengths` tokens of the slots lie."""
        starts = slots * self.capacity - (np.cumsum(lengths) - lengths)
        return to_device(np.repeat(starts, lengths) + np.arange(lengths.sum()), self.entries.device)

    def copy(self, sources: np.ndarray, targets: np.ndarray) -> None:
        """Each target slot takes what its source held before."""
        if len(sources):
            lengths = self.lengths[targets] = self.lengths[sources]
            taken, given = self.places(sources, lengths), self.places(targets, lengths)
            for table in self.entries.flatten(0, 1):
                table.index_copy_(0, given, table.index_select(0, taken))
