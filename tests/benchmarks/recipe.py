"""The fast recipe against that of an earlier commit: the time to the held-out loss which that one reaches.

Each runs its default command in a process of its own, on the same tokens. Today's `lmcli eval` scores both.
"""

import json
import lzma
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import lmcli
from tests.benchmarks.harness import OWN, MissingData, Result, data_path, show

EARLIER = "2c4f248"
CHECKOUT = Path(__file__).parents[2]
# The schedule fits its time, so each of these shares of the earlier version's time is a run of its own.
LADDER = (0.25, 0.4, 2 / 3, 1)
_SCORED_CHARACTERS = 90_000


def _earlier_source(folder):
    archive = subprocess.run(["git", "archive", EARLIER, "lmcli"], cwd=CHECKOUT, capture_output=True)
    if archive.returncode:
        raise MissingData(f"it needs commit {EARLIER} in the history of this checkout")
    subprocess.run(["tar", "x", "-C", folder], input=archive.stdout, check=True)
    return folder


def _write_novels(folder):
    """With a line for each paragraph, so that both versions read the same text."""
    for index, path in enumerate(sorted(data_path("english-novels").glob("*.txt.xz"))):
        with lzma.open(path, "rt", encoding="utf-8") as file:
            text = re.sub(r"(?<=\S) *\n *(?=\S)", " ", file.read())
        split = {3: "dev", 14: "test"}.get(index % 24, "train")
        text = text if split == "train" else text[len(text) // 2 :][:_SCORED_CHARACTERS]
        (folder / split).mkdir(exist_ok=True)
        (folder / split / path.stem).write_text(text, encoding="utf-8")


def _command(source, folder, *words):
    environment = os.environ | {"PYTHONPATH": str(source), "LMCLI_DIR": str(folder / "runs" / source.name)}
    command = [sys.executable, "-m", "lmcli", *map(str, words), "--documents", "file"]
    return json.loads(subprocess.run(command, cwd=folder, env=environment, check=True, stdout=subprocess.PIPE).stdout)


def _trained(source, folder, objective, seconds, out):
    """Its time is the whole command's. The corpus has been tokenized before."""
    words = ["pretrain", objective, "train", "--tokenizer", "tokenizer", "--dev", "dev", "--time", f"{seconds:.0f}s"]
    shape = _command(source, folder, *words, "--dry-run")["shape"]
    start = time.perf_counter()
    steps = _command(source, folder, *words, "-o", out)["steps"]
    seconds = time.perf_counter() - start
    metrics = lmcli.evaluate(folder / "test", model=folder / out, documents="file")["metrics"]
    return Result([seconds], {"loss": metrics.get("mask_loss", metrics["loss"]), "steps": steps, **shape})


def race(objective, folder, options):
    _write_novels(folder)
    (source := folder / "source").mkdir()
    _command(_earlier_source(source), folder, "tokenize-train", "train", "--vocab", options.vocab, "-o", "tokenizer")
    earlier = _trained(source, folder, objective, options.seconds, "earlier")
    for rung, share in enumerate(LADDER):
        own = _trained(CHECKOUT, folder, objective, share * options.seconds, f"own-{rung}")
        if reached := own.output["loss"] <= earlier.output["loss"]:
            break
        print(f"  (lmcli has a loss of {own.output['loss']:.3f} after {own.seconds[0]:.0f} s)", flush=True)
    show(
        f"{objective.upper()}: time to the loss of {EARLIER}{'' if reached else ', NOT reached'}",
        {EARLIER: earlier, OWN: own},
        "loss {0[loss]:.3f} after {0[steps]:,} steps of {0[layers]} x {0[width]}".format,
    )
