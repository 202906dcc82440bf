"""Scores of labels and of spans."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from lmcli.data.tags import Span


def precision_recall_f1(right: int, predicted: int, actual: int) -> dict[str, float]:
    return {
        "precision": right / predicted if predicted else 0.0,
        "recall": right / actual if actual else 0.0,
        "f1": 2 * right / (predicted + actual) if predicted + actual else 0.0,
    }


def classification_scores(
    actual: np.ndarray, predicted: np.ndarray, labels: Sequence[str]
) -> tuple[dict[str, float], dict[str, dict[str, float]]]:
    """Overall and per-label scores. The macro average is over the labels that occur on either side."""
    actual_counts = np.bincount(actual, minlength=len(labels)).tolist()
    predicted_counts = np.bincount(predicted, minlength=len(labels)).tolist()
    right_counts = np.bincount(actual[actual == predicted], minlength=len(labels)).tolist()
    per_label = {
        label: precision_recall_f1(right, guessed, support) | {"support": support}
        for label, right, guessed, support in zip(labels, right_counts, predicted_counts, actual_counts, strict=True)
        if guessed or support
    }
    total, right = len(actual), sum(right_counts)
    covariance = right * total - sum(a * p for a, p in zip(actual_counts, predicted_counts, strict=True))
    variances = math.prod(total**2 - sum(n * n for n in counts) for counts in (actual_counts, predicted_counts))
    overall = {
        "accuracy": right / total,
        "macro_f1": sum(scores["f1"] for scores in per_label.values()) / len(per_label),
        "mcc": covariance / math.sqrt(variances) if variances else 0.0,
    }
    return overall, per_label


def span_scores(
    actual: Iterable[Sequence[Span]], predicted: Iterable[Sequence[Span]]
) -> tuple[dict[str, float], dict[str, dict[str, float]]]:
    """Micro-averaged and per-type scores. A span is right when its type and both its ends are."""
    right: Counter[str] = Counter()
    guessed: Counter[str] = Counter()
    support: Counter[str] = Counter()
    for actual_spans, predicted_spans in zip(actual, predicted, strict=True):
        right.update(span.type for span in set(actual_spans) & set(predicted_spans))
        guessed.update(span.type for span in predicted_spans)
        support.update(span.type for span in actual_spans)
    per_type = {
        kind: precision_recall_f1(right[kind], guessed[kind], support[kind]) | {"support": support[kind]}
        for kind in sorted(guessed | support)
    }
    return precision_recall_f1(right.total(), guessed.total(), support.total()), per_type
