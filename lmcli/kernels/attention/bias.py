"""What a model adds to attention's scaled scores for the distance from a query to a key."""

from dataclasses import dataclass

from torch import Tensor

# The kinds of bias that each back end computes. SDPA takes over from one that lacks a model's.
BIASES: dict[str, tuple[str, ...]] = {
    "triton": ("distance",),
    "torch-flash": (),
    "torch": ("distance", "disentangled"),
    "torch-unpadded": ("distance", "disentangled"),
}


@dataclass(frozen=True, eq=False)
class PositionBias:
    """With d = clamp(key's position - query's position, -D, D) + D, the score of query q, key k and head h gains

        by_distance[h, d]                                     "distance": T5 and MPNet
        by_query[q, h, columns[d]] + by_key[k, h, columns[d]]  "disentangled": DeBERTa

    An object serves one pass. Layers that share it share the work of spreading `by_distance` over the scores.
    """

    by_distance: Tensor | None = None  # [heads, 2 D + 1]
    by_query: Tensor | None = None  # [queries, heads, R]
    by_key: Tensor | None = None  # [keys, heads, R]
    columns: Tensor | None = None  # [2 D + 1] int64, each under R

    @property
    def terms(self) -> list[Tensor]:
        """The tensors that take a gradient."""
        return [term for term in (self.by_distance, self.by_query, self.by_key) if term is not None]

    def check(self, query_count: int, key_count: int, heads: int) -> None:
        table, columns = self.by_distance, self.columns
        if table is not None and (
            table.ndim != 2 or table.shape[0] != heads or table.shape[1] % 2 == 0 or table.shape[1] < 3
        ):
            raise ValueError(f"by_distance must be [{heads} heads, an odd width from 3], not {tuple(table.shape)}")
        for name, term, count in (("by_query", self.by_query, query_count), ("by_key", self.by_key, key_count)):
            if term is None:
                continue
            if term.ndim != 3 or term.shape[0] != count or term.shape[1] != heads:
                raise ValueError(f"{name} must be [{count}, {heads} heads, columns], not {tuple(term.shape)}")
            if columns is None or columns.ndim != 1 or columns.shape[0] % 2 == 0:
                raise ValueError(f"{name} needs `columns`, of an odd length")


def distance_index(distances: Tensor, table: Tensor) -> Tensor:
    """Where each distance lies along the last axis of `by_distance` or `columns`."""
    reach = table.shape[-1] // 2
    return distances.clamp(-reach, reach) + reach


def add_disentangled(
    scores: Tensor | None, distances: Tensor, by_query: Tensor | None, by_key: Tensor | None, columns: Tensor
) -> Tensor | None:
    """For blocks [sequences, heads, length, R] and `distances` [sequences or 1, queries, keys]."""
    index = columns[distance_index(distances, columns)][:, None]
    for block, axis in ((by_query, 3), (None if by_key is None else by_key.transpose(2, 3), 2)):
        if block is not None:
            term = block.gather(axis, index.expand(block.shape[0], block.shape[1], -1, -1))
            scores = term if scores is None else term + scores
    return scores
