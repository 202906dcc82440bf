"""The one place where bytes become lines of text."""

import codecs
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path

from lmcli import events
from lmcli.data.files.encodings import UNDECODED, WESTERN, detect_encoding, is_wide
from lmcli.data.files.names import is_pipe, source_name
from lmcli.data.files.opening import binary_format, read_chunks
from lmcli.errors import InputError

MAX_LINE_CHARACTERS = 1 << 28
_SAMPLE_BYTES = 1 << 17
_SIGN_OF_MIXING = {"UTF-8": UNDECODED, WESTERN: re.compile("[ÂÃ][\xa0-\xbf]|â€")}
_NOT_TEXT = {
    rb"\xd0\xcf\x11\xe0": "is an old Excel or Word file, or has a password. Save it as .xlsx, CSV or plain text.",
    rb"%PDF-": "is a PDF. Extract its text first.",
    rb"(?s).{257}ustar[\0 ]": "is a tar archive. Unpack it, and name a file or the folder.",
}

# Marks undecodable bytes instead of raising, so that the error can name their line.
codecs.register_error("lmcli-mark", lambda error: ("\udcff", getattr(error, "end", 0)))


def read_lines(
    path: str | Path,
    encoding: str | None = None,
    found: Callable[[str], None] | None = None,
    for_damaged: Callable[[str], str] | None = None,
    ranges: Sequence[tuple[int, int]] = (),
) -> Iterator[str]:
    """Stream the lines of a file, or of stdin for `-`, each with its ending (if any) turned into `\\n`.

    `found` hears of a detected encoding other than UTF-8, which is otherwise reported. `for_damaged` gives what
    to yield for a line that is not text, in place of an error; only UTF-16 and UTF-32 are then detected.
    """
    source, chunks = source_name(path), read_chunks(path, ranges)
    head = next(chunks, b"")
    if kind := binary_format(head):
        raise InputError(f"is not text. If it is {kind.title()} data, pass --input-format {kind}.", source)
    for start, cause in _NOT_TEXT.items():
        if re.match(start, head):
            raise InputError(cause, source)
    taken = encoding or "UTF-8"
    try:
        "\n".encode(taken)
    except (LookupError, ValueError):
        raise InputError(f"'{encoding}' is no text encoding. Give --encoding a name such as cp1252.") from None

    def decoded(chunk: bytes) -> Iterator[str]:
        nonlocal taken
        if encoding is None and (is_wide(head) or not for_damaged):
            # ASCII reads the same in the other candidates, so the choice waits for the first byte beyond it.
            while chunk and chunk.isascii() and not is_wide(head):
                yield chunk.decode()
                chunk = next(chunks, b"")
            chunk = _sample(chunk, chunks, is_pipe(path))
            if (taken := detect_encoding(chunk, is_whole=len(chunk) < _SAMPLE_BYTES)) != "UTF-8":
                (found or (lambda name: events.note(f"{source}: read as {name}; --encoding names another.")))(taken)
        yield from codecs.iterdecode(chain([chunk], chunks), taken, "lmcli-mark")

    try:
        for number, line in enumerate(_split_lines(decoded(head), source), 1):
            if for_damaged and ("\0" in line or "\udcff" in line):
                line = for_damaged(UNDECODED.sub("\ufffd", line))
            if "\0" in line:
                cause = "holds binary data (a NUL). If it is text, remove that, or name its --encoding."
                raise InputError(cause, source, number)
            if not line.isascii():
                if encoding is None and taken in _SIGN_OF_MIXING and _SIGN_OF_MIXING[taken].search(line):
                    cause = "mixes UTF-8 with bytes of another encoding. Mend this line, or name one --encoding."
                    raise InputError(cause, source, number)
                if (encoding or taken != "UTF-8") and UNDECODED.search(line):
                    raise InputError(f"is not valid {taken.lower()}. Name the right --encoding.", source, number)
                line = line.lstrip("\ufeff")  # any line may start with a byte-order mark, since files get concatenated
            if line:
                yield line
    except UnicodeError as error:  # codecs that ignore the error handler, as UTF-16 with no mark does
        raise InputError(f"is not valid {taken} ({error}). Name the right --encoding.", source) from error


def _sample(start: bytes, chunks: Iterator[bytes], is_live: bool) -> bytes:
    """Enough to tell an encoding by. A pipe is waited for only in the middle of a character."""
    while len(start) < _SAMPLE_BYTES and not (is_live and start[-1:].isascii()) and (more := next(chunks, b"")):
        start += more
    return start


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
