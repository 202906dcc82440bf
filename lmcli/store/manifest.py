"""`lmcli.json`: what a folder holds, how it was made, and whether it is finished."""

import hashlib
import os
import platform
import time
from dataclasses import asdict, dataclass, field, fields
from importlib import metadata
from pathlib import Path
from typing import Any

from lmcli import __version__
from lmcli.errors import InputError
from lmcli.runtime.invocation import command_words
from lmcli.store.atomic import read_json, write_json

MANIFEST_FILE = "lmcli.json"
FORMAT_VERSION = 1
_PATH_SETTINGS = ("corpus", "data", "dev", "base")


def library_versions() -> dict[str, str]:
    versions = {"lmcli": __version__, "python": platform.python_version()}
    return versions | {name: metadata.version(name) for name in ("torch", "tokenizers", "safetensors", "numpy")}


@dataclass
class Manifest:
    kind: str  # tokenizer, shards, model, adapter, checkpoint, sweep or export
    settings: dict[str, Any] = field(default_factory=dict)
    inputs: dict[str, str] = field(default_factory=dict)  # absolute path -> SHA-256
    result: dict[str, Any] = field(default_factory=dict)
    finished: bool = False
    format_version: int = FORMAT_VERSION
    started: float = field(default_factory=time.time)
    command: list[str] = field(default_factory=lambda: ["lmcli", *words] if (words := command_words.get()) else [])
    versions: dict[str, str] = field(default_factory=library_versions)

    def write(self, folder: Path) -> None:
        write_json(folder / MANIFEST_FILE, asdict(self) | {"folder": str(folder.absolute())})


def _found_again(name: Any, written_in: str, folder: Path) -> Any:
    """Data that is no longer where it was is looked for at the same path relative to the folder."""
    if isinstance(name, list):
        return [_found_again(each, written_in, folder) for each in name]
    if not isinstance(name, str) or not Path(name).is_absolute() or os.access(name, os.F_OK):
        return name
    relative = os.path.relpath(name, written_in)
    places = (os.path.normpath(base / relative) for base in (folder.absolute(), folder.resolve()))
    return next((place for place in places if os.access(place, os.F_OK)), name)


def read_manifest(folder: Path) -> Manifest | None:
    """The folder's manifest, or None for a folder that lmcli did not make."""
    path = folder / MANIFEST_FILE
    if not path.is_file():
        return None
    stored = read_json(path)
    version = stored.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise InputError(
            f"has format version {version}, and this lmcli reads up to {FORMAT_VERSION}. Upgrade lmcli.", folder
        )
    expected = {"kind": str, "settings": dict, "inputs": dict, "result": dict, "finished": bool}
    for name, kind in (expected | {"format_version": int, "started": float}).items():
        if not isinstance(stored.get(name), kind):
            raise InputError(f"is damaged: '{name}' is missing or of the wrong type.", path)
    if isinstance(written_in := stored.get("folder"), str):
        settings = stored["settings"]
        settings |= {key: _found_again(settings[key], written_in, folder) for key in _PATH_SETTINGS if key in settings}
    return Manifest(**{entry.name: stored[entry.name] for entry in fields(Manifest) if entry.name in stored})


def read_finished_manifest(folder: Path) -> Manifest | None:
    manifest = read_manifest(folder)
    if manifest is not None and not manifest.finished:
        raise InputError(
            f"this {manifest.kind} folder is unfinished: its run is still going, or stopped early. "
            "Finish that run, delete the folder, or name another.",
            folder,
        )
    return manifest


def file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def tensors_hash(folder: Path) -> str:
    """Of all the tensor files of a model folder, by which a run knows the model that it started from."""
    return hashlib.sha256("".join(map(file_hash, sorted(folder.glob("*.safetensors")))).encode()).hexdigest()
