"""Finding the model or tokenizer that a stage starts from: named, or the newest that fits in the workspace."""

from pathlib import Path
from typing import Any

from lmcli import events
from lmcli.data.splits.locations import data_paths
from lmcli.options.fields import as_names
from lmcli.store.adapters import with_local_base
from lmcli.store.hub import locate
from lmcli.store.manifest import read_finished_manifest
from lmcli.store.workspace import newest, newest_of_kind
from lmcli.tasks.objectives import OBJECTIVES

DEFAULT_PRETRAINED = "google-bert/bert-base-cased"


def tokenizer_folder(tokenizer: str | Path | None) -> Path:
    if tokenizer is None:
        folder = newest_of_kind("tokenizer", "Run `lmcli tokenize-train CORPUS`, or name one with --tokenizer.")
        events.note(f"Tokenizer: {folder}, the newest in the workspace.")
        return folder
    folder = locate(tokenizer, weights=False)
    read_finished_manifest(folder)
    return folder


def newest_model() -> str:
    folder = newest_of_kind("model", "Name one with --model.")
    events.note(f"Model: {folder}, the newest in the workspace.")
    return str(folder)


def newest_pretrained_model() -> str:
    folder = newest(lambda run: run.kind == "model" and run.settings.get("task") in OBJECTIVES)
    if folder is None:
        events.note(f"Model: {DEFAULT_PRETRAINED}, since the workspace has no pretrained model.")
        return DEFAULT_PRETRAINED
    events.note(f"Model: {folder}, the newest pretrained one in the workspace.")
    return str(folder)


def stored_data(settings: dict[str, Any]) -> list[Path]:
    """The corpus or labelled data that a run's settings name."""
    names = [name for key in ("corpus", "data", "dev") for name in as_names(settings.get(key))]
    return [path for name in names for path in data_paths(name)]


def model_files(*folders: str | Path | None) -> list[Path]:
    """What is read of these models or tokenizers, which lmcli may not have written."""
    patterns = ("*config*.json", "tokenizer.*", "*tokens*.json", "vocab.*", "merges.txt", "*model*.safetensors*")
    read = [own for folder in filter(None, folders) for own in with_local_base(Path(folder))]
    return [path for folder in read for pattern in patterns for path in folder.glob(pattern)]
