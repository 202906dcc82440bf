"""Encoding that looks up the words it has met. The tokenizers library caches merges, but spends most of its time
normalising, splitting and aligning each occurrence anew."""

import re
from array import array
from bisect import bisect_right
from collections.abc import Iterable
from itertools import accumulate, chain, starmap
from typing import Any, NamedTuple

from lmcli.data.tokenizer import Tokenizer
from lmcli.data.tokenizer_training import WORD_PATTERN

# Up to the next space that follows something other than a blank: runs of blanks have tokens of their own.
_WORD = re.compile(r".[^ ]*(?:(?<=\s) [^ ]*)*", re.DOTALL)
_MOST_BYTES = 48_000_000
_ENTRY_BYTES = 160  # what Python adds to each
_ID_BYTES = array("I").itemsize


def _steps(part: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    return [] if part is None else part.get(key, [part])


def splits_at_spaces(definition: dict[str, Any]) -> bool:
    """Whether the ids of a text are sure to be those of its words, one after another."""
    if definition["model"].get("dropout") or not all(token["special"] for token in definition["added_tokens"]):
        return False
    normalisers = {step["type"] for step in _steps(definition["normalizer"], "normalizers")}
    normalisers -= {"NFC", "NFD", "Lowercase"}  # others can drop a character, and so join two runs of blanks
    match _steps(definition["pre_tokenizer"], "pretokenizers"):
        case [{"type": "BertPreTokenizer"}]:
            return normalisers <= {"BertNormalizer"}
        case [{"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}]:
            return not normalisers
        case [
            {"type": "Split", "behavior": "Isolated", "invert": False, "pattern": pattern},
            {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False},
        ]:
            return not normalisers and pattern == {"Regex": WORD_PATTERN}
    return False


class EncodedPiece(NamedTuple):
    ids: array
    found: list[int | None]  # the token at each character asked about; None where the tokenizer drops it


def encode_directly(tokenizer: Tokenizer, texts: list[str], characters: list[list[int]]) -> list[EncodedPiece]:
    encodings = tokenizer.encodings(texts, offsets=any(characters))
    return [
        EncodedPiece(array("I", encoding.ids), list(map(encoding.char_to_token, places)))
        for encoding, places in zip(encodings, characters, strict=True)
    ]


class WordCache:
    def __init__(self, tokenizer: Tokenizer):
        self._tokenizer = tokenizer
        self._ids: dict[str, bytes] = {}
        self._bytes = 0

    def _learn(self, words: Iterable[str]) -> None:
        if self._bytes > _MOST_BYTES:
            self._ids, self._bytes = {}, 0  # the frequent words are back after one batch
        new = list(set(words).difference(self._ids))
        for word, ids in zip(new, self._tokenizer.encode_ids(new), strict=True):
            self._ids[word] = array("I", ids).tobytes()
            self._bytes += _ENTRY_BYTES + 2 * len(word) + _ID_BYTES * len(ids)

    def _locate(self, words: list[str], characters: list[int]) -> list[tuple[str, int, int]]:
        """For each character: its word, its place in that word, and the number of tokens before the word."""
        if not characters:
            return []
        starts = [0, *accumulate(map(len, words))]
        sizes = [0, *accumulate(map(len, map(self._ids.__getitem__, words)))]
        owners = ((bisect_right(starts, place) - 1, place) for place in characters)
        return [(words[owner], place - starts[owner], sizes[owner] // _ID_BYTES) for owner, place in owners]

    def encode(self, texts: list[str], characters: list[list[int]]) -> list[EncodedPiece]:
        """The same as `encode_directly`."""
        words = list(map(_WORD.findall, texts))
        self._learn(chain.from_iterable(words))
        located = list(map(self._locate, words, characters))
        asked = list({word for some in located for word, _, _ in some})
        aligned = dict(zip(asked, self._tokenizer.encodings(asked, offsets=True), strict=True))

        def token_at(word: str, place: int, before: int) -> int | None:
            token = aligned[word].char_to_token(place)
            return None if token is None else before + token

        return [
            EncodedPiece(array("I", b"".join(map(self._ids.__getitem__, some))), list(starmap(token_at, places)))
            for some, places in zip(words, located, strict=True)
        ]
