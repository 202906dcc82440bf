"""Which earlier run `--resume` continues, and the command that will resume this one."""

import shlex
import sys
from dataclasses import fields
from pathlib import Path
from typing import Any

from lmcli.errors import InputError
from lmcli.stages.options import HardwareOptions, TrainingOptions, flag_name
from lmcli.store.manifest import Manifest, read_manifest
from lmcli.store.output import work_folder
from lmcli.store.workspace import runs_newest_first

# These may change between the parts of one run. Inputs count by their content, not by their names.
_FREE_OPTIONS = {
    *(field.name for field in fields(HardwareOptions)),
    *("model", "tokenizer", "dev", "out", "overwrite", "cache_dir", "resume", "dry_run", "stop_after"),
    *("save_every", "save_interval", "keep_checkpoints", "micro_batch_tokens", "activation_checkpointing", "log_every"),
}


def identity_of(task: str, options: TrainingOptions, contents: dict[str, str | None]) -> dict[str, Any]:
    """What makes two commands the same run. Options at their defaults are left out, so new ones break nothing."""
    given = {
        flag_name(field.name): list(value) if isinstance(value, tuple) else value
        for field in fields(options)
        if field.name not in _FREE_OPTIONS and (value := getattr(options, field.name)) != field.default
    }
    return {"the task": task, **given, **contents}


def _differences(earlier: dict[str, Any], identity: dict[str, Any]) -> list[str]:
    def change(name: str) -> str:
        if not name.startswith("--"):
            return f"{name} has changed"
        return f"{name} was {earlier.get(name, 'not given')} and is {identity.get(name, 'not given')}"

    return [change(name) for name in earlier | identity if earlier.get(name) != identity.get(name)]


def find_earlier_run(options: TrainingOptions, identity: dict[str, Any]) -> tuple[Path, Manifest] | None:
    """The run in `-o`, or without `-o` the workspace's newest with this identity."""
    if options.out is None:
        return next((run for run in runs_newest_first() if run[1].settings.get("identity") == identity), None)
    out = Path(options.out)
    manifest = read_manifest(work_folder(out)) or read_manifest(out)
    if manifest is None:
        return None
    differences = _differences(manifest.settings.get("identity", {}), identity)
    if not differences:
        return out, manifest
    if manifest.finished and options.overwrite:
        return None
    raise InputError(
        f"holds another run, which --resume cannot continue: {'; '.join(differences)}. "
        "Repeat its command, choose another -o, or start again with --overwrite and no --resume.",
        out,
    )


def resume_command(options: TrainingOptions, path: Path) -> str:
    added = ([] if options.resume else ["--resume"]) + ([] if options.out else ["-o", str(path)])
    return shlex.join(["lmcli", *sys.argv[1:], *added])
