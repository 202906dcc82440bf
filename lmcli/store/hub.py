"""From the name of a model or tokenizer to a folder on this machine.

Files are asked for one by one. `snapshot_download` needs a listing, which a mirror need not serve.
"""

import os
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import compress, filterfalse
from pathlib import Path
from typing import Any, Self

from lmcli import events
from lmcli.errors import InputError, LmcliError
from lmcli.store.manifest import MANIFEST_FILE
from lmcli.store.model_files import (
    ADAPTER_CONFIG_FILE,
    ADAPTER_PICKLE_FILE,
    ADAPTER_WEIGHTS_FILE,
    CONFIG_FILE,
    GENERATION_FILE,
    INDEX_FILE,
    MERGED_CONFIG_FILE,
    PICKLE_ADAPTER,
    PICKLE_FILES,
    PICKLE_ONLY,
    SENTENCE_FILES,
    WEIGHTS_FILE,
    read_shard_names,
)

_CONFIG_FILES = (CONFIG_FILE, ADAPTER_CONFIG_FILE)
TOKENIZER_FILES = ("tokenizer.json", "vocab.txt", "vocab.json")
_SMALL_FILES = (
    *(*_CONFIG_FILES, MERGED_CONFIG_FILE, MANIFEST_FILE, "tokenizer_config.json"),
    *("special_tokens_map.json", "added_tokens.json", "chat_template.jinja"),
)
_HUB_NAME = re.compile(r"(?P<repo>(?:\w[\w.-]*/)?\w[\w.-]*)(?:@(?P<revision>\w[\w./-]*))?", re.ASCII)

Vet = Callable[[Path], object]


def locate(name: str | Path, *, weights: bool = True, vet: Vet | None = None) -> Path:
    """A local folder as it is, or the cached copy of NAME[@REVISION]; a tokenizer alone without `weights`.

    `vet` is shown a folder with a config.json before any weights are downloaded into it, and may raise.
    """
    if not str(name):
        raise InputError("the name of a model or tokenizer is empty. Name a folder, or a model on the hub.")
    if os.path.isdir(name):  # noqa: PTH112 (Path.is_dir raises for a name that is too long)
        return Path(name)
    if os.path.isfile(name):  # noqa: PTH113
        raise InputError("is a file. Name the folder that holds it.", name)
    parts = _HUB_NAME.fullmatch(str(name))
    if parts is None or (not parts["revision"] and _starts_in_a_local_folder(parts["repo"])):
        may_be_on_hub = parts and not parts["repo"].startswith("runs/")
        hint = f", or write {name}@main if you mean the hub" if may_be_on_hub else ""
        raise InputError(f"there is no such folder. Check the path{hint}.", name)

    repo, revision = parts["repo"], parts["revision"]
    # One of these tells that the repository is of the kind that is wanted.
    landmarks = _CONFIG_FILES if weights else (*TOKENIZER_FILES, ADAPTER_CONFIG_FILE)
    try:
        return _fetch(repo, revision, landmarks, weights, vet)
    except InputError as error:
        raise InputError(error.cause, error.path or name, error.line) from None
    except Exception as error:  # the client's network errors are those of an HTTP library that varies
        cached = partial(_cached, repo, revision)
        with suppress(InputError, ValueError):  # the copy is not whole, or the hub allows no such name
            path = next(filter(None, map(cached, landmarks)), None)
            if path and (not weights or _weight_files(cached, cached)):
                events.note(f"using the cached copy of {name}: {_failure(error)}.")
                return path.parent
        raise _explain(error, str(name), weights) from error


def pinned(folder: Path) -> str | None:
    """NAME@COMMIT, if this folder is in the hub's cache."""
    found = re.search(r"/models--([^/]+)/snapshots/([0-9a-f]{40})$", folder.as_posix())
    return found and f"{found[1].replace('--', '/')}@{found[2]}"


def _starts_in_a_local_folder(name: str) -> bool:
    owner, slash, _ = name.partition("/")
    return bool(slash) and (owner == "runs" or os.path.isdir(owner))  # noqa: PTH112


def _fetch(repo: str, revision: str | None, landmarks: tuple[str, ...], weights: bool, vet: Vet | None) -> Path:
    from huggingface_hub import hf_hub_download

    landmark, commit = _first_there(repo, revision, landmarks)
    download: Any = partial(hf_hub_download, repo, revision=commit, tqdm_class=type("Bar", (_Bar,), {"repo": repo}))

    def has(file: str) -> bool:
        try:
            return bool(_cached(repo, commit, file) or _first_there(repo, commit, (file,)))
        except Exception as error:
            if _status(error) != 404:
                raise
            return False

    files = _SMALL_FILES + (TOKENIZER_FILES[:1] if has(TOKENIZER_FILES[0]) else (*TOKENIZER_FILES[1:], "merges.txt"))
    files += (GENERATION_FILE, *SENTENCE_FILES) if weights else ()
    with ThreadPoolExecutor(len(files)) as pool:
        for file in compress(files, pool.map(has, files)):
            download(file)
    folder = Path(download(landmark)).parent
    if weights and vet and landmark == CONFIG_FILE:
        vet(folder)
    for file in _weight_files(has, download) if weights else ():
        download(file)
    # This points the branch at the commit. It comes last, so that a failed update leaves the old copy.
    if _cached(repo, revision, landmark) != folder / landmark:
        download(landmark, revision=revision)
    return folder


def _first_there(repo: str, revision: str | None, files: tuple[str, ...]) -> tuple[str, str]:
    """One of `files`, and the commit that has it. It asks once, where a download would retry with no network."""
    from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url

    try:
        url = hf_hub_url(repo, files[0], revision=revision)
        commit = get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT).commit_hash
    except Exception as error:
        if _status(error) == 404 and files[1:]:
            return _first_there(repo, revision, files[1:])
        raise
    if not commit:
        raise ConnectionError("what answers there is not a model hub")
    return files[0], commit


def _weight_files(has: Callable[[str], object], get: Callable[[str], Any]) -> list[str]:
    if has(WEIGHTS_FILE):
        return [WEIGHTS_FILE]
    if not has(INDEX_FILE):
        if has(ADAPTER_CONFIG_FILE) and has(ADAPTER_WEIGHTS_FILE):
            return [ADAPTER_WEIGHTS_FILE]
        if has(ADAPTER_PICKLE_FILE):
            raise InputError(PICKLE_ADAPTER)
        none = f"has no {WEIGHTS_FILE} on the hub. Choose a model with safetensors."
        raise InputError(PICKLE_ONLY if any(map(has, PICKLE_FILES)) else none)
    shards = read_shard_names(Path(get(INDEX_FILE)))
    if missing := next(filterfalse(has, shards), None):
        raise InputError(f"lacks {missing}, which its index names. Try another revision.")
    return shards


def _cached(repo: str, revision: str | None, file: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    path = try_to_load_from_cache(repo, file, revision=revision)
    return Path(path) if isinstance(path, str) else None


def _status(error: BaseException) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _failure(error: Exception) -> str:
    from huggingface_hub import constants

    if constants.HF_HUB_OFFLINE:
        return "HF_HUB_OFFLINE is set"
    if status := _status(error):
        return f"{constants.ENDPOINT} answered with status {status}"
    if isinstance(error, OSError) and error.strerror and not isinstance(error, ConnectionError):
        return f"the cache {constants.HF_HUB_CACHE} cannot be written ({error.strerror})"
    detail = str(error).partition("\n")[0].rstrip(".") or type(error).__name__
    return f"{constants.ENDPOINT} cannot be reached ({detail})"


def _explain(error: Exception, name: str, weights: bool) -> LmcliError:
    from huggingface_hub import constants, errors

    repo, _, revision = name.partition("@")
    if isinstance(error, errors.GatedRepoError):
        page = f"{constants.ENDPOINT}/{repo}"
        cause = f"is gated. Accept its terms at {page}, and set HF_TOKEN to a token of that account."
    elif isinstance(error, errors.RevisionNotFoundError):
        cause = f"has no revision {revision or 'main'!r}. Name a branch, a tag or a commit after the @."
    elif isinstance(error, errors.RemoteEntryNotFoundError):
        file, kind = (CONFIG_FILE, "model") if weights else (TOKENIZER_FILES[0], "tokenizer")
        cause = f"is on the hub, but has no {file}. Name a {kind} in transformers' format."
    elif _status(error) in (401, 403, 404) or isinstance(error, errors.HFValidationError):
        cause = (
            f"is no folder here, and the hub has no such model{' or revision' * bool(revision)}. "
            "Check the spelling; a private model needs a valid HF_TOKEN."
        )
    else:
        way_out = "Unset it" if constants.HF_HUB_OFFLINE else "Try again once that is mended"
        cause = f"is no folder here and is not in the cache, and {_failure(error)}. {way_out}, or name a local folder."
        return LmcliError(cause, name)
    return InputError(cause, name)


class _Bar:
    """Stands in for the client's tqdm bar: progress becomes events, and every other call does nothing."""

    repo = ""

    def __init__(self, total: int | None = None, initial: int = 0, **options: Any):
        self.total, self.n = total, initial
        self.update(0)

    def update(self, count: int, finished: bool = False) -> None:
        self.n += count
        events.emit(events.Progress(f"downloading {self.repo}", self.n, self.total, "bytes", finished=finished))

    def update_transfer(self, count: int) -> None:
        """With this on the class, a Xet download opens no second bar that would count its bytes again."""

    def close(self, *failure: object) -> None:
        self.update(0, finished=True)

    __exit__ = close

    def __enter__(self) -> Self:
        return self

    def __getattr__(self, name: str) -> Callable[..., None]:
        return lambda *arguments, **options: None
