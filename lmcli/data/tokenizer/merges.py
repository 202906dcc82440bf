"""How BPE builds each word of a text, one merge at a time."""

import json
from itertools import pairwise
from typing import NamedTuple

from tokenizers import Tokenizer as Backend

from lmcli.data.tokenizer import Tokenizer, without_surrogates


class Step(NamedTuple):
    rank: int | None  # 1 is the first merge that was learned. None: no merge gave these pieces
    pieces: list[str]


class MergeTracer:
    def __init__(self, tokenizer: Tokenizer):
        definition = tokenizer.definition()
        model = definition["model"]
        pairs = (merge.split(" ") if isinstance(merge, str) else merge for merge in model.get("merges", ()))
        self._ranks = {tuple(pair): rank for rank, pair in enumerate(pairs, 1)}
        self._prefix = model.get("continuing_subword_prefix") or ""
        self._whole = model["vocab"] if model.get("ignore_merges") else ()
        self._added = {token["content"] for token in definition["added_tokens"] if not token["special"]}
        # With no merges, the library itself gives the first pieces, whatever it does with bytes and unknown letters.
        bare = definition | {"model": model | {"merges": [], "ignore_merges": False}}
        self._bare = Backend.from_str(json.dumps(bare)) if self._ranks else None

    def _steps(self, word: str, pieces: list[str]) -> list[Step]:
        steps = [Step(None, pieces)]
        while ranked := [(self._ranks[pair], at) for at, pair in enumerate(pairwise(pieces)) if pair in self._ranks]:
            rank, at = min(ranked)
            pieces = [*pieces[:at], pieces[at] + pieces[at + 1].removeprefix(self._prefix), *pieces[at + 2 :]]
            steps.append(Step(rank, pieces))
        return [*steps, Step(None, [word])] if word in self._whole and len(pieces) > 1 else steps

    def __call__(self, text: str) -> list[list[Step]]:
        """For each word, its first pieces and those after each merge. Empty for a tokenizer that is not BPE."""
        if (bare := self._bare) is None:
            return []
        text = without_surrogates(text)
        text = bare.normalizer.normalize_str(text) if bare.normalizer else text
        words = bare.pre_tokenizer.pre_tokenize_str(text) if bare.pre_tokenizer else [(text, (0, len(text)))]
        plain = (word for word, (start, end) in words if text[start:end].strip() not in self._added)
        return [self._steps(word, [token.value for token in bare.model.tokenize(word)]) for word in plain]
