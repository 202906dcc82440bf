"""Records as exchanges that fit a model. Only their own texts are cut, never a template or a closing token."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from lmcli.data.records import Record
from lmcli.data.tokenizer.chat import Messages
from lmcli.errors import InputError
from lmcli.tasks.prompting.prompt import Template
from lmcli.tasks.supervised.writing.layouts import AnswerLayout, Exchange

_RECORDS_AT_ONCE = 1024
_MOST_CHARACTERS_A_TOKEN = 32  # on average; no more of a text is read


class _Request(NamedTuple):
    roles: list[str]
    texts: list[str]  # the contents of all turns but the last, and then the values of the template's fields

    def without_turns(self, start: int, end: int) -> "_Request":
        return _Request(self.roles[:start] + self.roles[end:], self.texts[:start] + self.texts[end:])


@dataclass(frozen=True)
class Fitting:
    layout: AnswerLayout
    template: Template  # for a record's text, or the last turn of its conversation
    max_length: int
    answer_length: int | None  # the tokens to keep room for, if they are known
    system: str | None = None  # the message that opens each conversation with none of its own

    def _request(self, record: Record) -> _Request:
        *earlier, (role, _) = record.messages or [("user", "")]
        if self.system is not None and not (earlier and earlier[0][0] == "system"):
            earlier.insert(0, ("system", self.system))
        roles, contents = ([turn[side] for turn in earlier] for side in (0, 1))
        return _Request([*roles, role], contents + self.template.values(record))

    def _messages(self, request: _Request) -> Messages:
        last = len(request.roles) - 1
        return list(
            zip(request.roles, [*request.texts[:last], self.template.joined(request.texts[last:])], strict=True)
        )

    def _exchange(self, request: _Request, answer: str | None) -> Exchange:
        return next(self.layout.exchanges([self._messages(request)], None if answer is None else [answer]))

    def _excess(self, exchange: Exchange) -> int:
        return len(exchange.prompt) - self.layout.prompt_room(self.max_length, self.answer_length)

    def _latest_turns(self, request: _Request) -> _Request:
        """A conversation loses its oldest exchanges, but not its system message."""
        starts = [at for at, role in enumerate(request.roles) if role == "user"]
        if len(starts) < 2:
            return request

        def fits(start: int) -> bool:
            return self._excess(self._exchange(request.without_turns(starts[0], start), None)) <= 0

        return request.without_turns(starts[0], starts[bisect_left(starts, True, hi=len(starts) - 1, key=fits)])

    def _shortened(self, texts: list[str], excess: int) -> list[str]:
        """Tokens come off the ends of the longest texts."""
        offsets = [encoded.offsets for encoded in self.layout.tokenizer.encode(texts)]
        sizes = list(map(len, offsets))
        kept = bisect_left(range(max(sizes)), True, key=lambda n: sum(max(0, size - n) for size in sizes) < excess) - 1
        if kept < 1:
            raise InputError(f"--max-length {self.max_length} leaves no room for text beside the template. Raise it.")
        return [text[: own[kept][0]] if len(own) > kept else text for text, own in zip(texts, offsets, strict=True)]

    def _cut(self, request: _Request, answer: str | None, exchange: Exchange) -> Exchange:
        if (latest := self._latest_turns(request)) != request:
            request, exchange = latest, self._exchange(latest, answer)
        while (excess := self._excess(exchange)) > 0:  # again where tokens merge otherwise within the template
            request = request._replace(texts=self._shortened(request.texts, excess))
            exchange = self._exchange(request, answer)
        return exchange

    def exchanges(self, records: Sequence[Record], counts: Counter[str], answered: bool) -> Iterator[Exchange]:
        """An answer that is cut has no end token, which would teach the model to stop halfway."""
        most = _MOST_CHARACTERS_A_TOKEN * self.max_length
        for first in range(0, len(records), _RECORDS_AT_ONCE):
            some = records[first : first + _RECORDS_AT_ONCE]
            wholes = list(map(self._request, some))
            requests = [whole._replace(texts=[text[:most] for text in whole.texts]) for whole in wholes]
            answers = [(record.target or "").strip()[:most] for record in some] if answered else None
            exchanges = self.layout.exchanges(list(map(self._messages, requests)), answers)
            for at, (request, exchange) in enumerate(zip(requests, exchanges, strict=True)):
                counts["cut"] += (is_over := self._excess(exchange) > 0) or request != wholes[at]
                if is_over:
                    exchange = self._cut(request, answers[at] if answers else None, exchange)
                room = self.layout.answer_room(self.max_length, exchange)
                counts["cut answers"] += answered and len(exchange.answer) > room
                yield exchange._replace(answer=exchange.answer[:room])
