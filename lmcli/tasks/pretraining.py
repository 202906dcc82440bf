"""What the pretraining objectives share: a stream of tokens, cut into numbered windows."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from lmcli.data.order import mix
from lmcli.data.packing import pack
from lmcli.data.stream import TokenStream
from lmcli.model.network import Network
from lmcli.tasks.base import Example, Report, Run, Task, joined_targets


class PretrainingTask(Task, ABC):
    def window_count(self, stream: TokenStream) -> int:
        return -(-len(stream) // self.room())

    def check(self, stream: TokenStream) -> None:
        """Refuse a corpus that this objective cannot use."""

    @abstractmethod
    def examples(self, stream: TokenStream, seed: int, epoch: int, window: int) -> list[Example]:
        """The sequences of one window of one pass."""

    @abstractmethod
    def evaluate(self, stream: TokenStream, run: Run, unigram: np.ndarray | None, every: int = 1) -> Report:
        """Score one window in `every`. `unigram` holds the baseline's log-probabilities, where they are known."""

    def read_window(
        self, stream: TokenStream, seed: int, epoch: int, window: int, extra: int = 0
    ) -> tuple[np.ndarray, np.ndarray]:
        """Ids and marks. After the first pass the cuts fall elsewhere, and the last window runs on into the
        stream's start, so every pass has every token once. `extra` tokens are shared with the next window."""
        room, length = self.room(), len(stream)
        shift = mix(seed, epoch) % room if epoch and length > room else 0
        start = (shift + window * room) % length
        end = start + min(room, length - window * room) + extra
        parts = [stream.read(start, end)] + ([stream.read(0, end - length)] if end > length else [])
        return np.concatenate([ids for ids, _ in parts]), np.concatenate([marks for _, marks in parts])

    def target_counts(self, examples: Sequence[Example]) -> list[int]:
        return [sum(len(example.targets) for example in examples)]

    def summed_losses(self, network: Network, examples: Sequence[Example]) -> list[Tensor]:
        return [network.lm_loss(network(pack(examples)), joined_targets(network, examples))]
