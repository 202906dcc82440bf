import random

import pytest

from tests.faults import MOMENTS, Bench, Kill, draw_kills, torment


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    return Bench(tmp_path_factory.mktemp("faults"))


def test_one_rank_survives_a_kill_at_each_moment(bench):
    kills = draw_kills(random.Random(0), len(MOMENTS), ranks=1)
    lines, identical = torment(bench, "pretrain", 1, kills, bench.folder / "one")
    assert len(lines) >= len(MOMENTS) - 1, "only the final write is short enough to miss"
    assert identical, lines


@pytest.mark.slow
@pytest.mark.parametrize("task", ["pretrain", "sharded-pretrain"])
def test_three_ranks_survive_a_kill_of_the_leader_in_mid_save(bench, task):
    lines, identical = torment(bench, task, 3, [Kill("mid-save", 10, 0.0, rank=0)], bench.folder / task)
    assert len(lines) == 1
    assert identical, lines


@pytest.mark.slow
def test_a_sharded_rank_that_is_killed_is_named(bench):
    kill = Kill("steps", 10, 0.5, rank=1)
    assert bench.kill(kill, "sharded-pretrain", 2, bench.folder / "named")  # which fails if another is blamed
