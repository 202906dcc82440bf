"""A corpus tokenized once: a folder of shards, found in the cache, made there, or named by the user."""

import fcntl
import hashlib
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from lmcli import events
from lmcli.data.corpora.corpus import Corpus, CorpusOptions
from lmcli.data.files.names import file_and_part
from lmcli.data.shards.encoding import encode_corpus, report_unknown_rate
from lmcli.data.shards.files import ShardFiles
from lmcli.data.shards.split import split_streams, whole_stream
from lmcli.data.shards.stream import TokenStream
from lmcli.data.tokenizer import Tokenizer
from lmcli.errors import InputError
from lmcli.store.atomic import PARTIAL_SUFFIX, remove, writing
from lmcli.store.manifest import MANIFEST_FILE, Manifest, read_finished_manifest
from lmcli.store.workspace import writing_in_cache

# Raise it when the same corpus would give other ids or marks, so that cached shards are made again.
_CACHE_VERSION = 1


@dataclass(frozen=True)
class Shards:
    sources: list[str]  # `open_shards` on these gives the same shards
    hashes: dict[str, str]
    documents_rule: str
    fingerprint: str  # of the tokenizer and the ids
    files: ShardFiles

    def stream(self) -> TokenStream:
        return whole_stream(self.files)

    def split(self) -> tuple[TokenStream, TokenStream | None]:
        """The training and held-out streams; no held-out one if the corpus is too small to spare it."""
        return split_streams(self.files)


def open_shards(
    sources: Sequence[str | Path],
    tokenizer: Tokenizer,
    options: CorpusOptions,
    cache: Path,
    *,
    sentences: bool = False,
) -> Shards:
    for source in sources:
        if (Path(source) / MANIFEST_FILE).is_file():
            if len(sources) > 1:
                raise InputError("shards cannot be mixed with other sources. Tokenize all in one go.", source)
            return _open_folder(Path(source), tokenizer, sentences)
    corpus = Corpus.open(sources, options, cache)
    marked, unmarked = (cache / "shards" / _cache_key(corpus, tokenizer, flag) for flag in (True, False))
    folder = marked if sentences or marked.is_dir() else unmarked
    shards = _cached(folder, tokenizer, sentences)
    if shards is None:
        with writing_in_cache(folder.parent):
            lock = folder.with_name(f".{folder.name}.lock").open("w")
        with lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            # Whoever held the lock before may have done the work.
            if (shards := _cached(folder, tokenizer, sentences)) is None:
                _write_to_cache(corpus, tokenizer, folder, sentences=folder == marked)
                shards = _open_folder(folder, tokenizer, sentences)
    return replace(shards, sources=corpus.sources, hashes=corpus.hashes)


def shards_manifest(corpus: Corpus, tokenizer: Tokenizer, sentences: bool, hashed: bool = True) -> Manifest:
    """Unless `hashed`, the inputs are only named, and the caller fills in their hashes."""
    settings = {
        "corpus": corpus.sources,
        "corpus_options": asdict(corpus.options),
        "documents_rule": corpus.documents_rule,
        "tokenizer_fingerprint": tokenizer.fingerprint,
        "separator_id": tokenizer.separator_id,
        "sentences": sentences,
    }
    return Manifest("shards", settings, corpus.hashes if hashed else {str(file.path): "" for file in corpus.files})


def write_shards(corpus: Corpus, tokenizer: Tokenizer, folder: Path, manifest: Manifest) -> dict[str, Any]:
    """Fill `folder`, list its shards in `manifest`, and return the result, for the caller to finish with."""
    tokenizer.save(folder)
    result = encode_corpus(corpus, tokenizer, folder, manifest.settings["sentences"])
    manifest.settings["shards"] = result.pop("shards")
    return result


def _cache_key(corpus: Corpus, tokenizer: Tokenizer, sentences: bool) -> str:
    files = [
        (file.sha256, file.rule, file.input_format, *filter(None, [file.margin, file_and_part(file.path)[1]]))
        for file in corpus.files
    ]
    options = corpus.options
    reading = options.encoding, options.text_columns, options.sheet, *filter(None, [options.separator])
    deciding = _CACHE_VERSION, files, reading, tokenizer.fingerprint, tokenizer.separator_id, sentences
    return hashlib.sha256(json.dumps(deciding).encode()).hexdigest()[:24]


def _cached(folder: Path, tokenizer: Tokenizer, sentences: bool) -> Shards | None:
    try:
        return _open_folder(folder, tokenizer, sentences)
    except InputError:  # absent or damaged: either way it is made again
        return None


def _write_to_cache(corpus: Corpus, tokenizer: Tokenizer, folder: Path, sentences: bool) -> None:
    if folder.exists():
        events.warn(f"The cached shards in {folder} are damaged, and are being made again.")
    for leftover in (folder, *folder.parent.glob(f".{folder.name}.*{PARTIAL_SUFFIX}")):
        remove(leftover)
    with writing(folder) as aside:
        manifest = shards_manifest(corpus, tokenizer, sentences)
        manifest.result = write_shards(corpus, tokenizer, aside, manifest)
        manifest.finished = True
        manifest.write(aside)


def _open_folder(folder: Path, tokenizer: Tokenizer, sentences: bool) -> Shards:
    manifest = read_finished_manifest(folder)
    if manifest is None or manifest.kind != "shards":
        raise InputError("holds no token shards. Name a corpus, or a folder from `lmcli tokenize -o`.", folder)
    settings, result = manifest.settings, manifest.result
    try:
        # Another version of `tokenizers` may serialise the same tokenizer differently, so ask the copy too.
        if settings["separator_id"] != tokenizer.separator_id or (
            settings["tokenizer_fingerprint"] != tokenizer.fingerprint
            and Tokenizer.load(folder).fingerprint != tokenizer.fingerprint
        ):
            raise InputError(
                "these shards were made with another tokenizer. "
                "Give this folder as --tokenizer, or tokenize the corpus again.",
                folder,
            )
        if sentences and not settings["sentences"]:
            raise InputError("these shards mark no sentences. Make them with `lmcli tokenize -o`.", folder)
        files = ShardFiles(folder, settings["shards"])
        if (files.token_count, files.document_count) != (result["tokens"], result["documents"]):
            raise KeyError("shards")
        source, fingerprint = str(folder.absolute()), result["fingerprint"]
        shards = Shards([source], {source: fingerprint}, settings["documents_rule"], fingerprint, files)
        report_unknown_rate(result["unknown_rate"])
    except (KeyError, TypeError) as error:
        cause = f"is damaged: an entry is missing or wrong ({error}). Tokenize the corpus again."
        raise InputError(cause, folder / MANIFEST_FILE) from error
    return shards
