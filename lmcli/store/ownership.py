"""lmcli removes or replaces only what it wrote, and never an input with nothing or with another kind of thing.

What it wrote follows from the kind of folder and the names in it, which a killed run and an older folder tell too.
"""

import os
import re
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from lmcli.errors import InputError
from lmcli.store.atomic import PARTIAL_SUFFIX
from lmcli.store.manifest import MANIFEST_FILE, read_manifest
from lmcli.store.model_files import GENERATION_FILE, OUR_MARK

CHECKPOINTS = "checkpoints"
ADAPTER = "adapter"
LOCK_FILE = ".lock"
CARD_FILE = "README.md"

_TOKENIZER = r"lmcli\.json|tokenizer(_config)?\.json"
# The last is safetensors' own.
_MODEL = rf"{_TOKENIZER}|(generation_)?config\.json|(model|unigram)\.safetensors|\.tmp\w{{6}}"
_ADAPTER = rf"{_TOKENIZER}|(adapter|merged)_config\.json|(adapter_model|unigram)\.safetensors|\.tmp\w{{6}}"
_FILES = {
    "tokenizer": _TOKENIZER,
    "shards": rf"{_TOKENIZER}|shard-\d+\.safetensors",
    "model": rf"{_MODEL}|metrics\.jsonl|README\.md",
    ADAPTER: _ADAPTER,
    "checkpoint": rf"{_MODEL}|{_ADAPTER}|training\.safetensors",
    "export": rf"{_TOKENIZER}|config\.json|model\.onnx",
    "onnx": r"model(_quantized)?\.onnx",
}
# The names of the folders within each kind, and their own kind.
_FOLDERS = {
    "model": {CHECKPOINTS: CHECKPOINTS, ADAPTER: ADAPTER},
    CHECKPOINTS: {r"(damaged-)?step-\d+": "checkpoint"},
    "sweep": {r"\d+x\d+-\d+[kMB]?": "model"},
    "export": {"onnx": "onnx"},
}
_HALF_WRITTEN = re.compile(rf"\.(.+?)(\.\d+)?{re.escape(PARTIAL_SUFFIX)}|\.tmp\w{{6}}")
# People write their own README, and add to the model card.
_UNTOUCHED_CARD = re.compile(
    rb"---\nlibrary_name: \w+\npipeline_tag: \S+\ntags: \[lmcli\]\n---\n\n# A \S+ model for \w+\n\n"
    rb".* has every setting\.\n(\nLabels: .*\n)?(\n(\|.*\n)+)?\n```\nlmcli predict .*\n```\n"
)


def _inner_kind(kind: str, name: str) -> str | None:
    return next((inner for pattern, inner in _FOLDERS.get(kind, {}).items() if re.fullmatch(pattern, name)), None)


def kind_of(folder: Path) -> str:
    """Empty for a folder that is not lmcli's. A sweep's run is its own before it has a manifest."""
    if manifest := read_manifest(folder):
        return manifest.kind
    above = read_manifest(folder.parent) if _inner_kind("sweep", folder.name) else None
    return "model" if above and above.kind == "sweep" else ""


def _has_adapter(folder: Path) -> bool:
    """Beside a model that was trained without LoRA, a folder of that name is the user's."""
    manifest = read_manifest(folder)
    return manifest is not None and "lora" in manifest.settings


def _reserved(folder: Path, kind: str) -> Iterator[tuple[Path, str | None]]:
    """The entries with a name that this kind writes. A folder comes with its kind, after its contents."""
    # The manifest first, so that a folder which is half removed does not pass for finished.
    for path in sorted(folder.iterdir(), key=lambda path: path.name != MANIFEST_FILE) if folder.is_dir() else ():
        name = (half[1] if (half := _HALF_WRITTEN.fullmatch(path.name)) else None) or path.name
        if (inner := _inner_kind(kind, name)) and path.is_dir() and (inner != ADAPTER or _has_adapter(folder)):
            yield from () if path.is_symlink() else _reserved(path, inner)
            yield path, inner
        elif re.fullmatch(_FILES.get(kind, r"lmcli\.json"), name) or name == LOCK_FILE:
            yield path, None


def is_users_own(path: Path) -> bool:
    """Of the files that people write for a model too. Theirs stay, in place of lmcli's."""
    if path.name not in (CARD_FILE, GENERATION_FILE) or not path.exists():
        return False
    content = path.read_bytes() if path.is_file() else b""
    return not (_UNTOUCHED_CARD.fullmatch(content) if path.name == CARD_FILE else OUR_MARK.encode() in content)


def written(folder: Path, kind: str) -> dict[Path, str | None]:
    """What lmcli wrote in a folder of this kind: files, and folders with their kinds. It never writes a link."""
    return {
        path: inner
        for path, inner in _reserved(folder, kind)
        if not path.is_symlink() and (inner or path.is_file()) and not is_users_own(path)
    }


def _remove_folder(folder: Path, kind: str) -> None:
    with suppress(OSError):  # it holds the user's files
        folder.rmdir()
    if kind == "checkpoint" and folder.exists():  # which must not pass for a checkpoint, or block the next one
        step = re.sub(r"^\.|\..*", "", folder.name)
        folder.replace(tempfile.mkdtemp(prefix=f"from-{step}-", dir=folder.parent))


def clear(folder: Path, kind: str, only_half_written: bool = False) -> None:
    """Remove what lmcli wrote in `folder`, but for its manifest and its lock."""
    for path, inner in written(folder, kind).items():
        is_spared = only_half_written and not (path.parent == folder and _HALF_WRITTEN.fullmatch(path.name))
        if not is_spared and path not in (folder / MANIFEST_FILE, folder / LOCK_FILE):
            _remove_folder(path, inner) if inner else path.unlink()


def discard(folder: Path, kind: str) -> None:
    """Remove the folder, or if the user has files there, all but those."""
    clear(folder, kind)
    for name in (MANIFEST_FILE, LOCK_FILE):
        (folder / name).unlink(missing_ok=True)
    _remove_folder(folder, kind)


def check_folder_replaceable(folder: Path, new_kind: str, inputs: Iterable[str | Path] = ()) -> None:
    """Refuse if a result of `new_kind` would cost a file of the user's, or one of the command's inputs."""
    kind, folder_itself = kind_of(folder), folder.resolve()
    own = written(folder, kind)
    for path, inner in _reserved(folder, new_kind):
        if path not in own and path.name not in (CARD_FILE, GENERATION_FILE) and (inner is None or path.is_symlink()):
            raise InputError(
                f"was not written by lmcli, and the {new_kind} needs its name. Move it, or choose another -o.", path
            )
    lost = {path.resolve() for path, inner in own.items() if inner != CHECKPOINTS}
    for name in inputs:
        if (place := Path(name).resolve()) in lost or (place == folder_itself and kind != new_kind):
            raise InputError(f"is an input, and the new {new_kind} would replace it. Choose another -o.", name)


def check_room_for_adapter(folder: Path) -> None:
    if os.path.lexists(path := folder / ADAPTER) and path not in written(folder, kind_of(folder)):
        raise InputError(
            "was not written by lmcli, and the adapter needs its name. Move it, or choose another -o.", path
        )


def is_part_of_a_stage(file: Path) -> bool:
    return file.name != CARD_FILE and file in written(file.parent, kind_of(file.parent))


def is_input(file: Path, inputs: Iterable[str | Path | None]) -> bool:
    """Whether an input is this file under any name, or a folder above it. `-` is the file that stdin comes from."""
    places = (file, *file.resolve().parents)
    for name in filter(None, inputs):
        with suppress(OSError):  # a name on the hub, or a mistake that its reader will explain
            found = os.stat(0 if str(name) == "-" else name)  # noqa: PTH116 (a path or a descriptor)
            if any(os.path.samestat(found, place.stat()) for place in places):
                return True
    return False
