"""The last layer's states: their mean over a text, or one vector for each token."""

from collections.abc import Sequence

import numpy as np

from lmcli.data.packing import pack
from lmcli.data.records import Record
from lmcli.data.tokenizer import Tokenizer
from lmcli.model.network import Network
from lmcli.tasks.base import Example, Prediction, Predictor, Run, by_sequence, run_grouped, texts_of


class Embedding(Predictor):
    def __init__(self, tokenizer: Tokenizer, max_length: int, per_token: bool):
        super().__init__(tokenizer, max_length)
        self.per_token = per_token

    @staticmethod
    def _read_tokens(network: Network, examples: list[Example]) -> list[np.ndarray]:
        packed = pack(examples)
        return by_sequence(network(packed), packed)

    def _read_means(self, network: Network, examples: list[Example]) -> list[np.ndarray]:
        return [states.mean(axis=0, keepdims=True) for states in self._read_tokens(network, examples)]

    def _whole_windows(self, ids: list[int]) -> list[Example]:
        """Special tokens count towards the mean, as they do for models trained to give sentence embeddings."""
        room = self.room()
        pieces = [self.tokenizer.wrap(ids[start : start + room])[0] for start in range(0, len(ids), room)]
        return [Example(piece, np.arange(len(piece))) for piece in pieces]

    def predict(self, records: Sequence[Record], run: Run) -> list[Prediction | None]:
        encoded = self.tokenizer.encode_ids(texts_of(records))
        if self.per_token:
            vectors = run_grouped(run, self._read_tokens, [self.windows(ids, np.arange(len(ids))) for ids in encoded])
        else:
            groups = [self._whole_windows(ids) for ids in encoded]
            vectors = [
                None if means is None else np.average(means, axis=0, weights=[len(window) for window in group])
                for group, means in zip(groups, run_grouped(run, self._read_means, groups), strict=True)
            ]
        return [None if rows is None else {"embedding": rows.astype(np.float64).round(7).tolist()} for rows in vectors]
