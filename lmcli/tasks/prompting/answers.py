"""How likely an encoder-decoder finds each option: as its whole answer, or in a gap of the text that it reads."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from lmcli.data.packing import fill_batches
from lmcli.data.tokenizer import Tokenizer
from lmcli.errors import InputError
from lmcli.model.config import ModelConfig
from lmcli.model.network import Network
from lmcli.tasks.base import BatchRunner, Example, read_target_scores
from lmcli.tasks.prompting.blanks import Blank, Blanks, shared_length

_SENTINELS = ("<extra_id_0>", "<extra_id_1>")  # T5 writes a gap's text between these
_DECODER_TOKENS = 32768  # in one pass, which only a long text that is rebuilt for many options exceeds


def answer_example(source: np.ndarray, answer: np.ndarray, start: int, given: int = 0) -> Example:
    """The decoder reads `answer` one token behind. Its first `given` tokens are not scored."""
    return Example(np.append(start, answer[:-1]), np.arange(given, len(answer)), targets=answer[given:], source=source)


class _WholeAnswers(Blank):
    """The context is the encoder's text and each ending the decoder's, so each has all of the room."""

    def __len__(self) -> int:
        return max(len(self.context), *self.widths)

    def cut(self, room: int) -> Self:
        """The context loses its middle, since the instruction may stand at either end."""
        context = self.context[: room // 2] + self.context[room // 2 :][room // 2 - room :]
        endings = [ending[:room] for ending in self.endings]
        return type(self)(context, endings, list(map(len, endings)))


@dataclass(frozen=True)
class _Options:
    """One item for the runner, which sorts by length and would part the examples from the source that they share."""

    source: np.ndarray
    examples: list[Example]

    def __len__(self) -> int:
        return len(self.source) + sum(len(example.ids) for example in self.examples)


class EncoderDecoderBlanks(Blanks):
    """An option that ends the text is the decoder's whole answer. One within it fills a gap, as in pretraining."""

    def __init__(self, tokenizer: Tokenizer, config: ModelConfig):
        super().__init__(tokenizer)
        self._start = config.decoder_start
        special = {tokenizer.token(index): index for index in tokenizer.special_ids.tolist()}
        self._sentinels = [special[name] for name in _SENTINELS] if special.keys() >= {*_SENTINELS} else []
        gap = self._sentinels[0] if self._sentinels else tokenizer.special.mask
        self._gap = gap if gap is not None and gap < config.vocab_size else None  # bart-large-cnn has no row for <mask>

    def problem(self, after: str) -> str | None:
        if after.strip() and self._gap is None:
            return "has text after its blank, and this model has no token for a gap. End --prompt with {label}."
        return None

    def blank(self, before: str, options: Sequence[str], after: str) -> Blank:
        if problem := self.problem(after):
            raise InputError(f"the prompt {problem}")
        if after.strip():
            return super().blank(before, options, after)
        context, *answers = self._tokenizer.encode_ids([before.rstrip(), *options])
        return _WholeAnswers(context, answers, list(map(len, answers)))

    def _wrapped(self, ids: Sequence[int]) -> np.ndarray:
        return self._tokenizer.wrap(ids)[0]

    def masked_copy(self, ids: Sequence[int], at: int) -> Example:
        """Asks for the one token `at`, with a gap in its place."""
        if self._gap is None:
            raise InputError("this model has no token for a gap, so it cannot say how likely a text is.")
        source = self._wrapped([*ids[:at], self._gap, *ids[at + 1 :]])
        before = self._sentinels[:1] or self._wrapped(ids)[: self._tokenizer.prefix_length + at].tolist()
        return answer_example(source, np.array([*before, ids[at]]), self._start, len(before))

    def _texts(self, blank: Blank) -> tuple[Sequence[int], list[np.ndarray], int]:
        """The encoder's text, the decoder's for each option, and how many tokens begin all of those unscored."""
        if isinstance(blank, _WholeAnswers):
            return blank.context, list(map(self._wrapped, blank.endings)), 0
        # A token that joins an option to the text after it belongs to the gap, for every option.
        rests = [ending[width:][::-1] for ending, width in zip(blank.endings, blank.widths, strict=True)]
        after = rests[0][: min(shared_length(rests[0], rest) for rest in rests)][::-1]
        assert self._gap is not None
        source = [*blank.context, self._gap, *after]
        if self._sentinels:
            first, second = self._sentinels
            return source, [np.array([first, *own[: len(own) - len(after)], second]) for own in blank.endings], 1
        rebuilt = [self._wrapped(blank.context + ending) for ending in blank.endings]
        return source, rebuilt, self._tokenizer.prefix_length + len(blank.context)

    def _options(self, blank: Blank) -> _Options:
        text, answers, given = self._texts(blank)
        source = self._wrapped(text)
        return _Options(source, [answer_example(source, answer, self._start, given) for answer in answers])

    @staticmethod
    def _read(network: Network, questions: list[_Options]) -> list[np.ndarray]:
        examples = (example for question in questions for example in question.examples)
        batches = fill_batches(examples, lambda example: len(example.ids), _DECODER_TOKENS)
        sums = np.array([scores[:, 0].sum() for batch in batches for scores in read_target_scores(network, batch)])
        return np.split(sums, np.cumsum([len(question.examples) for question in questions])[:-1])

    def __call__(self, blanks: Iterable[Blank], run: BatchRunner) -> Iterator[np.ndarray]:
        return run(self._read, list(map(self._options, blanks)))
