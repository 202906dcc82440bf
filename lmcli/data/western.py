"""A file that is not UTF-8 and names no encoding: Windows-1252, unless its bytes speak against that."""

import re
from collections import Counter
from collections.abc import Callable

from lmcli.errors import InputError

UNDECODED = re.compile("[\ud800-\udfff]")
# What other encodings turn into when they are read as Windows-1252.
_NOT_WESTERN = re.compile(
    r"\ufffd"  # a byte that it leaves undefined
    r"|[^\x00-\x7f\xa0“”‘’«»…–—•]{4}|[ƒ‚][^\x00-\x7f]|[À-ÿ][¡-¿][À-ÿ]"  # Cyrillic, Greek, CJK
    r"|[a-z][¡¢£¤¥¦§¨¯±¶¸¹³¼¾¿ƒ‚„†‡ˆ‰Ÿ][a-z]"  # Central European
)
_PUNCTUATION = "“”„‘’«»…–—•€£°§©®\xa0"
_WESTERN_ALPHABETS = (
    *("àâæçéèêëîïôœùûü", "äöüßé", "áéíóúñü¿¡ºªàèòçï", "áàâãçéêíóôõúºª", "àèéìòù"),
    *("åäöæøé", "áðéíóúýþæöø", "äöõüšž"),
)
_RELATIVES = (
    *(("cp1250", letters) for letters in ("áäčďéěíĺľňóôřšťúůýž", "ąćęłńóśźż", "áéíóöőúüű", "ăâîşţ", "čćđšž")),
    ("cp1254", "çğıİöşüâîû"),
    ("cp1257", "ąčęėįšųūžāēģīķļņ"),
    *((encoding, "àâäáãåçéèêëîïíñôöóøœùûüúß") for encoding in ("mac_roman", "cp850")),
)
_ENOUGH_BYTES = 400
_ASCII = bytes(range(128))


def _written(letters: str, encoding: str) -> set[int]:
    return set((letters + letters.upper() + _PUNCTUATION).encode(encoding, "ignore"))


def _likelier_encoding(counts: Counter[int]) -> str | None:
    """A relative in which the bytes beyond ASCII are one language's letters, as they are not in Windows-1252."""
    best = max(sum(counts[byte] for byte in _written(letters, "cp1252")) for letters in _WESTERN_ALPHABETS)
    found = None
    for encoding, letters in _RELATIVES:
        fitting = _written(letters, encoding) & counts.keys()
        differing = [b for b in fitting if bytes([b]).decode(encoding) != bytes([b]).decode("cp1252", "replace")]
        count = sum(counts[byte] for byte in fitting)
        if count > best and count >= 0.95 * counts.total() and sum(counts[byte] for byte in differing) > 1:
            best, found = count, encoding
    return found


class WesternFallback:
    """Settles an unmarked file as UTF-8 or Windows-1252 at its first line beyond ASCII, for good."""

    def __init__(self, source: str, found: Callable[[str], None]):
        self._source, self._found = source, found
        self._is_utf8: bool | None = None
        self._counts: Counter[int] = Counter()
        self._first_line = 0

    def settle(self, line: str, number: int) -> str:
        is_utf8 = not UNDECODED.search(line)
        if self._is_utf8 not in (None, is_utf8):
            raise self._mixed(number)
        if not is_utf8:
            raw = line.encode(errors="surrogateescape")
            if _NOT_WESTERN.search(western := raw.decode("cp1252", "replace")):
                likely = _likelier_encoding(self._counts + Counter(raw.translate(None, _ASCII))) or "cp1251"
                cause = f"is neither UTF-8 nor Windows-1252 text. Name its --encoding, such as {likely}."
                raise InputError(cause, self._source, number)
            # French or German text can form a valid UTF-8 pair by chance, but not these.
            if re.search("[\xa0-\xff\u2000-\u20ff]", line):
                raise self._mixed(number)
            if self._is_utf8 is None:
                self._found("Windows-1252")
                self._first_line = number
            if self._counts.total() < _ENOUGH_BYTES:
                self._counts.update(raw.translate(None, _ASCII))
                if self._counts.total() >= _ENOUGH_BYTES:
                    self.confirm()
            line = western
        self._is_utf8 = is_utf8
        return line

    def confirm(self) -> None:
        """One line is too little to tell a close relative by, so this comes after many, or at the end."""
        if self._counts and (likely := _likelier_encoding(self._counts)):
            cause = f"is not UTF-8, and reads better as {likely} than as cp1252. Name one of them with --encoding."
            raise InputError(cause, self._source, self._first_line)

    def _mixed(self, number: int) -> InputError:
        cause = "mixes UTF-8 with bytes of another encoding. Mend this line, or name one --encoding."
        return InputError(cause, self._source, number)
