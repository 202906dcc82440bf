"""The routes of text-embeddings-inference, which huggingface_hub's client also speaks."""

import asyncio
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field
from starlette.exceptions import HTTPException

from lmcli.data.records import Record
from lmcli.errors import InputError
from lmcli.server.endpoint import Body
from lmcli.server.service import Call
from lmcli.server.vectors import embed_texts
from lmcli.store.vectors import to_seven_places
from lmcli.tasks.base import rounded
from lmcli.tasks.supervised.common.base import log_softmax
from lmcli.tasks.supervised.common.whole_text import WholeTextTask

Texts = Annotated[list[str], Field(min_length=1)]


class _Truncation(Body):
    truncate: bool | None = None
    truncation_direction: Literal["right", "Right"] = "right"


class HubParameters(Body):
    top_k: int | None = Field(None, ge=1)
    aggregation_strategy: Literal["simple", "first"] | None = None  # entities always come whole


class PredictBody(_Truncation):
    inputs: str | Texts | Annotated[list[Texts], Field(min_length=1)]
    raw_scores: bool = False
    parameters: HubParameters | None = None  # huggingface_hub always sends these


class EmbedBody(_Truncation):
    inputs: str | Texts
    normalize: bool = True
    dimensions: int | None = Field(None, ge=1)
    prompt_name: None = None
    parameters: dict[str, Any] | None = None  # of huggingface_hub's other methods, which post to the same address


class RerankBody(_Truncation):
    query: str
    texts: Texts
    raw_scores: bool = False
    return_text: bool = False


def _sound_records(call: Call, inputs: list[list[str]]) -> list[Record]:
    call.admit(len(inputs))
    model = call.service.model
    if max(map(len, inputs)) > 1 + (model.predictor.takes_pairs is not False):
        raise InputError('a list of texts is one input, and this one has too many. A batch is [["one"], ["two"]].')
    records = call.records(model, [texts if texts[1:] else texts[0] for texts in inputs])
    for texts, record in zip(inputs, records, strict=True):
        problem = model.predictor.problem(record) if all(map(str.strip, texts)) else "has an empty text."
        if record.error or problem:
            raise record.error or InputError(str(problem), line=record.line)
    return records


def _refuse_long(task: WholeTextTask, inputs: list[list[str]]) -> None:
    for number, texts in enumerate(inputs, 1):
        length = sum(map(len, task.tokenizer.encode_ids(texts))) + task.tokenizer.added_count(len(texts) > 1)
        if length > task.max_length:
            raise HTTPException(413, f"input {number} has {length} tokens, and the model reads {task.max_length}.")


async def _scores(call: Call, inputs: list[list[str]], body: PredictBody | RerankBody) -> np.ndarray:
    """[inputs, labels]"""
    model, task = call.service.model, call.service.model.predictor
    if not isinstance(task, WholeTextTask) or task.name != "classify":
        raise HTTPException(424, "this model has no trained classifier. Use /records.")
    records = _sound_records(call, inputs)
    if body.truncate is False and task.settings.long_text == "cut":
        await asyncio.to_thread(_refuse_long, task, inputs)

    def read_logits(batch: list[Record]) -> list[np.ndarray]:
        logits = task.record_logits(batch, model.runner)
        task.report_cuts("texts")
        return list(logits)

    logits = np.stack(await call.submit("logits", read_logits, records))
    if body.raw_scores:
        return logits
    is_one_of_many = len(task.labels) > 1 and task.config.problem != "multi_label_classification"
    return np.exp(log_softmax(logits) if is_one_of_many else -np.logaddexp(0, -logits))


async def _entities(call: Call, inputs: list[list[str]]) -> list[list[dict[str, Any]]]:
    names = {"type": "entity_group", "text": "word"}
    return [
        [{names.get(key, key): value for key, value in entity.items()} for entity in (found or {}).get("entities", ())]
        for _, found, _ in await call.answers(call.service.model, _sound_records(call, inputs))
    ]


async def predict(call: Call, body: PredictBody) -> list[Any]:
    given: Any = [body.inputs] if isinstance(body.inputs, str) else body.inputs
    is_batch, model = isinstance(given[0], list), call.service.model
    inputs = given if is_batch else [given]
    if model.task == "ner":
        entities = await _entities(call, inputs)
        return entities if is_batch else entities[0]
    top = body.parameters.top_k if body.parameters else None
    labels = getattr(model.predictor, "labels", ())  # those of --label-words, where an entailment model has them
    ranked = [
        [{"label": labels[at], "score": rounded(row[at])} for at in np.argsort(-row, kind="stable")[:top]]
        for row in await _scores(call, inputs, body)
    ]
    # huggingface_hub expects a batch of one, and would keep only the best label of a flat list.
    return ranked if is_batch or body.parameters else ranked[0]


async def rerank(call: Call, body: RerankBody) -> list[dict[str, Any]]:
    if len(call.service.model.labels) != 1:
        raise HTTPException(424, "this model is not a reranker, which gives one score to a pair of texts.")
    scores = (await _scores(call, [[body.query, text] for text in body.texts], body))[:, 0]
    return [
        {"index": at, "score": rounded(scores[at])} | ({"text": body.texts[at]} if body.return_text else {})
        for at in np.argsort(-scores, kind="stable").tolist()
    ]


async def embed(call: Call, body: EmbedBody) -> list[list[float]]:
    if body.parameters is not None:
        raise HTTPException(
            424, f"this route gives embeddings. For the model's {call.service.model.task}, use /records."
        )
    texts = [body.inputs] if isinstance(body.inputs, str) else body.inputs
    return to_seven_places(await embed_texts(call, texts, body.normalize, body.dimensions)).tolist()
