import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lmcli.kernels.attention.layout import cache_layout, cross_layout, packed_layout
from tests.kernels.batches import CPU

WINDOWS = st.none() | st.integers(0, 9)
ON_CPU = {"device": CPU, "backend": "torch"}


def seen_keys(layout):
    return [list(range(*ends)) for ends in zip(layout.spans.key_starts, layout.spans.key_ends, strict=True)]


def defined_keys(start, length, first_query, causal, window):
    return [
        [start + j for j in range(length) if (j <= i or not causal) and (window is None or abs(i - j) <= window)]
        for i in range(first_query, length)
    ]


def some_rows(data, wanted):
    if data.draw(st.booleans()):
        return None, wanted
    rows = [row for row in range(len(wanted)) if data.draw(st.booleans())]
    return np.array(rows), [wanted[row] for row in rows]


@settings(deadline=None, database=None, derandomize=True)
@given(st.lists(st.integers(0, 9), max_size=5), st.booleans(), WINDOWS, st.data())
def test_packed_rows_see_the_keys_of_the_definition(lengths, causal, window, data):
    offsets = np.cumsum([0, *lengths])
    wanted = []
    for start, length in zip(offsets[:-1], lengths, strict=True):
        wanted += defined_keys(start, length, 0, causal, window)
    rows, wanted = some_rows(data, wanted)
    assert seen_keys(packed_layout(offsets, causal=causal, window=window, rows=rows, **ON_CPU)) == wanted


@settings(deadline=None, database=None, derandomize=True)
@given(st.dictionaries(st.integers(0, 5), st.tuples(st.integers(0, 6), st.integers(0, 4))), WINDOWS, st.data())
def test_cached_rows_see_the_keys_of_the_definition(by_slot, window, data):
    slots = sorted(by_slot)
    past, new = (np.array([by_slot[slot][part] for slot in slots]) for part in (0, 1))
    wanted = []
    for slot in slots:
        wanted += defined_keys(slot * 10, sum(by_slot[slot]), by_slot[slot][0], True, window)
    rows, wanted = some_rows(data, wanted)
    layout = cache_layout(np.array(slots) * 10, past, new, 60, window=window, rows=rows, **ON_CPU)
    assert seen_keys(layout) == wanted


@pytest.mark.parametrize(
    ("offsets", "options", "cause"),
    [
        ([0, 5, 3], {}, "in order"),
        ([2, 5], {}, "begin at 0"),
        ([0, 5], {"rows": [1, 1]}, "strictly increasing"),
        ([0, 5], {"rows": [-1, 2]}, "strictly increasing"),
        ([0, 5], {"rows": [5]}, "strictly increasing"),
        ([0, 5], {"window": -1}, "window"),
        ([0, 5], {"backend": "auto"}, "unknown attention back end"),
    ],
)
def test_a_wrong_packed_layout_is_refused(offsets, options, cause):
    with pytest.raises(ValueError, match=cause):
        packed_layout(np.array(offsets), causal=False, **ON_CPU | options)


@pytest.mark.parametrize("past", [[10, 0], [0, 10]])
def test_a_sequence_may_not_outgrow_its_slot(past):
    with pytest.raises(ValueError, match="within the keys"):
        cache_layout(np.array([0, 10]), np.array(past), np.array([1, 1]), 20, **ON_CPU)


def test_cross_rows_see_all_keys_of_their_source():
    layout = cross_layout([0, 2, 2, 3], [0, 4, 12], [3, 4, 1], 16, slotted=True, **ON_CPU)
    assert seen_keys(layout) == [[0, 1, 2], [0, 1, 2], [12]]


@pytest.mark.parametrize(
    ("arrays", "slotted", "cause"),
    [
        (([0, 1], [0, 4], [4, 4]), False, "each sequence needs"),
        (([1, 2, 3], [0, 4], [4, 4]), False, "begin at 0"),
        (([0, 1, 2], [0, 4], [3, 4]), False, "end to end"),
        (([0, 1, 2], [4, 0], [4, 4]), True, "in order"),
        (([0, 1, 2], [0, 4], [4, 5]), True, "within the keys"),
        (([0, 1, 2], [0, 4], [0, 4]), True, "at least one key"),
    ],
)
def test_a_wrong_cross_layout_is_refused(arrays, slotted, cause):
    with pytest.raises(ValueError, match=cause):
        cross_layout(*arrays, 8, slotted=slotted, **ON_CPU)
