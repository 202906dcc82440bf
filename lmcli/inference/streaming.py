"""Answer records as they arrive: in large batches from a file, one at a time from a slow pipe."""

import queue
import threading
from collections.abc import Iterator
from typing import Any, cast

from lmcli.data.records import Answer, Record
from lmcli.data.tags import Span
from lmcli.errors import InputError, describe, rebuild
from lmcli.runtime.ranks import Ranks
from lmcli.tasks.base import Prediction, Predictor, Run, texts_of

_MOST_RECORDS = 1024
_MOST_CHARACTERS = 250_000
_LINGER_SECONDS = 0.01  # long enough for a reader at full speed to hand over its next record


def arrived_chunks(records: Iterator[Record]) -> Iterator[list[Record]]:
    """Group the records that are ready. An error of the reader is raised after the records before it."""
    ready: queue.Queue[Record | BaseException | None] = queue.Queue(_MOST_RECORDS)

    def read_ahead() -> None:
        try:
            for record in records:
                ready.put(record)
            ready.put(None)
        except BaseException as error:
            ready.put(error)

    threading.Thread(target=read_ahead, daemon=True).start()
    chunk: list[Record] = []
    characters = 0
    while True:
        try:
            item = ready.get(timeout=_LINGER_SECONDS if chunk else None)
        except queue.Empty:
            yield chunk
            chunk, characters = [], 0
            continue
        if not isinstance(item, Record):
            break
        chunk.append(item)
        characters += sum(map(len, _parts(item)))
        if len(chunk) == _MOST_RECORDS or characters >= _MOST_CHARACTERS:
            yield chunk
            chunk, characters = [], 0
    if chunk:
        yield chunk
    if item is not None:
        raise item


def shared_chunks(chunks: Iterator[list[Record]], ranks: Ranks) -> Iterator[list[Record]]:
    """The leader reads the input, and every rank gets its chunks."""
    if ranks.count == 1:
        yield from chunks
        return

    def as_json(record: Record) -> dict[str, Any]:
        return vars(record) | {"error": record.error and describe(record.error)}

    def from_json(values: dict[str, Any]) -> Record:
        record = Record(**values)
        record.error = values["error"] and cast(InputError, rebuild(values["error"]))
        record.entities = record.entities and [Span(*entity) for entity in record.entities]
        record.answers = record.answers and [Answer(*answer) for answer in record.answers]
        return record

    while chunk := ranks.from_leader(lambda: [as_json(record) for record in next(chunks, [])]):
        yield list(map(from_json, chunk))


def _parts(record: Record) -> list[str]:
    return [texts_of([record])[0], record.text_pair or "", *(record.choices or ())]


def _is_empty(record: Record) -> bool:
    return not any(part.strip() for part in _parts(record))


def _error_of(record: Record, predictor: Predictor) -> InputError | None:
    if record.error is not None or _is_empty(record):
        return record.error
    problem = predictor.problem(record)
    return None if problem is None else InputError(problem, record.source, record.line)


def answers(
    chunks: Iterator[list[Record]], predictor: Predictor, run: Run, keep_errors: bool
) -> Iterator[tuple[Record, Prediction | None, InputError | None]]:
    """One answer for each record, in order."""
    for chunk in chunks:
        errors = [_error_of(record, predictor) for record in chunk]
        wanted = [place for place, record in enumerate(chunk) if errors[place] is None and not _is_empty(record)]
        predictions = dict(zip(wanted, predictor.predict([chunk[place] for place in wanted], run), strict=True))
        for place, (record, error) in enumerate(zip(chunk, errors, strict=True)):
            if error is not None and not keep_errors:
                raise error
            yield record, predictions.get(place), error
