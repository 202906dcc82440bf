"""Where a command's records go, and the account of them: kept + rejected = read."""

import bz2
import gzip
import lzma
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any, Self, cast

from lmcli import events
from lmcli.corpus.workers import BlockResult
from lmcli.data.files.names import COMPRESSED_SUFFIXES, files_of_parts
from lmcli.errors import InputError
from lmcli.results import CorpusResult
from lmcli.store.single_file import Names, OutputFile
from lmcli.store.workspace import writing_in_cache

_COMPRESSORS: dict[str, Callable[[IO[bytes]], Any]] = {
    ".gz": lambda file: gzip.GzipFile("", "wb", 6, file, mtime=0),
    ".bz2": lambda file: bz2.open(file, "wb"),  # noqa: SIM115 (the caller closes it)
    ".xz": lambda file: lzma.open(file, "wb"),  # noqa: SIM115
}
_JSONL_ENDINGS = tuple(name + packing for name in (".jsonl", ".ndjson") for packing in ("", *_COMPRESSORS))
_OTHER_FORMATS = (*COMPRESSED_SUFFIXES, ".csv", ".tsv", ".txt", ".parquet", ".arrow", ".xlsx")


def records_file(path: Path, overwrite: bool, flag: str, sources: list[str], consulted: Names) -> OutputFile:
    """Only what is kept may take a source's place, to work on a corpus where it lies."""
    if flag == "--rejects":  # in a source's folder, JSONL by this name is an earlier run's, and is not read
        consulted = [*consulted, *(name for name in sources if not Path(name).is_dir())]
    file = OutputFile(path, overwrite, [*consulted, *files_of_parts(sources)], flag, sources, _JSONL_ENDINGS)
    if path.suffix.lower() in _OTHER_FORMATS and path.suffix.lower() not in _COMPRESSORS:
        raise InputError(f"would hold JSONL. Give {flag} a name that ends in .jsonl, or in .jsonl.gz.", path)
    return file


def scratch_file(cache: Path) -> IO[bytes]:
    """Nameless, so that it is gone however the command ends. Not in /tmp, which may be memory."""
    with writing_in_cache(cache):
        return tempfile.TemporaryFile(dir=cache)


def _by_count(counts: Counter[str]) -> dict[str, int]:
    return dict(sorted((+counts).items(), key=lambda item: (-item[1], item[0])))


def _spelled(counts: dict[str, int]) -> str:
    return ", ".join(f"{name} {count:,}" for name, count in counts.items())


class Outputs(ExitStack):
    """Files appear, whole, when the block of `writing` ends well. With `folder`, each part is a file there."""

    def __init__(
        self,
        out: Path | IO[bytes] | None,
        folder: Path | None,
        rejects: Path | None,
        checked: Callable[[Path, str], OutputFile],
    ):
        super().__init__()
        self._out, self._folder, self._rejects, self._checked = out, folder, rejects, checked
        named = ((out, "-o"), (rejects, "--rejects"))
        self.named = {path: checked(path, flag) for path, flag in named if isinstance(path, Path)}
        self.places = out if isinstance(out, Path) else None, folder, rejects
        self._asides: dict[Path, Path] = {}
        self._files: dict[Path, IO[bytes]] = {}
        self.kept: Counter[str] = Counter()  # by part
        self.reasons: Counter[str] = Counter()
        self.noted: Counter[str] = Counter()

    @contextmanager
    def writing(self, by_others: bool = False) -> Iterator[Self]:
        """`by_others` says that other processes fill each file's `aside`."""
        with self:
            for path in self.named:
                self.aside(path) if by_others else self._file(path)
            yield self
            if isinstance(self._out, Path):
                self.named[self._out].check_count(self.kept.total())

    def aside(self, path: Path) -> Path:
        """Where an output lies until it is whole."""
        if path not in self._asides:
            target = self.named.get(path) or self._checked(path, "--split-into")
            self._asides[path] = self.enter_context(target.writing())
        return self._asides[path]

    def _file(self, path: Path) -> IO[bytes]:
        if path not in self._files:
            file = self.enter_context(self.aside(path).open("wb"))
            compress = _COMPRESSORS.get(path.suffix.lower())
            self._files[path] = self.enter_context(compress(file)) if compress else file
        return self._files[path]

    def write(self, lines: bytes, part: str = "") -> None:
        out = self._folder / f"{part}.jsonl" if self._folder else self._out
        assert out is not None
        file = self._file(out) if isinstance(out, Path) else out
        file.write(lines)
        if file is out:
            file.flush()

    def take_rejects(self, sifted: BlockResult) -> None:
        self.reasons.update(sifted.facts["reasons"])
        self.noted.update(sifted.facts["noted"])
        if self._rejects is not None:
            self._file(self._rejects).write(sifted.parts[0])

    def take(self, sifted: BlockResult) -> None:
        self.take_rejects(sifted)
        self.kept.update(sifted.facts["kept"])
        for part, lines in zip(sifted.facts["kept"], sifted.parts[1:], strict=True):
            self.write(lines, part)

    def account(self, command: str, noted_as: str | None = None, written: int | None = None) -> CorpusResult:
        """Say what became of the records, and return the result line."""
        kept, rejected, reasons = self.kept.total(), self.reasons.total(), _by_count(self.reasons)
        noted = {noted_as: _by_count(self.noted)} if noted_as else {}
        events.note(
            f"{command}: read {kept + rejected:,}, kept {kept:,}, rejected {rejected:,}"
            + f" ({_spelled(reasons)})" * bool(reasons)
            + "".join(f"; {name}: {_spelled(counts)}" for name, counts in noted.items() if counts)
            + (f"; wrote {written:,}." if written is not None else ".")
        )
        if not kept:
            events.warn(f"{command} kept nothing." + " --rejects FILE shows why." * (self._rejects is None))
        place = self._folder or self._out
        account = {
            "kind": "records",
            "path": str(place) if isinstance(place, Path) else None,
            "records": kept if written is None else written,
            "read": kept + rejected,
            "kept": kept,
            "rejected": rejected,
            "reasons": reasons,
            **noted,
        }
        return cast(CorpusResult, account)
