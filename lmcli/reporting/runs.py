"""A training run as its folder tells it, finished or not."""

import json
import math
import shlex
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from lmcli import events
from lmcli.options.fields import as_names
from lmcli.reporting.html.curves import Point
from lmcli.store.manifest import Manifest, read_manifest, tensors_hash
from lmcli.store.ownership import CHECKPOINTS
from lmcli.training.log import METRICS_FILE

RUN_KINDS = ("model", "adapter", "checkpoint")


def stages_in(folder: Path) -> list[tuple[Path, Manifest]]:
    """The folders that lmcli wrote directly under `folder`, oldest first."""
    children = (child for child in folder.iterdir() if child.is_dir() and not child.name.startswith("."))
    stages = [(child, manifest) for child in sorted(children) if (manifest := read_manifest(child))]
    return sorted(stages, key=lambda stage: stage[1].started)


@dataclass(frozen=True)
class Run:
    folder: Path
    manifest: Manifest

    @property
    def settings(self) -> dict[str, Any]:
        return self.manifest.settings

    @property
    def task(self) -> str:
        return str(self.settings.get("task"))

    @property
    def plan(self) -> dict[str, Any]:
        return self.settings.get("plan", {})

    @property
    def is_checkpoint(self) -> bool:
        return self.manifest.kind == "checkpoint"

    @property
    def sources(self) -> list[str]:
        """The corpus or the labelled data."""
        return as_names(self.settings["data"]) if "data" in self.settings else self.settings.get("corpus", [])

    @property
    def command(self) -> str | None:
        """None for a run that was started from Python."""
        words = self.manifest.command
        return shlex.join(words) if words[1:2] in (["pretrain"], ["finetune"], ["scale"]) else None

    @cached_property
    def checkpoints(self) -> list[Path]:
        """Oldest first."""
        found = [path for path in (self.folder / CHECKPOINTS).glob("step-*") if path.name[5:].isdigit()]
        return sorted(found, key=lambda path: int(path.name[5:]))

    @cached_property
    def log(self) -> list[dict[str, Any]]:
        """The lines of metrics.jsonl. A checkpoint has those of its run, up to its own step."""
        folder, last_step = self.folder, math.inf
        if self.is_checkpoint and folder.resolve().parent.name == CHECKPOINTS:
            folder, last_step = folder.resolve().parents[1], self.manifest.result.get("state", {}).get("step", 0)
        path = folder / METRICS_FILE
        # What follows the last line feed is still being written.
        lines = path.read_bytes().split(b"\n")[:-1] if path.is_file() else []
        entries = [entry for entry in map(_log_entry, lines) if entry]
        if len(entries) < len(lines):
            events.warn(f"{path}: left out {len(lines) - len(entries):,} damaged lines.")
        return [entry for entry in entries if entry["step"] <= last_step]

    @cached_property
    def progress(self) -> dict[str, Any]:
        """`steps`, `tokens` and `seconds` so far, and the held-out `metrics` with the step that they are of."""
        result = self.manifest.result
        if self.manifest.finished and not self.is_checkpoint:
            return {name: result.get(name) for name in ("steps", "tokens", "seconds", "kept_step", "metrics")}
        last = result.get("state") or (self.log[-1] if self.log else {"step": 0})
        scored: dict[str, Any] = next((entry for entry in reversed(self.log) if entry.get("dev")), {})
        return {
            "steps": last["step"],
            **{name: last.get(name) for name in ("tokens", "seconds")},
            "kept_step": scored.get("step", last.get("kept_step")),
            "metrics": scored.get("dev", last.get("kept_metrics")),
        }

    @property
    def metrics(self) -> dict[str, Any]:
        return self.progress["metrics"] or {}

    @property
    def main_metric(self) -> str:
        """What a run of this task is best judged by."""
        usual = (self.plan.get("best_metric"), "mask_loss")
        return next((name for name in usual if name and name in self.metrics), "loss")

    def curve(self, name: str, held_out: bool = False) -> list[Point]:
        values = ((entry["step"], ((entry.get("dev") or {}) if held_out else entry).get(name)) for entry in self.log)
        return [(step, value) for step, value in values if isinstance(value, int | float) and math.isfinite(value)]

    def parent(self) -> "Run | None":
        """The run that this one started from, if it is still where it was."""
        if not (name := self.settings.get("model")):
            return None
        weights = self.settings.get("identity", {}).get("the starting model")
        # The name is as it was typed, in a folder that was probably above this one. Another run may have it too.
        for folder in (Path(name), *(above / name for above in self.folder.resolve().parents)):
            manifest = read_manifest(folder) if folder.is_dir() else None
            if manifest and manifest.started < self.manifest.started and tensors_hash(folder) == weights:
                return Run(folder, manifest)
        return None


def _log_entry(line: bytes) -> dict[str, Any] | None:
    try:
        entry = json.loads(line)
    except ValueError:
        return None
    is_sound = isinstance(entry, dict) and isinstance(entry.get("step"), int)
    return entry if is_sound and isinstance(entry.get("dev") or {}, dict) else None
