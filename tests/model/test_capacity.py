import numpy as np
import pytest

from lmcli.data.packing import TokenSequence, pack
from lmcli.model.capacity import Size, choose_capacities, filled


def test_equal_batches_get_no_filler():
    assert choose_capacities([Size(65536, 65536)] * 16) == [Size(65536, 65536)]


def test_one_capacity_holds_the_unseen_batches_of_a_masked_model_with_little_filler():
    tokens = np.random.default_rng(0).normal(33_500, 150, 5000).astype(int)
    batches = [Size(int(count), round(0.3 * count)) for count in tokens]
    (capacity,) = choose_capacities(batches[:16])
    assert np.mean([capacity.holds(batch) for batch in batches]) > 0.99
    assert capacity.tokens < 1.03 * tokens.mean()


def test_a_second_capacity_must_earn_its_compilation():
    assert choose_capacities([Size(4096, 4096)] * 8 + [Size(1024, 1024)] * 8) == [Size(1024, 1024), Size(4096, 4096)]
    assert choose_capacities([Size(4096, 4096)] * 15 + [Size(1024, 1024)]) == [Size(4096, 4096)]
    assert choose_capacities([]) == []


def test_filler_rows_need_filler_tokens():
    assert Size(128, 64).holds(Size(74, 10))
    assert not Size(128, 64).holds(Size(75, 10))
    assert not Size(128, 64).holds(Size(70, 65))


@pytest.mark.parametrize("capacity", [Size(9, 3), Size(10, 4), Size(200, 64)], ids=str)
def test_filler_comes_after_the_batch_and_within_the_models_positions(capacity):
    packed = pack([TokenSequence(np.arange(1, 6), np.array([0, 4])), TokenSequence(np.arange(6, 10), np.array([2]))])
    full = filled(packed, capacity, max_length=20)
    assert (len(full.ids), len(full.rows)) == capacity == (full.offsets[-1], full.row_offsets[-1])
    for name in ("ids", "segments", "offsets", "rows", "row_offsets"):
        own = getattr(packed, name)
        assert getattr(full, name)[: len(own)].tolist() == own.tolist()
    assert 0 < full.lengths.min() <= full.lengths.max() <= 20
    assert (np.diff(full.rows, append=capacity.tokens) > 0).all()
