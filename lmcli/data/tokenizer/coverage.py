"""The characters that do not survive a tokenizer. T5's reads a brace as <unk>, and a line break as a space."""

import unicodedata
from collections.abc import Sequence
from functools import partial

from lmcli.data.tokenizer import Tokenizer

_decomposed = partial(unicodedata.normalize, "NFD")


def _lost(tokenizer: Tokenizer, text: str, characters: set[str]) -> str:
    (ids,) = tokenizer.encode_ids([text])
    kept = _decomposed(tokenizer.decode([index for index in ids if index != tokenizer.special.unk]))
    return "".join(sorted(own for own in characters if _decomposed(own) not in kept))


def lost_characters(tokenizer: Tokenizer, texts: Sequence[str]) -> list[str]:
    """Those of each text that loses any. Only the texts with a doubtful character are encoded."""
    doubtful = {own for own in set().union(*texts) - {" "} if _lost(tokenizer, f"a{own}a", {own})}
    found = (_lost(tokenizer, text, doubtful & set(text)) for text in texts if not doubtful.isdisjoint(text))
    return list(filter(None, found))
