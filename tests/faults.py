"""Kill training runs with SIGKILL at seeded random moments, resume them, and compare with unbroken runs.

    python -m tests.faults --kills 30 --seed 0

Several kills fall on one run, each on the process that resumed from the kill before. A moment is found by
watching the run's folder, so the seed decides where a kill is aimed, and its line says what it left behind.
"""

import argparse
import itertools
import os
import random
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from lmcli.store.manifest import file_hash, read_manifest
from tests.runtime.processes import (
    HANG_SECONDS,
    LMCLI,
    children_of,
    environment,
    is_running,
    started,
    steps_logged,
    wait_until,
)
from tests.toy import write_entities, write_topic_corpus

STEPS, SAVE_EVERY = 40, 4
COMMANDS = {
    "pretrain": "pretrain mlm corpus.txt --tokenizer tokenizer --layers 1 --width 64 --max-length 32 --dropout 0.1",
    "finetune": "finetune ner entities.conll --model pretrain-1-whole",
}
COMMANDS |= {f"sharded-{task}": f"{command} --shard" for task, command in COMMANDS.items()}
MOMENTS = ("set-up", "steps", "mid-save", "final write")
KILLS_ON_ONE_RUN = 5
_POLL_SECONDS = 0.0005


@dataclass(frozen=True)
class Kill:
    moment: str
    step: int  # where "steps" and "mid-save" begin to aim
    delay: float  # 0 to 1, a share of the moment's usual length
    rank: int | None  # None is the process that was started: the launcher, if there are several ranks


def draw_kills(draw, count, ranks):
    """For one run, in the order in which it meets them. From four kills up, every moment is among them."""
    moments = [*draw.sample(MOMENTS, min(count, 4)), *draw.choices(MOMENTS[:3], k=max(0, count - 4))]
    moments.sort(key=lambda moment: moment == "final write")
    steps = sorted(draw.sample(range(1, STEPS - 2 * SAVE_EVERY, SAVE_EVERY + 1), count))
    victims = draw.sample([None, None, *range(ranks)], count) if ranks > 1 else [None] * count
    return [Kill(*fields) for fields in zip(moments, steps, [draw.random() for _ in steps], victims, strict=True)]


class Bench:
    """A folder with the data, in which runs are started."""

    def __init__(self, folder):
        self.folder = folder
        self.environment = environment(LMCLI_DIR="runs", LMCLI_CACHE="user-cache", TMPDIR=str(folder))
        self.start_seconds = {}  # by rank count: from the start to the first step
        write_topic_corpus(folder / "corpus.txt")
        write_entities(folder / "entities.conll")
        with self._started(shlex.split("tokenize-train corpus.txt --vocab 300 -o tokenizer")) as process:
            self._await_success(process)

    @contextmanager
    def _started(self, words):
        places = {"cwd": self.folder, "env": self.environment, "stdout": subprocess.DEVNULL}
        with (self.folder / "stderr.txt").open("w") as log, started([*LMCLI, *words], stderr=log, **places) as process:
            yield process

    def _said(self):
        return (self.folder / "stderr.txt").read_text()

    def _await_success(self, process):
        if process.wait(HANG_SECONDS):
            raise AssertionError(f"{shlex.join(process.args)} exited with {process.returncode}:\n{self._said()}")

    def _run(self, task, ranks, out):
        flags = f"--steps {STEPS} --batch 12 --save-every {SAVE_EVERY} --procs {ranks} --resume -o {out.name}"
        return self._started(shlex.split(f"{COMMANDS[task]} {flags}"))

    def unbroken(self, task, ranks):
        if task.endswith("finetune"):
            self.unbroken("pretrain", 1)
        if not (out := self.folder / f"{task}-{ranks}-whole").exists():
            began = time.monotonic()
            with self._run(task, ranks, out) as process:
                wait_until(lambda: steps_logged(out), process)
                self.start_seconds[ranks] = time.monotonic() - began
                self._await_success(process)
        return out

    def _await_moment(self, kill, ranks, out, process):
        def until(condition):
            return wait_until(condition, process, _POLL_SECONDS)

        if kill.moment == "set-up":
            # Mostly imports, so the later part, which opens the folder, is drawn more often.
            end, logged = time.monotonic() + kill.delay**0.25 * self.start_seconds[ranks], steps_logged(out)
            wait_until(lambda: time.monotonic() > end or steps_logged(out) != logged, process, 0.01)
            wait_until(lambda: ranks == 1 or len(children_of(process)) == ranks, process)
            return
        # Files of the run before are still there until this one has stored its manifest anew.
        written = _written_at(out / "lmcli.json")
        wait_until(lambda: _written_at(out / "lmcli.json") != written, process)
        log_written = _written_at(out / "metrics.jsonl")
        step = STEPS if kill.moment == "final write" else kill.step
        until(lambda: _written_at(out / "metrics.jsonl") != log_written and steps_logged(out) >= step)
        if kill.moment == "mid-save":
            until(lambda: any(out.glob("checkpoints/.step-*.*.partial/*")))
        elif kill.moment == "final write":
            until(lambda: any(out.glob("*model.safetensors*")))
        time.sleep(kill.delay * {"steps": 0.02, "mid-save": 0.01, "final write": 0.005}[kill.moment])

    def kill(self, kill, task, ranks, out):
        """False if the run ended before the kill could land."""
        with self._run(task, ranks, out) as process:
            self._await_moment(kill, ranks, out, process)
            pids = []
            if process.poll() is None:
                pids = children_of(process)
                with suppress(ProcessLookupError, IndexError):
                    os.kill(process.pid if kill.rank is None else pids[kill.rank], signal.SIGKILL)
            status = process.wait(HANG_SECONDS)
        wait_until(lambda: not any(map(is_running, pids)))
        named = kill.rank is not None and status == 1 and f"rank {kill.rank} was killed" in self._said()
        if status and not (named or (kill.rank is None and status == -signal.SIGKILL)):
            raise AssertionError(f"after {kill} the run exited with {status}:\n{self._said()}")
        return status != 0

    def finish(self, task, ranks, out):
        with self._run(task, ranks, out) as process:
            self._await_success(process)


def _written_at(path):
    return path.stat().st_mtime_ns if path.exists() else None


def remains(out):
    manifest = read_manifest(out)
    if manifest is None or manifest.finished:
        return "a finished model" if manifest else "no run"
    newest = max((path.name for path in out.glob("checkpoints/step-*")), default="no checkpoint")
    parts = [f"{steps_logged(out)} steps logged", newest]
    parts += ["half a checkpoint"] * any(out.glob("checkpoints/.*.partial"))
    parts += ["part of the model"] * any(out.glob("*model.safetensors*"))
    return ", ".join(parts)


def fingerprint(out):
    """The weights' hash, the lines of the log, and the files."""
    return file_hash(out / "model.safetensors"), steps_logged(out), sorted(path.name for path in out.iterdir())


def torment(bench, task, ranks, kills, out):
    """Returns a line for each kill that landed, and whether the run ended as an unbroken one does."""
    expected, lines = fingerprint(bench.unbroken(task, ranks)), []
    for kill in kills:
        if bench.kill(kill, task, ranks, out):
            victim = f"rank {kill.rank}" if kill.rank is not None else "launcher" if ranks > 1 else "process"
            lines.append(f"{task} on {ranks}  {victim:8}  {kill.moment:11}  left {remains(out)}")
        if (manifest := read_manifest(out)) and manifest.finished:
            break
    bench.finish(task, ranks, out)
    return lines, fingerprint(out) == expected


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    draw, landed, failed = random.Random(arguments.seed), 0, 0
    kinds = itertools.cycle([("pretrain", 1), ("finetune", 1), *((task, 3) for task in COMMANDS)])
    with tempfile.TemporaryDirectory(prefix="lmcli-faults-") as scratch:
        bench = Bench(Path(scratch))
        for number, (task, ranks) in enumerate(kinds):
            if landed >= arguments.kills:
                break
            kills = draw_kills(draw, min(KILLS_ON_ONE_RUN, arguments.kills - landed), ranks)
            lines, identical = torment(bench, task, ranks, kills, bench.folder / f"run-{number}")
            for line in lines:
                landed += 1
                failed += not identical
                print(f"{landed:3}  {'identical' if identical else 'DIFFERENT'}  {line}", flush=True)
    print(f"{landed - failed} of {landed} kills resumed to the weights of an unbroken run (seed {arguments.seed}).")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
