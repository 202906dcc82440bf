"""The routes of OpenAI's API."""

import asyncio
import base64
import secrets
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from starlette.exceptions import HTTPException
from starlette.responses import StreamingResponse

from lmcli.data.order import seeded
from lmcli.errors import InputError
from lmcli.model.generation.batch import generate
from lmcli.model.generation.decoding import Decoding
from lmcli.model.network import Network
from lmcli.options.fields import as_tuple
from lmcli.server.endpoint import as_refusal, error_content
from lmcli.server.routes.openai_bodies import ChatBody, CompletionBody, EmbeddingsBody, Generation
from lmcli.server.service import Call, Service
from lmcli.server.vectors import embed_texts
from lmcli.store.json_lines import json_line
from lmcli.store.vectors import to_seven_places
from lmcli.tasks.generating.completion import Completion
from lmcli.tasks.generating.draft import Draft

Json = dict[str, Any]
Piece = tuple[int, str, str | None]  # a choice's index, its new text, and why it ended if it did


async def models(call: Call) -> Json:
    name, started = call.service.model.stored.name, call.service.started
    return {"object": "list", "data": [{"id": name, "object": "model", "created": started, "owned_by": "lmcli"}]}


async def embeddings(call: Call, body: EmbeddingsBody) -> Json:
    texts, stored = list(as_tuple(body.input)), call.service.model.stored
    vectors = to_seven_places(await embed_texts(call, texts, True, body.dimensions))
    as_text = body.encoding_format == "base64"
    rows = [base64.b64encode(row.tobytes()).decode() for row in vectors.astype("<f4")] if as_text else vectors.tolist()
    encoded = await asyncio.to_thread(stored.tokenizer.encode_ids, texts)
    tokens = sum(len(ids) + stored.tokenizer.added_count() for ids in encoded)
    return {
        "object": "list",
        "data": [{"object": "embedding", "index": index, "embedding": row} for index, row in enumerate(rows)],
        "model": stored.name,
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
    }


@contextmanager
def _blaming_the_model() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise HTTPException(400, error.cause) from None


def _write(service: Service, decoding: Decoding, drafts: list[Draft]) -> list[None]:
    """A draft goes on from where it is, so a batch that failed can run again without sending anything twice."""

    def read(network: Network, queue: list[Draft]) -> list[np.ndarray]:
        generate(network, queue, decoding, service.writer.max_length, service.batcher.take_arrivals)
        return [np.zeros(0)] * len(queue)

    while unfinished := [draft for draft in drafts if draft.ending is None]:  # the list grows by the arrivals
        list(service.model.runner(read, unfinished))
    return [None] * len(drafts)


class _Completions:
    """The choices of one request, from their place in the queue to the response."""

    def __init__(self, call: Call, body: Generation, prompt_count: int):
        call.admit(prompt_count * (body.n or 1))
        with _blaming_the_model():
            self.writer: Completion = call.service.writer
        self._call, self._body = call, body
        self._head = {
            "id": f"cmpl-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": call.service.model.stored.name,
        }
        self._arrived: asyncio.Queue[Piece | None] = asyncio.Queue()

    def start(self, prompts: list[np.ndarray], max_tokens: int | None, decoding: Decoding) -> None:
        call, body, writer = self._call, self._body, self.writer
        call.check_new_tokens(max_tokens or 0)
        for number, prompt in enumerate(prompts, 1):
            if not 0 < len(prompt) <= (context := writer.max_length):
                raise InputError(f"has {len(prompt)} tokens, and the model reads 1 to {context}.", line=number)
        loop, seed = asyncio.get_running_loop(), secrets.randbits(63) if body.seed is None else body.seed % 2**64

        def hand_over(*piece: Any) -> None:
            loop.call_soon_threadsafe(self._arrived.put_nowait, piece)

        self._prompt_tokens = sum(map(len, prompts))
        limit, stops = max_tokens or decoding.max_new_tokens, as_tuple(body.stop) or writer.stops
        self.drafts = [
            writer.draft(ids, limit, seeded(seed, at + 1), stops=stops, hand_over=partial(hand_over, at))
            for at, ids in enumerate(prompt for prompt in prompts for _ in range(body.n or 1))
        ]
        for draft in self.drafts:
            call.callback(draft.abandon)
        # Lengths, stops and seeds belong to the drafts, so requests that differ only in them share a batch.
        decoding = replace(decoding, **body.model_dump(include={"temperature", "top_k", "top_p"}, exclude_none=True))
        decoding = replace(decoding, beams=1) if decoding.temperature else decoding
        self._job = call.submit(decoding, partial(_write, call.service, decoding), self.drafts)
        self._job.add_done_callback(lambda _: self._arrived.put_nowait(None))

    async def _pieces(self) -> AsyncIterator[Piece]:
        """Ends with this request's last choice, while the rest of its batch may go on."""
        unfinished = len(self.drafts)
        while unfinished:
            if (piece := await self._arrived.get()) is None:
                raise self._job.exception() or RuntimeError("a batch ended before its completions")
            unfinished -= piece[2] is not None
            yield piece

    def _usage(self) -> Json:
        old, new = self._prompt_tokens, sum(len(draft.tokens) for draft in self.drafts)
        return {"usage": {"prompt_tokens": old, "completion_tokens": new, "total_tokens": old + new}}

    async def whole(self, kind: str, content: Callable[[str], Json]) -> Json:
        texts, reasons = [""] * len(self.drafts), {}
        async for index, text, reason in self._pieces():
            reasons[index] = reason
            texts[index] += text
        choices = [_choice(index, content(text), reasons[index]) for index, text in enumerate(texts)]
        return self._head | {"object": kind, "choices": choices} | self._usage()

    def stream(self, kind: str, content: Callable[[str], Json], opening: Json | None = None) -> StreamingResponse:
        def event(fields: Json) -> str:
            return f"data: {json_line(self._head | {'object': kind} | fields)}\n"

        async def all_events() -> AsyncIterator[str]:
            for index in range(len(self.drafts) if opening else 0):
                yield event({"choices": [_choice(index, opening or {}, None)]})
            try:
                async for index, text, reason in self._pieces():
                    yield event({"choices": [_choice(index, content(text), reason)]})
            except Exception as error:  # the status has gone out already
                yield event(error_content("/v1/", as_refusal(error)))
                return
            if self._body.stream_options and self._body.stream_options.include_usage:
                yield event({"choices": []} | self._usage())
            yield "data: [DONE]\n\n"

        return StreamingResponse(all_events(), headers={"Cache-Control": "no-cache"}, media_type="text/event-stream")


def _choice(index: int, content: Json, reason: str | None) -> Json:
    return {"index": index, **content, "logprobs": None, "finish_reason": reason}


async def completions(call: Call, body: CompletionBody) -> Json | StreamingResponse:
    texts, tokenizer = list(as_tuple(body.prompt)), call.service.model.stored.tokenizer
    run = _Completions(call, body, len(texts))
    encoded = await asyncio.to_thread(tokenizer.encode_ids, texts)
    run.start(list(map(run.writer.prompt_of, encoded)), body.max_tokens, run.writer.decoding)
    if body.stream:
        return run.stream("text_completion", lambda text: {"text": text})
    return await run.whole("text_completion", lambda text: {"text": text})


async def chat_completions(call: Call, body: ChatBody) -> Json | StreamingResponse:
    run = _Completions(call, body, 1)
    with _blaming_the_model():
        await asyncio.to_thread(lambda: run.writer.template)
    ids = await asyncio.to_thread(run.writer.chat_prompt, [message.as_pair() for message in body.messages])
    limit = body.max_completion_tokens or body.max_tokens
    run.start([ids], limit, run.writer.chat_decoding)
    if body.stream:
        opening = {"delta": {"role": "assistant", "content": ""}}
        return run.stream("chat.completion.chunk", lambda text: {"delta": {"content": text}}, opening)
    return await run.whole("chat.completion", lambda text: {"message": {"role": "assistant", "content": text}})
