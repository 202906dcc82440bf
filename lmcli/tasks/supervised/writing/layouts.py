"""How each kind of model reads a text and writes its answer: with two stacks, by a chat template, or in one line."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from itertools import repeat
from typing import NamedTuple

import numpy as np

from lmcli.data.tokenizer import Tokenizer
from lmcli.data.tokenizer.chat import ChatTemplate, Messages
from lmcli.tasks.base import Example

_ANY_ANSWER = "x"


class Exchange(NamedTuple):
    prompt: np.ndarray  # an encoder's input, or all that a decoder reads before it answers
    answer: np.ndarray  # with the token that ends it
    earlier: Sequence[range] = ()  # the assistant's other turns, within `prompt`


def _joined(*parts: Sequence[int] | np.ndarray) -> np.ndarray:
    return np.concatenate([np.asarray(part, np.int32) for part in parts])


def _transcript(messages: Messages) -> str:
    """For a model with no chat template."""
    return messages[0][1] if len(messages) == 1 else "\n".join(f"{role}: {content}" for role, content in messages)


class AnswerLayout(ABC):
    end: int  # the token after an answer

    def __init__(self, tokenizer: Tokenizer):
        self.tokenizer = tokenizer

    @abstractmethod
    def exchanges(self, asked: Sequence[Messages], answers: Sequence[str] | None) -> Iterator[Exchange]:
        """With no `answers`, only the prompts count."""

    def prompt_room(self, max_length: int, answer_length: int | None) -> int:
        """A decoder keeps room for its answer, up to half of a sequence."""
        return max_length - min(answer_length or max_length, max_length // 2)

    def answer_room(self, max_length: int, exchange: Exchange) -> int:
        return max_length - len(exchange.prompt)

    def example(self, exchange: Exchange) -> Example:
        ids = _joined(exchange.prompt, exchange.answer)
        learned = _joined(*exchange.earlier, range(len(exchange.prompt), len(ids))).astype(np.int64)
        learned = learned[learned > 0]
        return Example(ids[:-1], learned - 1, targets=ids[learned].astype(np.int64))


class TwoStacks(AnswerLayout):
    """Both texts get the tokenizer's special tokens, as in transformers. So BART's answers begin with <s>."""

    def __init__(self, tokenizer: Tokenizer, decoder_start: int):
        super().__init__(tokenizer)
        self._start = decoder_start
        closing = tokenizer.wrap([])[0][tokenizer.prefix_length :]
        self.end = int(closing[-1]) if len(closing) else tokenizer.separator_id
        self._lacking = [] if len(closing) else [self.end]

    def exchanges(self, asked: Sequence[Messages], answers: Sequence[str] | None) -> Iterator[Exchange]:
        encode, wrap = self.tokenizer.encode_ids, self.tokenizer.wrap
        written = repeat([]) if answers is None else encode(list(answers))
        for source, answer in zip(encode(list(map(_transcript, asked))), written, strict=False):
            yield Exchange(_joined(wrap(source)[0], self._lacking), _joined(wrap(answer)[0], self._lacking))

    def prompt_room(self, max_length: int, answer_length: int | None) -> int:
        return max_length

    def answer_room(self, max_length: int, exchange: Exchange) -> int:
        return max_length

    def example(self, exchange: Exchange) -> Example:
        source, answer, _ = exchange
        ids = _joined([self._start], answer[:-1])
        return Example(ids, np.arange(len(ids)), targets=answer.astype(np.int64), source=source)


class OneLine(AnswerLayout):
    """The text, a separator, the answer and the token that ends a document."""

    def __init__(self, tokenizer: Tokenizer, separator: str):
        super().__init__(tokenizer)
        self._separator, self.end = separator, tokenizer.separator_id
        self._opening = tokenizer.wrap([])[0][: tokenizer.prefix_length]
        # A space belongs to the token after it, and some tokenizers put one before any text.
        alone, second = tokenizer.encode_ids(["a", "a a"])
        self._space = "" if second[-len(alone) :] == alone else " "

    def exchanges(self, asked: Sequence[Messages], answers: Sequence[str] | None) -> Iterator[Exchange]:
        encode = self.tokenizer.encode_ids
        texts = [(_transcript(messages) + self._separator).rstrip(" ") for messages in asked]
        spaces = ("" if text[-1:].isspace() else self._space for text in texts)
        written = repeat([]) if answers is None else encode(list(map(str.__add__, spaces, answers)))
        for prompt, answer in zip(encode(texts), written, strict=False):
            yield Exchange(_joined(self._opening, prompt or [self.end]), _joined(answer, [self.end]))


class Chat(AnswerLayout):
    """A prompt is all that precedes the answer in a whole conversation. So a template that opens each answer with
    an empty thought, as Qwen3's does, is asked as it was trained."""

    def __init__(self, tokenizer: Tokenizer):
        super().__init__(tokenizer)
        self._template = ChatTemplate(tokenizer)
        self.end = int(next(self.exchanges([[("user", "?")]], None)).answer[-1])

    def exchanges(self, asked: Sequence[Messages], answers: Sequence[str] | None) -> Iterator[Exchange]:
        for messages, answer in zip(asked, repeat(_ANY_ANSWER) if answers is None else answers, strict=False):
            ids, (*earlier, last) = self._template.conversation([*messages, ("assistant", answer)])
            lacking = [] if ids[last.stop - 1] in self._template.control_ids else [self.tokenizer.separator_id]
            yield Exchange(_joined(ids[: last.start]), _joined(ids[last.start : last.stop], lacking), earlier)
