"""The driver of `make gpu-check`. Its parts need a GPU, or minutes to rehearse."""

import re
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests import gpu_check
from tests.gpu.bench import Figure, Skipped

# Stands in for the Python that runs a part: its fourth argument is the part, its sixth the folder.
STAND_IN = """#!/bin/sh
case $4 in
kernels) kill -SEGV $$ ;;
bert) echo '{"row": "bert-eager", "text": "kept"}' > "$6/outcomes.jsonl"; sleep 60 ;;
gpt2) echo '{"row": "gpt2", "text": "reached"}' > "$6/outcomes.jsonl" ;;
esac
"""


def test_a_part_that_crashes_or_hangs_hides_no_other(tmp_path, monkeypatch, capsys):
    (python := tmp_path / "python").write_text(STAND_IN)
    python.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(python))
    verdict = gpu_check.main(["kernels", "bert", "gpt2", "--seconds", "2"])
    assert verdict.startswith("Not passed: kernels ended with status -11; bert was stopped after 2 s")
    cells = re.findall(r"\| ([a-z ]+) \|$", capsys.readouterr().out, re.MULTILINE)
    assert cells == ["here", *["not measured"] * 4, "kept", "not measured", "not measured", "reached"]


def test_the_time_that_a_part_leaves_over_goes_to_the_next(monkeypatch):
    clock, limits = [0.0], []

    def run_part(part, seconds, *_):
        limits.append(seconds)
        clock[0] += 30 if part == "kernels" else seconds
        return []

    monkeypatch.setattr(gpu_check, "run_part", run_part)
    monkeypatch.setattr(gpu_check, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    gpu_check.main(parts := ["kernels", "stages", "step"])
    kernels, stages, step = (gpu_check.PARTS[part][1] for part in parts)
    assert limits == [kernels, stages + kernels - 30, step]


def test_a_check_that_fails_hides_no_other(capsys):
    def skip():
        raise Skipped("no peer")

    entries, checks = [], [("a", lambda: 1 / 0), ("b", skip), ("c", lambda: Figure("gpt2", "some"))]
    gpu_check.run_checks(checks, entries.append)
    assert entries == [{"failed": "a"}, {"row": "gpt2", "text": "some"}]
    assert "skip  b: no peer" in capsys.readouterr().out


@pytest.mark.parametrize("parts", ["kernels stages step", "biases", "bert gpt2", "attention tiles"])
def test_the_documented_commands_end_within_ten_minutes(parts):
    assert f"PARTS='{parts}'" in (Path(__file__).parents[1] / "docs" / "gpu.md").read_text()
    assert sum(gpu_check.PARTS[part][1] for part in parts.split()) < 590
