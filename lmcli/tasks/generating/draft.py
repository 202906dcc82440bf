"""A completion as text: it ends at a stop string, and can be handed over as it grows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from lmcli.data.tokenizer import Tokenizer
from lmcli.model.generation.batch import Ending, Request

# `generate` takes prompts in as it has room, so a runner's batch is its queue, and may have this many times the tokens.
_QUEUE_FACTOR = 16


def text_after(tokenizer: Tokenizer, prompt: np.ndarray, new: list[int]) -> str:
    # Decoded with its context, since some tokenizers put in the spaces between tokens only then.
    context = prompt[-16:].tolist()
    before, whole = tokenizer.decode(context), tokenizer.decode(context + new)
    return whole[len(before) :] if whole.startswith(before) else tokenizer.decode(new)


def settled_length(text: str, stops: Sequence[str]) -> int:
    """How much of a text later tokens cannot take back: its end may be half a character, or the start of a stop."""
    text = text.rstrip("\ufffd")
    starts = (size for stop in stops for size in range(1, min(len(stop), len(text) + 1)) if text.endswith(stop[:size]))
    return len(text) - max(starts, default=0)


@dataclass(eq=False, kw_only=True)
class Draft(Request):
    decode: Callable[[list[int]], str]
    stops: Sequence[str] = ()
    hand_over: Callable[[str, Ending | None], object] | None = None  # new text and, with the last of it, why it ended
    _sent: int = 0

    def __len__(self) -> int:
        return 1 + len(self.prompt) // _QUEUE_FACTOR

    @property
    def text(self) -> str:
        text = self.decode(self.tokens)
        return text[: min((text.index(stop) for stop in self.stops if stop in text), default=None)]

    def abandon(self) -> None:
        self.hand_over, self.ending = None, "stop"

    def is_stopped(self, tokens: list[int]) -> bool:
        return bool(self.stops) and any(map(self.decode(tokens).__contains__, self.stops))

    def update(self, tokens: list[int], ending: Ending | None) -> None:
        super().update(tokens, ending)
        if hand_over := self.hand_over:
            text = self.text
            end = len(text) if ending else settled_length(text, self.stops)
            if ending or end > self._sent:
                hand_over(text[self._sent : end], ending)
                self._sent = end
