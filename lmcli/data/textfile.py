"""The one place where bytes become lines of text: compression, encoding and line endings."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import Any

from lmcli import events
from lmcli.errors import InputError

STDIN = "-"
HUB_PREFIX = "hf:"
MAX_LINE_CHARACTERS = 1 << 28
_CHUNK_BYTES = 1 << 16

_COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz")
_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\xfd7zXZ\x00": lzma.open,
    **{b"BZh%d%s" % (level, block): bz2.open for level in range(1, 10) for block in (b"1AY&", b"\x17rE8")},
}
_NOT_TEXT = {
    b"PK\x03\x04": "is a zip archive or an Excel workbook. Unpack it, or save the sheet as CSV.",
    b"\xd0\xcf\x11\xe0": "is an Excel or Word file. Save it as CSV or plain text.",
    b"PAR1\x15": "is a Parquet file, which lmcli does not read. Export it as CSV or JSONL.",
    b"\x28\xb5\x2f\xfd": "is compressed with zstd. Unpack it first; gzip, bzip2 and xz are read as they are.",
    b"%PDF-": "is a PDF. Extract its text first.",
}
# UTF-32 comes first because its little-endian mark starts with UTF-16's.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}

_UNDECODED = re.compile("[\ud800-\udfff]")
# What other encodings turn into when they are read as Windows-1252.
_NOT_WESTERN = re.compile(
    r"\ufffd"  # a byte that it leaves undefined
    r"|[^\x00-\x7f\xa0“”‘’«»…–—•]{4}|[ƒ‚][^\x00-\x7f]|[À-ÿ][¡-¿][À-ÿ]"  # Cyrillic, Greek, CJK
    r"|[a-z][¡¢£¤¥¦§¨¯±¶¸¹³¼¾¿ƒ‚„†‡ˆ‰Ÿ][a-z]"  # Central European
)

# Marks undecodable bytes instead of raising, so that the error can name their line.
codecs.register_error("lmcli-mark", lambda error: ("\udcff", getattr(error, "end", 0)))


def source_name(path: str | Path) -> str:
    """What messages call the input."""
    return "stdin" if str(path) == STDIN else str(path)


def lasting_name(path: str | Path) -> str:
    """A name that finds the same input from any folder, for a run to store."""
    return str(path) if str(path).startswith(HUB_PREFIX) else str(Path(path).absolute())


def logical_suffix(path: str | Path) -> str:
    """The suffix that tells the format, in lower case: `.jsonl` for `a.jsonl.gz`."""
    name = Path(Path(path).name.lower())
    return Path(name.stem).suffix if name.suffix in _COMPRESSED_SUFFIXES else name.suffix


def read_lines(path: str | Path, encoding: str | None = None) -> Iterator[str]:
    """Stream the lines of a file, or of stdin for `-`, each with its ending (if any) turned into `\\n`."""
    source = source_name(path)
    try:
        with ExitStack() as stack:
            head, chunks = _with_head(_chunks(_open(path, stack)))
            if decompress := _by_prefix(_DECOMPRESSORS, head):
                head, chunks = _with_head(_chunks(stack.enter_context(decompress(_ChunkFile(chunks)))))
            if cause := _by_prefix(_NOT_TEXT, head):
                raise InputError(cause, source)
            yield from _decoded_lines(head, chunks, encoding, source)
    except FileNotFoundError:
        raise InputError("no such file. Check the name and the current folder.", source) from None
    except IsADirectoryError:
        raise InputError("is a folder, and a file is needed here. Name a file in it.", source) from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        if reason := getattr(error, "strerror", None):
            raise InputError(f"cannot be read: {reason}.", source) from error
        raise InputError("the archive is damaged or cut short. Copy or compress it again.", source) from error


def _open(path: str | Path, stack: ExitStack) -> Any:
    if str(path) != STDIN:
        return stack.enter_context(Path(path).open("rb", buffering=0))
    if sys.stdin is None:
        raise InputError("is closed. Name a file instead.", "stdin")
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

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or next(self._chunks, b"")
        size = min(len(buffer), len(self._rest))
        buffer[:size], self._rest = self._rest[:size], self._rest[size:]
        return size


def _with_head(chunks: Iterator[bytes]) -> tuple[bytes, Iterator[bytes]]:
    """Enough of the start to tell magic bytes, or one whole line, and all the chunks again."""
    head = b""
    for chunk in chunks:
        head += chunk
        if len(head) >= 16 or b"\n" in head:
            break
    return head, chain([head], chunks)


def _by_prefix(table: dict[bytes, Any], head: bytes) -> Any:
    return next((value for prefix, value in table.items() if head.startswith(prefix)), None)


def _wide_encoding(head: bytes) -> str | None:
    if marked := _by_prefix(_BYTE_ORDER_MARKS, head):
        return str(marked)
    # Unmarked UTF-16 of mostly Latin text has a zero in every other byte.
    even, odd = head[0:512:2], head[1:512:2]
    for name, high, low in (("utf-16-le", odd, even), ("utf-16-be", even, odd)):
        if len(high) > 1 and high.count(0) > 0.6 * len(high) and not re.search(rb"[\x00-\x08].*[\x00-\x08]", low):
            return name
    return None


def _decoded_lines(head: bytes, chunks: Iterator[bytes], encoding: str | None, source: str) -> Iterator[str]:
    if encoding is None and (encoding := _wide_encoding(head)):
        events.note(f"{source}: read as {encoding.upper()}.")
    try:
        "\n".encode(encoding or "utf-8")
    except (LookupError, ValueError):
        raise InputError(f"'{encoding}' is no text encoding. Give --encoding a name such as cp1252.") from None
    decoder = codecs.getincrementaldecoder(encoding or "utf-8")("lmcli-mark" if encoding else "surrogateescape")
    fallback = _WesternFallback(source)
    try:
        for number, line in enumerate(_split_lines(_decode(chunks, decoder), source), 1):
            if "\0" in line:
                raise InputError("holds binary data, not text. If it is text, name its --encoding.", source, number)
            if line.isascii():
                yield line
                continue
            if encoding is None:
                line = fallback.settle(line, number)
            elif _UNDECODED.search(line):
                raise InputError(f"is not valid {encoding}. Name the right --encoding.", source, number)
            # Any line may start with a byte-order mark, since files get concatenated.
            if line := line.lstrip("\ufeff"):
                yield line
    except UnicodeError as error:  # codecs that ignore the error handler, as UTF-16 with no mark does
        raise InputError(f"is not valid {encoding} ({error}). Name the right --encoding.", source) from error


def _decode(chunks: Iterator[bytes], decoder: codecs.IncrementalDecoder) -> Iterator[str]:
    yield from map(decoder.decode, chunks)
    yield decoder.decode(b"", final=True)


def _split_lines(texts: Iterable[str], source: str) -> Iterator[str]:
    unfinished: list[str] = []
    length = count = 0
    after_return = False
    for text in filter(None, texts):
        # A line that ends in CR goes out at once; the LF that may follow it is dropped here.
        start = int(after_return and text[0] == "\n")
        after_return = text[-1] == "\r"
        *lines, rest = text[start:].replace("\r\n", "\n").replace("\r", "\n").split("\n")
        if lines:
            lines[0] = "".join([*unfinished, lines[0]])
            unfinished, length, count = [], 0, count + len(lines)
            for line in lines:
                yield line + "\n"
        unfinished.append(rest)
        length += len(rest)
        if length > MAX_LINE_CHARACTERS:
            raise InputError(f"is over {MAX_LINE_CHARACTERS:,} characters long. Split it.", source, count + 1)
    if length:
        yield "".join(unfinished)


class _WesternFallback:
    """Settles an unmarked file as UTF-8 or Windows-1252 at its first line beyond ASCII, for good."""

    def __init__(self, source: str):
        self._source = source
        self._is_utf8: bool | None = None

    def settle(self, line: str, number: int) -> str:
        is_utf8 = not _UNDECODED.search(line)
        if self._is_utf8 not in (None, is_utf8):
            raise self._mixed(number)
        if not is_utf8:
            raw = line.encode(errors="surrogateescape")
            if _NOT_WESTERN.search(western := raw.decode("cp1252", "replace")):
                raise InputError(
                    "is neither UTF-8 nor Windows-1252 text. Name its --encoding, such as cp1251.",
                    self._source,
                    number,
                )
            # French or German text can form a valid UTF-8 pair by chance, but not these.
            if re.search("[\xa0-\xff\u2000-\u20ff]", line):
                raise self._mixed(number)
            if self._is_utf8 is None:
                events.note(f"{self._source}: not UTF-8, so read as Windows-1252; --encoding names another.")
            line = western
        self._is_utf8 = is_utf8
        return line

    def _mixed(self, number: int) -> InputError:
        cause = "mixes UTF-8 with bytes of another encoding. Mend this line, or name one --encoding."
        return InputError(cause, self._source, number)
