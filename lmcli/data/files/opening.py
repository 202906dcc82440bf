"""The one place where an input is opened: its bytes, unpacked as they are read, within a limit."""

import bz2
import gzip
import io
import lzma
import re
import sys
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from pathlib import Path
from typing import IO, Any

from lmcli.data.files.names import STDIN, file_and_part, is_pipe, source_name
from lmcli.errors import InputError

# Text shrinks to a third or a tenth. Any ratio passes below the allowance.
MAX_EXPANSION = 300
EXPANSION_ALLOWANCE = 64 << 20
_CHUNK_BYTES = _BUFFER_BYTES = 1 << 16
_ZIP = b"PK\x03\x04"
_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"\xfd7zXZ\x00": lzma.open,
    rb"BZh[1-9](1AY&|\x17rE8)": bz2.open,
    rb"\x28\xb5\x2f\xfd": lambda file: import_module("pyarrow").CompressedInputStream(file, "zstd"),
}
_BINARY_FORMATS = {_ZIP: "excel", b"PAR1\x15": "parquet", b"ARROW1\0\0": "arrow", b"\xff\xff\xff\xff": "arrow"}


def binary_format(head: bytes) -> str | None:
    return next((kind for start, kind in _BINARY_FORMATS.items() if head.startswith(start)), None)


def read_chunks(path: str | Path, ranges: Sequence[tuple[int, int]] = ()) -> Iterator[bytes]:
    """The content as it arrives, without waiting for a full buffer; or `ranges` of a file's bytes, as they are."""
    source = source_name(path)
    try:
        with _open(path) as file:
            head = file.peek(16)
            if ranges:
                for start, end in ranges:
                    file.seek(start)
                    yield from (file.read(min(_CHUNK_BYTES, end - at)) for at in range(start, end, _CHUNK_BYTES))
            elif head.startswith(_ZIP) and not is_pipe(path):
                yield from _unzipped(file)
            elif decompress := next((_DECOMPRESSORS[start] for start in _DECOMPRESSORS if re.match(start, head)), None):
                yield from _bounded(_chunks(decompress(packed := _Counting(file))), packed)
            else:
                yield from _chunks(file)
    except InputError as error:
        raise InputError(error.cause, source) from None
    except FileNotFoundError:
        raise InputError("no such file. Check the name and the current folder.", source) from None
    except IsADirectoryError:
        raise InputError("is a folder, and a file is needed here. Name a file in it.", source) from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, UnicodeError) as error:
        if reason := getattr(error, "strerror", None):
            raise InputError(f"cannot be read: {reason}.", source) from error
        raise InputError("the archive is damaged or cut short. Copy or compress it again.", source) from error


def first_bytes(path: str | Path) -> bytes:
    return next(read_chunks(path), b"")


def open_binary(path: str | Path) -> IO[bytes]:
    """For formats that are read out of order: the file itself, or its content in memory if it is piped or packed."""
    if str(path) != STDIN and Path(path).is_file():
        head = first_bytes(path)
        file = Path(path).open("rb")  # noqa: SIM115 (the caller closes it)
        if file.peek(1024)[:1024] == head[:1024]:
            return file
        file.close()
    return io.BytesIO(b"".join(read_chunks(path)))


def _open(path: str | Path) -> AbstractContextManager[Any]:
    if str(path) != STDIN:
        return file_and_part(path)[0].open("rb", _BUFFER_BYTES)
    if sys.stdin is None:
        raise InputError("is closed. Name a file instead.")
    try:
        # Not sys.stdin.buffer: a daemon thread that holds its lock at exit aborts the interpreter.
        return open(sys.stdin.fileno(), "rb", _BUFFER_BYTES, closefd=False)
    except io.UnsupportedOperation:  # replaced by a stream in memory
        return nullcontext(io.BufferedReader(_Counting(sys.stdin.buffer), _BUFFER_BYTES))


def _chunks(file: Any) -> Iterator[bytes]:
    return iter(lambda: file.read1(_CHUNK_BYTES), b"")


class _Counting(io.RawIOBase):
    """A pipe cannot tell its position."""

    def __init__(self, file: Any):
        self._file, self.taken = file, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        size = len(data := self._file.read1(len(buffer)))
        buffer[:size] = data
        self.taken += size
        return size


def _check_expansion(unpacked_size: int, packed_size: int) -> None:
    if unpacked_size > max(EXPANSION_ALLOWANCE, MAX_EXPANSION * packed_size):
        raise InputError(
            f"unpacks to over {MAX_EXPANSION} times its size, which text does not. If it is sound, unpack it first."
        )


def _bounded(chunks: Iterator[bytes], packed: _Counting) -> Iterator[bytes]:
    """While the ratio is suspect, chunks are held back, so that a refusal need not wait for them to be parsed."""
    held: list[bytes] = []
    size = 0
    for chunk in chunks:
        _check_expansion(size := size + len(chunk), packed.taken)
        held.append(chunk)
        if size <= MAX_EXPANSION * packed.taken:
            yield from held
            held = []
    yield from held


def _unzipped(file: IO[bytes]) -> Iterator[bytes]:
    """The one file in a zip archive. A workbook is such an archive too, and stays as it is."""
    try:
        archive = zipfile.ZipFile(file)
        members = [item for item in archive.infolist() if not item.is_dir()]
        _check_expansion(sum(item.file_size for item in members), sum(item.compress_size for item in members))
        if any(item.filename.startswith("xl/") for item in members):
            file.seek(0)
            return _chunks(file)
        members = [item for item in members if not Path(item.filename).name.startswith(".")]
        if len(members) != 1:
            raise InputError(f"is an archive of {len(members)} files. Unpack it, and name a file or the folder.")
        return _chunks(archive.open(members[0]))
    except (RuntimeError, ValueError) as error:
        raise InputError("is a zip archive with a password or of an unknown kind. Unpack it first.") from error
