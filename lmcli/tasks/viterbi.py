"""The likeliest tag sequence among those that are well formed."""

from collections.abc import Sequence

import numpy as np

from lmcli.data.tags import OUTSIDE, split_tag


class TagGrammar:
    """Which tags may follow which. The edges of a text count as O."""

    def __init__(self, labels: Sequence[str]):
        tags = [split_tag(label) for label in labels]

        def allowed(before: tuple[str, str], after: tuple[str, str]) -> bool:
            continues = after[0] in "IE" and before[0] in "BI" and before[1] == after[1]
            must_continue = before[0] in "BI" and ("E", before[1]) in tags
            # Where a model has no B- tag for a type, its I- tag has to open the span.
            cannot_open = after[0] in "IE" and ("B", after[1]) in tags
            return continues or not (must_continue or cannot_open)

        with_edge = [*tags, (OUTSIDE, "")]
        penalties = np.where([[allowed(before, after) for after in with_edge] for before in with_edge], 0.0, -np.inf)
        self._between, self._first, self._last = penalties[:-1, :-1], penalties[-1, :-1], penalties[:-1, -1]

    def decode(self, log_probs: np.ndarray) -> np.ndarray:
        """Tag indices for log_probs [words, tags]."""
        greedy = log_probs.argmax(axis=1)
        if self._first[greedy[0]] + self._between[greedy[:-1], greedy[1:]].sum() + self._last[greedy[-1]] == 0:
            return greedy
        best = self._first + log_probs[0]
        came_from = []
        for word in log_probs[1:]:
            paths = best[:, None] + self._between
            came_from.append(paths.argmax(axis=0))
            best = paths.max(axis=0) + word
        path = [int((best + self._last).argmax())]
        for choices in reversed(came_from):
            path.append(int(choices[path[-1]]))
        return np.array(path[::-1])
