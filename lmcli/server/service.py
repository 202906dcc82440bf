"""What all requests share, and what one of them holds while it is open."""

import asyncio
import time
from collections.abc import Hashable, Iterable
from contextlib import ExitStack
from functools import cached_property, lru_cache
from typing import Any

from starlette.exceptions import HTTPException

from lmcli.data.in_memory import rows_of
from lmcli.data.readers import records_of
from lmcli.data.readers.columns import TEXT_NAMES, first_named
from lmcli.data.records import TOKEN_NAMES, Record
from lmcli.errors import InputError
from lmcli.inference.loaded import Answer, Model
from lmcli.options.fields import parse_count
from lmcli.options.serving import ServeOptions
from lmcli.server.batching import Batcher, Work
from lmcli.server.metrics import Metrics
from lmcli.tasks.generating.completion import Completion
from lmcli.tasks.registry import task_of_model

_TEXT_FIELDS = (*TEXT_NAMES, *TOKEN_NAMES, "question", "context")
_ALWAYS_ALLOWED = 50  # new tokens, however short the model's context
_NO_PROMPT: dict[str, Any] = dict.fromkeys(("prompt", "label_words", "shots", "examples", "question", "choice"))


class Service:
    def __init__(self, model: Model, options: ServeOptions, precision: str, token: str | None = None):
        self.options, self.precision, self.token = options, precision, token
        self.max_body = parse_count(options.max_body, "--max-body")
        self.max_inputs = min(options.max_inputs, options.max_queue)
        self.started = int(time.time())
        self.metrics = Metrics()
        self.batcher = Batcher(self.metrics)
        model.stored.network.register_forward_pre_hook(lambda *_: self.batcher.stop_if_abandoned())
        self.queued = 0
        self.metrics.queued.set_function(lambda: self.queued)
        # Errors are kept, so that a malformed record does not stop its batch.
        self.model = model.with_options(on_error="keep")
        # Requests with the same settings get the same object, and so the same batch.
        self.model_with = lru_cache(32)(self.model.with_options)

    def model_for(self, task: str) -> Model:
        """For a route that has its own task, whatever the flags ask of `/records`."""
        return self.model_with(task=task, **_NO_PROMPT, per_token=False)

    @cached_property
    def writer(self) -> Completion:
        """For OpenAI's routes, which continue a prompt as it is."""
        stored = self.model.stored
        task_of_model("seq2seq" if stored.config.encoder_layers else "clm", stored, "predict")
        return Completion.of(stored, self.options)


class Call(ExitStack):
    """One request. On exit, however it ends, its places in the queue are freed and its work is called off."""

    def __init__(self, service: Service):
        super().__init__()
        self.service = service
        self._places = 0
        self.callback(self._hold, 0)

    def _hold(self, places: int) -> None:
        self.service.queued += places - self._places
        self._places = places

    def admit(self, inputs: int) -> None:
        service = self.service
        if inputs > service.max_inputs:
            raise HTTPException(413, f"a request may have {service.max_inputs} inputs, and this one has {inputs}.")
        if service.queued - self._places + inputs > service.options.max_queue:
            raise HTTPException(429, "the queue is full. Try again shortly.", {"Retry-After": "1"})
        self._hold(inputs)

    def check_new_tokens(self, count: int) -> None:
        """Or one request could keep the model for ever."""
        if count > (
            most := max(self.service.model.predictor.max_length, self.service.options.max_new_tokens or _ALWAYS_ALLOWED)
        ):
            raise InputError(f"a completion may have {most} tokens, and {count} were asked for.")

    def submit(self, kind: Hashable, work: Work, inputs: list[Any]) -> asyncio.Future[list[Any]]:
        outputs = self.service.batcher.submit(kind, work, inputs)
        self.callback(outputs.cancel)
        return outputs

    def records(self, model: Model, items: Iterable[Any]) -> list[Record]:
        """Read for each request alone, as a reader learns the layout from the rows that it sees."""
        reading, pairs, shape = self.service.options.reading, bool(model.predictor.takes_pairs), model.input_shape
        records = list(records_of(rows_of(items), reading, pairs, shape))
        # A file's text column may be guessed from all of its rows. One request's cannot.
        for record in records if shape not in ("qa", "choice") and not reading.text_columns else ():
            known = (*_TEXT_FIELDS, "instruction", "source") if shape == "target" else _TEXT_FIELDS
            if not (record.messages or first_named(list(record.fields), known)):
                record.error = InputError("has no field 'text'.", record.source, record.line)
        return list(map(model.asked, records))

    async def answers(self, model: Model, records: list[Record], alone: bool = False) -> list[Answer]:
        return await self.submit(self if alone else model, lambda batch: list(model.answers([batch])), records)
