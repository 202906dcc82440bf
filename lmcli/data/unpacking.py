"""A file's bytes, decompressed as they are read, and what kind of file they make."""

import bz2
import gzip
import io
import lzma
import sys
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import IO, Any

from lmcli.errors import InputError

STDIN = "-"
COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zip")
# Text shrinks to a third or a tenth. Any ratio passes below the allowance.
MAX_EXPANSION = 300
EXPANSION_ALLOWANCE = 64 << 20
_CHUNK_BYTES = 1 << 16
_ZIP = b"PK\x03\x04"


def _open_zstd(file: Any) -> Any:
    import pyarrow

    return pyarrow.CompressedInputStream(file, "zstd")


_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\xfd7zXZ\x00": lzma.open,
    b"\x28\xb5\x2f\xfd": _open_zstd,
    **{b"BZh%d%s" % (level, block): bz2.open for level in range(1, 10) for block in (b"1AY&", b"\x17rE8")},
}
_BINARY_FORMATS = {_ZIP: "excel", b"PAR1\x15": "parquet", b"ARROW1\0\0": "arrow", b"\xff\xff\xff\xff": "arrow"}


def source_name(path: str | Path) -> str:
    """What messages call the input."""
    return "stdin" if str(path) == STDIN else str(path)


def by_prefix(table: dict[bytes, Any], head: bytes) -> Any:
    return next((value for prefix, value in table.items() if head.startswith(prefix)), None)


def read_chunks(path: str | Path) -> Iterator[bytes]:
    """The content as it arrives. The first chunk is long enough to tell magic bytes, or is a whole line."""
    source = source_name(path)
    try:
        with ExitStack() as stack:
            file = _open(path, stack)
            head, chunks = _with_head(_chunks(file))
            if head.startswith(_ZIP) and str(path) != STDIN and file.seekable():
                _, chunks = _with_head(_unzipped(stack.enter_context(Path(path).open("rb"))))
            elif decompress := by_prefix(_DECOMPRESSORS, head):
                packed = _ChunkFile(chunks)
                _, chunks = _with_head(_bounded(_chunks(stack.enter_context(decompress(packed))), packed))
            yield from chunks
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


def binary_format(head: bytes) -> str | None:
    return by_prefix(_BINARY_FORMATS, head)


def open_binary(path: str | Path) -> IO[bytes]:
    """For formats that are read out of order: the file itself, or its content in memory if it is piped or packed."""
    if str(path) != STDIN and Path(path).is_file():
        head = next(read_chunks(path))
        file = Path(path).open("rb")  # noqa: SIM115 (the caller closes it)
        if file.peek(1024)[:1024] == head[:1024]:
            return file
        file.close()
    return io.BytesIO(b"".join(read_chunks(path)))


def check_expansion(unpacked_size: int, packed_size: int) -> None:
    if unpacked_size > max(EXPANSION_ALLOWANCE, MAX_EXPANSION * packed_size):
        raise InputError(
            f"unpacks to over {MAX_EXPANSION} times its size, which text does not. If it is sound, unpack it first."
        )


def _open(path: str | Path, stack: ExitStack) -> Any:
    if str(path) != STDIN:
        return stack.enter_context(Path(path).open("rb", buffering=0))
    if sys.stdin is None:
        raise InputError("is closed. Name a file instead.")
    try:
        # Not sys.stdin.buffer: a daemon thread that holds its lock at exit aborts the interpreter.
        return io.FileIO(sys.stdin.fileno(), closefd=False)
    except io.UnsupportedOperation:  # replaced by a stream in memory
        return sys.stdin.buffer


def _chunks(file: Any) -> Iterator[bytes]:
    """Whatever has arrived, without waiting for a full buffer."""
    read = getattr(file, "read1", file.read)
    while chunk := read(_CHUNK_BYTES):
        yield chunk


class _ChunkFile(io.RawIOBase):
    """Chunks as the file object that the decompressors want."""

    def __init__(self, chunks: Iterator[bytes]):
        self._chunks = chunks
        self._rest = b""
        self.taken = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or next(self._chunks, b"")
        size = min(len(buffer), len(self._rest))
        buffer[:size], self._rest = self._rest[:size], self._rest[size:]
        self.taken += size
        return size


def _bounded(chunks: Iterator[bytes], packed: _ChunkFile) -> Iterator[bytes]:
    """While the ratio is suspect, chunks are held back, so that a refusal need not wait for them to be parsed."""
    held: list[bytes] = []
    size = 0
    for chunk in chunks:
        size += len(chunk)
        check_expansion(size, packed.taken)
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
        check_expansion(sum(item.file_size for item in members), sum(item.compress_size for item in members))
        if any(item.filename.startswith("xl/") for item in members):
            file.seek(0)
            yield from _chunks(file)
            return
        members = [item for item in members if not Path(item.filename).name.startswith(".")]
        if len(members) != 1:
            raise InputError(f"is an archive of {len(members)} files. Unpack it, and name a file or the folder.")
        yield from _chunks(archive.open(members[0]))
    except (RuntimeError, ValueError) as error:
        raise InputError("is a zip archive with a password or of an unknown kind. Unpack it first.") from error


def _with_head(chunks: Iterator[bytes]) -> tuple[bytes, Iterator[bytes]]:
    head = b""
    for chunk in chunks:
        head += chunk
        if len(head) >= 16 or b"\n" in head:
            break
    return head, chain([head], chunks)
