"""From a corpus to shard files: ids, the marks beside them, and a row for each document."""

import hashlib
from array import array
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from lmcli import events
from lmcli.data.corpora.corpus import Corpus
from lmcli.data.corpora.documents import Piece
from lmcli.data.corpora.sentences import sentence_starts
from lmcli.data.packing import fill_batches
from lmcli.data.readers.source import counted
from lmcli.data.shards.files import DOCUMENT_START, SENTENCE_START, SEPARATOR, WORD_START, Shard, write_shard_files
from lmcli.data.tokenizer import Tokenizer
from lmcli.data.tokenizer.word_cache import EncodedPiece, encode_directly, word_cache_for
from lmcli.errors import InputError

BATCH_CHARACTERS = 1 << 20
_PIECE_OVERHEAD = 64  # in characters, so that a batch of very short lines stays small too
_SENTENCE_CONTEXT = 64
_WORRYING_UNKNOWN_RATE = 0.01
_Batch = tuple[list[Piece], list[EncodedPiece]]


def encode_corpus(corpus: Corpus, tokenizer: Tokenizer, folder: Path, sentences: bool) -> dict[str, Any]:
    """Write the shard files, and return what their manifest must say about them."""
    encoded = encode_pieces(corpus.pieces("Tokenizing"), tokenizer, folder, sentences)
    result = summary(corpus, encoded["shards"], encoded.pop("unknown"), encoded.pop("dropped"))
    return result | encoded


def encode_pieces(pieces: Iterable[Piece], tokenizer: Tokenizer, folder: Path, sentences: bool) -> dict[str, Any]:
    marker = _Marker(tokenizer)
    listing = write_shard_files(folder, map(marker.shard_part, _encoded_batches(pieces, tokenizer, sentences)))
    counts = {"unknown": marker.unknown_count, "dropped": marker.dropped_count}
    return counts | {"fingerprint": marker.content.hexdigest(), "shards": listing}


def summary(corpus: Corpus, listing: list[dict[str, Any]], unknown: int, dropped: int) -> dict[str, Any]:
    if not listing:
        raise InputError("holds no text that this tokenizer keeps. Check the corpus.", corpus.sources[0])
    if dropped:
        events.warn(f"Skipped {counted(dropped, 'document')} of which the tokenizer keeps nothing.")
    tokens, documents = (sum(entry[key] for entry in listing) for key in ("tokens", "documents"))
    return {"tokens": tokens, "documents": documents, "unknown_rate": unknown / (tokens - documents)}


def ids_hash(tokenizer_fingerprint: str) -> "hashlib._Hash":
    """Once it has taken all the ids, it is the shards' fingerprint."""
    return hashlib.sha256(tokenizer_fingerprint.encode())


def report_unknown_rate(rate: float) -> None:
    if rate >= _WORRYING_UNKNOWN_RATE:
        events.warn(
            f"{rate:.1%} of the tokens are unknown to the tokenizer. One trained on this text would fit it "
            "better, and byte-level BPE knows every character."
        )
    elif rate:
        events.note(f"{100 * rate:.2g}% of the tokens are unknown to the tokenizer.")


def _encoded_batches(pieces: Iterable[Piece], tokenizer: Tokenizer, sentences: bool) -> Iterator[_Batch]:
    """The library releases the GIL, so encoding runs one batch ahead while Python reads and marks."""
    cache = word_cache_for(tokenizer)
    encode = cache.encode if cache else partial(encode_directly, tokenizer)
    before = ""  # the end of the document's last piece

    def starts_of(piece: Piece) -> list[int]:
        nonlocal before
        text, ends_document = piece
        starts = list(sentence_starts(text, before)) if sentences else []
        before = "" if ends_document else text[-_SENTENCE_CONTEXT:]
        return starts

    with ThreadPoolExecutor(1) as pool:
        pending = None
        for batch in fill_batches(pieces, lambda piece: len(piece[0]) + _PIECE_OVERHEAD, BATCH_CHARACTERS):
            ahead = batch, pool.submit(encode, [text for text, _ in batch], list(map(starts_of, batch)))
            if pending:
                yield pending[0], pending[1].result()
            pending = ahead
        if pending:
            yield pending[0], pending[1].result()


class _Document:
    """What is known of the document being read, which may span batches."""

    __slots__ = ("bytes", "characters", "digest", "has_tokens", "tail", "words")

    def __init__(self) -> None:
        self.bytes = self.characters = self.words = 0
        self.digest = hashlib.blake2b(digest_size=8)
        self.has_tokens = False
        self.tail = ""

    def add(self, text: str) -> None:
        words = text.split()
        continues_word = bool(self.tail.strip() and text[:1].strip())
        self.bytes += len(text.encode())
        self.characters += len(text)
        self.words += len(words) - continues_word
        self.digest.update("".join(words).encode())
        self.tail = text[-1:]


class _Marker:
    def __init__(self, tokenizer: Tokenizer):
        self._word_starts, self._unknown = tokenizer.word_starts, tokenizer.special.unk
        self._separator = self._previous_id = tokenizer.separator_id
        self._dtype = np.uint16 if tokenizer.vocab_size <= 1 << 16 else np.uint32
        self._document = _Document()
        self.content = ids_hash(tokenizer.fingerprint)
        self.unknown_count = self.dropped_count = 0

    def shard_part(self, batch: _Batch) -> Shard:
        tokens, sizes, hashes = array("I"), array("q"), bytearray()
        document_starts, sentence_firsts, separators = [], list[int](), []
        for (text, ends_document), encoded in zip(*batch, strict=True):
            document, start = self._document, len(tokens)
            tokens.extend(encoded.ids)
            if not document.has_tokens and len(tokens) > start:
                document.has_tokens = True
                document_starts.append(start)
            sentence_firsts += [start + token for token in encoded.found if token is not None]
            document.add(text)
            if not ends_document:
                continue
            self._document = _Document()
            if document.has_tokens:
                separators.append(len(tokens))
                tokens.append(self._separator)
                hashes += document.digest.digest()
                sizes.extend((document.bytes, document.characters, document.words))
            else:
                self.dropped_count += 1

        ids = np.array(tokens, self._dtype)
        self.content.update(ids.data)
        marks = self._word_starts.find(ids, self._previous_id) * np.uint8(WORD_START)
        firsts = np.array(sentence_firsts, np.int64)
        firsts -= (marks[firsts] == 0) & (firsts > 0)  # the word began with a token that is only its space
        marks[firsts] |= SENTENCE_START
        marks[document_starts] = DOCUMENT_START | SENTENCE_START | WORD_START
        marks[separators] = SEPARATOR
        self._previous_id = tokens[-1] if tokens else self._previous_id
        if self._unknown not in (None, self._separator):
            self.unknown_count += int(np.count_nonzero(ids == self._unknown))
        rows = np.array(separators, np.int64), np.frombuffer(hashes, "<i8"), np.array(sizes).reshape(-1, 3)
        return Shard(ids, marks, *rows)
