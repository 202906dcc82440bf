"""Checkpoints: a model or an adapter, plus the optimizer's state and the loop's. One appears whole or not at all."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from itertools import filterfalse
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import Tensor

from lmcli import events
from lmcli.errors import InputError, LmcliError
from lmcli.model.files.weights import write_tensors
from lmcli.store.atomic import PARTIAL_SUFFIX, writing
from lmcli.store.manifest import Manifest, file_hash, read_manifest
from lmcli.store.ownership import CHECKPOINTS, discard

_TENSORS_FILE = "training.safetensors"
_DAMAGED = "damaged-"
# The one before the newest stands in if the newest turns out damaged.
_KEPT_WHILE_RUNNING = 2


@dataclass
class LoopState:
    step: int = 0
    tokens: int = 0
    seconds: float = 0.0
    log_bytes: int = 0  # how much of metrics.jsonl belongs to these steps
    micro_batch_tokens: int = 0
    recompute_activations: bool = False
    loss_scaler: dict[str, Any] = field(default_factory=dict)
    tenths_evaluated: int = 0
    kept_step: int = 0  # the step whose weights the run would end with, and their held-out scores
    kept_metrics: dict[str, Any] = field(default_factory=dict)


def _newest_first(run_folder: Path) -> list[Path]:
    folders = [path for path in (run_folder / CHECKPOINTS).glob("step-*") if path.name[5:].isdigit()]
    return sorted(folders, key=lambda path: int(path.name[5:]), reverse=True)


def _remove_all(run_folder: Path, pattern: str) -> None:
    for leftover in (run_folder / CHECKPOINTS).glob(pattern):
        discard(leftover, "checkpoint")


def prune(run_folder: Path, keep: int) -> None:
    """Leave the newest `keep` checkpoints, and nothing damaged or half written."""
    for folder in filterfalse(Path.is_symlink, _newest_first(run_folder)[keep:]):
        # Renamed first, so that a kill in mid-removal leaves nothing that looks like a checkpoint.
        discard(folder.rename(folder.with_name(f".{folder.name}{PARTIAL_SUFFIX}")), "checkpoint")
    _remove_all(run_folder, f".step-*{PARTIAL_SUFFIX}")
    _remove_all(run_folder, f"{_DAMAGED}step-*[0-9]")
    parent = run_folder / CHECKPOINTS
    if parent.is_dir() and not parent.is_symlink() and not any(parent.iterdir()):
        parent.rmdir()


def save_checkpoint(
    run_folder: Path, state: LoopState, tensors: dict[str, Tensor], write_model: Callable[[Path], None], keep: int
) -> Path:
    folder = run_folder / CHECKPOINTS / f"step-{state.step:06d}"
    # A killed save takes up room, and in a container, where process ids repeat, even this save's name.
    _remove_all(run_folder, f".step-*{PARTIAL_SUFFIX}")
    try:
        with writing(folder) as aside:
            aside.mkdir(parents=True)
            write_model(aside)
            write_tensors(aside / _TENSORS_FILE, {name: tensor.cpu().contiguous() for name, tensor in tensors.items()})
            hashes = {path.name: file_hash(path) for path in sorted(aside.iterdir())}
            run = read_manifest(run_folder) or Manifest("model")
            result = {"state": asdict(state), "files": hashes}
            replace(run, kind="checkpoint", finished=True, result=result).write(aside)
    except LmcliError as error:  # it names a file that is gone by now
        raise LmcliError(error.cause, folder) from error
    prune(run_folder, max(keep, _KEPT_WHILE_RUNNING))
    return folder


def _damage(folder: Path) -> str | None:
    try:
        manifest = read_manifest(folder)
    except InputError as error:
        if error.path == str(folder):  # not the file but the folder is refused: it is whole, and of a newer format
            raise
        return f"its manifest {error.cause.rstrip('.')}"
    if manifest is None or not {"state", "files"} <= manifest.result.keys():
        return "its manifest is missing"
    for name, digest in manifest.result["files"].items():
        if not (folder / name).is_file() or file_hash(folder / name) != digest:
            return f"{name} is not as it was written"
    return None


def newest_whole_checkpoint(run_folder: Path) -> Path | None:
    """Damaged ones that are newer are set aside until the next save, which may write the same step again."""
    for folder in _newest_first(run_folder):
        damage = _damage(folder)
        if damage is None:
            return folder
        events.warn(f"{folder} is damaged ({damage}): falling back to the checkpoint before it, or to the start.")
        discard(aside := folder.with_name(_DAMAGED + folder.name), "checkpoint")
        folder.rename(aside)
    return None


def load_checkpoint(folder: Path) -> tuple[LoopState, dict[str, Tensor]]:
    manifest = read_manifest(folder)
    if manifest is None:
        raise LmcliError("is not visible to every rank. Put -o on a file system that all machines share.", folder)
    return LoopState(**manifest.result["state"]), load_file(folder / _TENSORS_FILE)
