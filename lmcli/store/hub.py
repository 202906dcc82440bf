"""From the name of a model or tokenizer to a folder on this machine.

Files are asked for one by one, since mirrors and caches of the hub often serve no listing.
"""

import os
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

from lmcli import events
from lmcli.errors import InputError, LmcliError
from lmcli.store.manifest import MANIFEST_FILE
from lmcli.store.model_files import (
    CONFIG_FILE,
    INDEX_FILE,
    PICKLE_FILES,
    PICKLE_ONLY,
    WEIGHTS_FILE,
    read_shard_names,
)

_TOKENIZER_FILE = "tokenizer.json"
_BARE_VOCABULARIES = ("vocab.txt", "vocab.json")
_SMALL_FILES = (
    *(CONFIG_FILE, MANIFEST_FILE, _TOKENIZER_FILE, "tokenizer_config.json"),
    *("special_tokens_map.json", "added_tokens.json", "chat_template.jinja"),
)
_HUB_NAME = re.compile(r"(?P<repo>(?:\w[\w.-]*/)?\w[\w.-]*)(?:@(?P<revision>\w[\w./-]*))?", re.ASCII)


def locate(name: str | Path, *, weights: bool = True, vet: Callable[[Path], object] | None = None) -> Path:
    """A local folder as it is, or the cached copy of NAME[@REVISION]; a tokenizer alone without `weights`.

    `vet` is shown the folder before any weights are downloaded into it, and may raise.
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

    repository = _Repository(parts["repo"], parts["revision"], weights)
    try:
        return repository.fetch(vet)
    except LmcliError:
        raise
    except Exception as error:  # the client's network errors are those of an HTTP library that varies
        if (cached := repository.cached()) is None:
            raise repository.explain(error) from error
        events.note(f"using the cached copy of {name}: {_failure(error)}.")
        return cached


def _starts_in_a_local_folder(name: str) -> bool:
    owner, slash, _ = name.partition("/")
    return bool(slash) and (owner == "runs" or os.path.isdir(owner))  # noqa: PTH112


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


class _Repository:
    def __init__(self, repo: str, revision: str | None, weights: bool):
        self.repo, self.revision, self.weights = repo, revision, weights
        self.name = f"{repo}@{revision}" if revision else repo
        # One of these tells that the repository is of the kind that is wanted.
        self.landmarks = (CONFIG_FILE,) if weights else (_TOKENIZER_FILE, *_BARE_VOCABULARIES)

    def fetch(self, vet: Callable[[Path], object] | None) -> Path:
        from huggingface_hub import hf_hub_download

        landmark, commit = self._resolve()
        sizes = self._sizes(_SMALL_FILES, commit)
        if _TOKENIZER_FILE not in sizes:
            sizes |= self._sizes((*_BARE_VOCABULARIES, "merges.txt"), commit)
        self._download(sizes, commit)
        folder = self._cached_folder(landmark, commit)
        if folder is None:
            raise LmcliError(f"the hub named {landmark}, then did not serve it. Try again.", self.name)
        if self.weights:
            if vet:
                vet(folder)
            self._fetch_weights(folder, commit)
        # This points the branch at the commit. It comes last, so that a failed update leaves the old copy.
        if self._cached_folder(landmark, self.revision) != folder:
            hf_hub_download(self.repo, landmark, revision=self.revision)
        return folder

    def _fetch_weights(self, folder: Path, commit: str) -> None:
        if sizes := self._sizes([WEIGHTS_FILE], commit):
            self._download(sizes, commit)
        elif sizes := self._sizes([INDEX_FILE], commit):
            self._download(sizes, commit)
            shards = read_shard_names(folder / INDEX_FILE)
            sizes = self._sizes(shards, commit)
            if missing := [shard for shard in shards if shard not in sizes]:
                raise InputError(f"lacks {missing[0]}, which its index names. Try another revision.", self.name)
            self._download(sizes, commit)
        elif self._sizes(PICKLE_FILES, commit):
            raise InputError(PICKLE_ONLY, self.name)
        else:
            raise InputError(f"has no {WEIGHTS_FILE} on the hub. Choose a model with safetensors.", self.name)

    def _metadata(self, file: str, revision: str | None) -> Any:
        """Asks once, where a download would go on retrying with no network."""
        from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url

        url = hf_hub_url(self.repo, file, revision=revision)
        return get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT)

    def _resolve(self) -> tuple[str, str]:
        """A file that is there, and the commit from which all files must come."""
        for landmark in self.landmarks:
            try:
                commit = self._metadata(landmark, self.revision).commit_hash
            except Exception as error:
                if _status(error) != 404 or landmark == self.landmarks[-1]:
                    raise
            else:
                break
        if not commit:
            raise ConnectionError("what answers there is not a model hub")
        return landmark, commit

    def _sizes(self, files: Sequence[str], commit: str) -> dict[str, int | None]:
        """The files that exist, each with its bytes to download, or None if the cache has it."""

        def look_up(file: str) -> dict[str, int | None]:
            if self._cached_folder(file, commit):
                return {file: None}
            try:
                return {file: self._metadata(file, commit).size or 0}
            except Exception as error:
                if _status(error) != 404:
                    raise
                return {}

        with ThreadPoolExecutor(8) as pool:
            return {file: size for found in pool.map(look_up, files) for file, size in found.items()}

    def _download(self, sizes: dict[str, int | None], commit: str) -> None:
        from huggingface_hub import hf_hub_download

        wanted = {file: size for file, size in sizes.items() if size is not None}
        if not wanted:
            return
        total, done = sum(wanted.values()), 0

        def advance(count: int = 0, finished: bool = False) -> None:
            nonlocal done
            done = min(done + count, total)
            events.emit(events.Progress(f"downloading {self.name}", done, total, "bytes", finished=finished))

        bar: Any = type("Bar", (_SilentBar,), {"update": staticmethod(advance)})
        advance()
        for file in wanted:
            hf_hub_download(self.repo, file, revision=commit, tqdm_class=bar)
        advance(total, finished=True)

    def _cached_folder(self, file: str, revision: str | None) -> Path | None:
        from huggingface_hub import try_to_load_from_cache

        path = try_to_load_from_cache(self.repo, file, revision=revision)
        return Path(path).parent if isinstance(path, str) else None

    def cached(self) -> Path | None:
        """The copy in the cache, if it is whole."""
        try:
            folder = next(filter(None, (self._cached_folder(f, self.revision) for f in self.landmarks)), None)
        except ValueError:  # not a name that the hub allows
            return None
        if folder is None or not self.weights or (folder / WEIGHTS_FILE).is_file():
            return folder
        shards = read_shard_names(folder / INDEX_FILE) if (folder / INDEX_FILE).is_file() else [WEIGHTS_FILE]
        return folder if all((folder / shard).is_file() for shard in shards) else None

    def explain(self, error: Exception) -> LmcliError:
        from huggingface_hub import constants, errors

        if isinstance(error, errors.GatedRepoError):
            cause = (
                f"is gated. Accept its terms at {constants.ENDPOINT}/{self.repo}, "
                "and set HF_TOKEN to a token of that account."
            )
        elif isinstance(error, errors.RevisionNotFoundError):
            cause = f"has no revision {self.revision or 'main'!r}. Name a branch, a tag or a commit after the @."
        elif isinstance(error, errors.RemoteEntryNotFoundError):
            kind = "model" if self.weights else "tokenizer"
            cause = f"is on the hub, but has no {self.landmarks[0]}. Name a {kind} in transformers' format."
        elif _status(error) in (401, 403, 404) or isinstance(error, errors.HFValidationError):
            unknown = "model or revision" if self.revision else "model"
            cause = (
                f"is no folder here, and the hub has no such {unknown}. "
                "Check the spelling; a private model needs a valid HF_TOKEN."
            )
        else:
            way_out = "Unset it" if constants.HF_HUB_OFFLINE else "Try again once that is mended"
            return LmcliError(
                f"is no folder here and is not in the cache, and {_failure(error)}. {way_out}, or name a local folder.",
                self.name,
            )
        return InputError(cause, self.name)


class _SilentBar:
    """Stands in for the client's tqdm bar: a subclass hears `update`, and every other call does nothing."""

    total = n = 0

    def __init__(self, **options: Any):
        """The total is known beforehand, over all files."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        """Leaves an error to go on its way."""

    def update_transfer(self, count: int) -> None:
        """With this on the class, a Xet download opens no second bar that would count its bytes again."""

    def __getattr__(self, name: str) -> Callable[..., None]:
        return lambda *arguments, **options: None
