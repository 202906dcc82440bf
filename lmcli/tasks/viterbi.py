"""Well-formed tag sequences: the likeliest one, and how likely a span is among all of them."""

from collections.abc import Sequence

import numpy as np

from lmcli.data.tags import OUTSIDE, Span, split_tag


def _normalised(weights: np.ndarray) -> np.ndarray:
    return weights / weights.sum()


class TagGrammar:
    """Which tags may follow which. The edges of a text count as O."""

    def __init__(self, labels: Sequence[str]):
        tags = [*map(split_tag, labels), (OUTSIDE, "")]  # the last stands for the edge
        self._types = np.array([kind for _, kind in tags])

        def continues(before: tuple[str, str], after: tuple[str, str]) -> bool:
            return after[0] in "IE" and before[0] in "BI" and before[1] == after[1]

        def breaks(before: tuple[str, str], after: tuple[str, str]) -> bool:
            must_continue = before[0] in "BI" and ("E", before[1]) in tags
            # Where a model has no B- tag for a type, its I- tag has to open the span.
            cannot_open = after[0] in "IE" and ("B", after[1]) in tags
            return not (continues(before, after) or must_continue or cannot_open)

        # [before, after]: 1 where a span goes on, and 1 where one may end or begin.
        self._continues = np.array([[continues(before, after) for after in tags] for before in tags], float)
        self._breaks = np.array([[breaks(before, after) for after in tags] for before in tags], float)
        penalties = np.where(self._continues + self._breaks, 0.0, -np.inf)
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

    def span_probabilities(self, log_probs: np.ndarray, spans: Sequence[Span]) -> list[float]:
        """For each span, the share of probability of the well-formed sequences that have exactly that span."""
        if not spans:
            return []
        allowed = self._continues + self._breaks
        edge = np.eye(len(allowed))[-1]
        words = np.pad(np.exp(log_probs.astype(np.float64)) + 1e-100, ((0, 0), (0, 1)))
        # before[i] weighs the tags of word i - 1 by all that precedes; after[i] those of word i by all that follows.
        before, after = [edge], [edge]
        for forward, backward in zip(words, words[::-1], strict=True):
            before.append(_normalised(before[-1] @ allowed * forward))
            after.append(_normalised(allowed @ after[-1] * backward))
        after.reverse()

        def probability(span: Span) -> float:
            inside = every = before[span.start]
            for place in range(span.start, span.end):
                step = self._breaks if place == span.start else self._continues
                inside = inside @ step * words[place] * (self._types == span.type)
                every = every @ allowed * words[place]
                inside, every = inside / every.sum(), _normalised(every)
            return float(inside @ self._breaks @ after[span.end] / (every @ allowed @ after[span.end]))

        return [probability(span) for span in spans]
