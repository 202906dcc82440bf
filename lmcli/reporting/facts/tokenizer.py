"""What a tokenizer has learned, and how it splits a text."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from lmcli.data.tokenizer import Tokenizer
from lmcli.data.tokenizer.files import read_tokenizer
from lmcli.data.tokenizer.merges import MergeTracer

_FIRST_MERGES = 20
_LONGEST_TOKENS = 8
_SAMPLE_TEXT = "Tokenizers split unfamiliar words, such as Ljubljana, into 2 or 3 pieces."


def _speller(tokenizer: Tokenizer, definition: dict[str, Any]) -> Callable[[str], str]:
    ids = definition["model"]["vocab"] if "ByteLevel" in str(definition["pre_tokenizer"]) else {}

    def readable(token: str) -> str:
        """A byte-level vocabulary spells a space as Ġ. Part of a character has no better spelling."""
        text = tokenizer.decode([ids[token]]) if token in ids else token
        return token if "\ufffd" in text else text

    return readable


def traced_texts(tokenizer: Tokenizer, texts: Sequence[str]) -> list[dict[str, Any]]:
    """As `split_texts`, and under BPE with each word's `merges`."""
    tracer, readable, splits = (
        MergeTracer(tokenizer),
        _speller(tokenizer, tokenizer.definition()),
        split_texts(tokenizer, texts),
    )
    for split in splits:
        if words := tracer(split["text"]):
            split["merges"] = [
                [{"rank": rank, "pieces": list(map(readable, pieces))} for rank, pieces in steps] for steps in words
            ]
    return splits


def split_texts(tokenizer: Tokenizer, texts: Sequence[str]) -> list[dict[str, Any]]:
    return [
        {
            "text": text,
            "tokens": list(map(tokenizer.token, ids)),
            "ids": ids,
            "offsets": list(map(list, offsets)),
            "tokens_per_word": round(len(ids) / max(1, len(text.split())), 4),
            "unknown": [place for place, index in enumerate(ids) if index == tokenizer.special.unk],
        }
        for text, (ids, offsets) in zip(texts, tokenizer.encode(list(texts)), strict=True)
    ]


def tokenizer_facts(folder: Path, texts: Sequence[str]) -> dict[str, Any]:
    backend, settings = read_tokenizer(folder)
    definition, ids = json.loads(backend.to_str()), backend.get_vocab()
    tokenizer, model = Tokenizer(backend, settings), definition["model"]
    is_byte_level = "ByteLevel" in str(definition["pre_tokenizer"])
    readable = _speller(tokenizer, definition)
    special = [tokenizer.token(index) for index in tokenizer.special_ids]
    added = {token["content"] for token in definition["added_tokens"]}
    learned = sorted(ids.keys() - added, key=ids.__getitem__)
    facts = {
        "algorithm": f"byte-level {model['type']}" if is_byte_level else model["type"],
        "vocab_size": tokenizer.vocab_size,
        "special_tokens": special,
        "lowercase": tokenizer.encode_ids(["A"]) == tokenizer.encode_ids(["a"]) != [[tokenizer.special.unk]],
    }
    if "merges" in model:
        pairs = (merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"][:_FIRST_MERGES])
        facts["merges"] = [list(map(readable, pair)) for pair in pairs]
    else:  # WordPiece and Unigram keep the pieces, and not how they were made
        joined = (token for token in learned if len(token.removeprefix("##").lstrip("▁")) > 1 and token[0] != "[")
        facts["first_pieces"] = [token for token, _ in zip(joined, range(_FIRST_MERGES), strict=False)]
    facts["longest_tokens"] = sorted(map(readable, learned), key=len, reverse=True)[:_LONGEST_TOKENS]
    return facts | {"texts": traced_texts(tokenizer, texts) if texts else split_texts(tokenizer, [_SAMPLE_TEXT])}
