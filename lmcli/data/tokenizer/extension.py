"""Whole words added to a trained tokenizer's own vocabulary.

The library's added tokens would also match inside other words, and lose the spaces around them when decoded.
"""

import json
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from tokenizers import Tokenizer as Backend

from lmcli.data.tokenizer import Tokenizer, without_surrogates
from lmcli.errors import InputError

_COUNTED_CHARACTERS = 20_000_000
_LEAST_COUNT = 2
_UNIGRAM_LEAD = 1e-3  # in log-probability over the word's old pieces, so that other words change little


class Extension:
    """A word here is one unit of the pre-tokenizer, as the vocabulary would spell it: `Ġcell` or `▁cell`."""

    def __init__(self, tokenizer: Tokenizer):
        self._tokenizer, self._definition = tokenizer, tokenizer.definition()
        self._backend, model = Backend.from_str(json.dumps(self._definition)), self._definition["model"]
        is_marked = model["type"] == "BPE" and (model["end_of_word_suffix"] or model["continuing_subword_prefix"])
        if is_marked or model["type"] == "WordLevel" or len(list(self._words("two words"))) != 2:
            raise InputError("--add-tokens needs WordPiece, Unigram or byte-level BPE that splits a text at spaces.")

    def _words(self, text: str) -> Iterator[str]:
        normaliser, splitter, text = self._backend.normalizer, self._backend.pre_tokenizer, without_surrogates(text)
        text = normaliser.normalize_str(text) if normaliser else text
        return (word for word, _ in (splitter.pre_tokenize_str(text) if splitter else [(text, None)]))

    def pieces(self, word: str) -> list[int]:
        return [token.id for token in self._backend.model.tokenize(word)]

    def spelled(self, word: str) -> str:
        return self._backend.decoder.decode([word]).strip() if self._backend.decoder else word

    def _is_of_letters(self, word: str) -> bool:
        """Vowel signs count, as in Hindi."""
        return {unicodedata.category(letter)[0] for letter in self.spelled(word)} in ({"L"}, {"L", "M"})

    def _is_missing(self, word: str) -> bool:
        is_known = self._backend.token_to_id(word) is not None
        return not is_known and (len(pieces := self.pieces(word)) > 1 or pieces == [self._tokenizer.special.unk])

    def commonest_missing(self, texts: Iterable[str], most: int) -> list[str]:
        """Words of letters, from the start of a corpus."""
        chunks, characters = Counter[str](), 0
        for text in texts:
            chunks.update(text.split())
            if (characters := characters + len(text)) >= _COUNTED_CHARACTERS:
                break
        counts = Counter[str]()
        for chunk, count in chunks.items():
            for word in self._words(" " + chunk):
                counts[word] += count
        common = (word for word, count in counts.most_common() if count >= _LEAST_COUNT)
        found = (word for word in common if self._is_of_letters(word) and self._is_missing(word))
        return [word for word, _ in zip(found, range(most), strict=False)]

    def missing_of(self, listed: Iterable[str]) -> tuple[list[str], list[str]]:
        """The words to add, each as it stands after a space; and the entries that are no single word here."""
        split = {entry: list(self._words(" " + entry)) for entry in listed}
        words = dict.fromkeys(own[0] for own in split.values() if len(own) == 1)
        return list(filter(self._is_missing, words)), [entry for entry, own in split.items() if len(own) != 1]

    def with_words(self, words: list[str]) -> Tokenizer:
        """They take the ids after the last."""
        model: dict[str, Any] = dict(self._definition["model"])
        # On loading, an added token that the model's vocabulary lacks is numbered after that vocabulary.
        added = {token["content"]: token["id"] for token in self._definition["added_tokens"]}
        if model["type"] == "Unigram":
            scores = [score for _, score in model["vocab"]]
            later = [
                [token, min(scores)] for token in sorted(added, key=added.__getitem__) if added[token] >= len(scores)
            ]
            new = [[word, sum(scores[index] for index in self.pieces(word)) + _UNIGRAM_LEAD] for word in words]
            model["vocab"] = [*model["vocab"], *later, *new]
        else:
            numbered = {word: index for index, word in enumerate(words, self._tokenizer.vocab_size)}
            model["vocab"] = model["vocab"] | added | numbered
            model |= {"ignore_merges": True} if model["type"] == "BPE" else {}  # a whole word is looked up first
        return self._tokenizer.with_model(model)
