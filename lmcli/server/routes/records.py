"""lmcli's own route, which answers any task as `predict` does."""

from typing import Any, Literal

from pydantic import Field

from lmcli.errors import InputError
from lmcli.inference.loaded import with_lists
from lmcli.server.endpoint import Body
from lmcli.server.service import Call


class Settings(Body):
    """The options of `predict` that a request may change. They check their own ranges."""

    top: int | None = Field(default=None, le=100)
    min_score: float | None = None
    max_new_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_new_tokens: int | None = None
    beams: int | None = Field(default=None, le=16)
    repetition_penalty: float | None = None
    chat: bool | None = None
    seed: int | None = Field(default=None, lt=2**63)
    on_error: Literal["stop", "keep"] | None = None


class RecordsBody(Body):
    records: list[Any] = Field(min_length=1)
    options: Settings = Settings()


async def records(call: Call, body: RecordsBody) -> dict[str, Any]:
    call.admit(len(body.records))
    for number, record in enumerate(body.records, 1):
        if not isinstance(record, str | dict | list):
            raise InputError("is neither a text, a pair of texts nor an object.", line=number)
    service, model, changes = call.service, call.service.model, body.options.model_dump(exclude_none=True)
    keeps_errors = changes.pop("on_error", service.options.on_error) == "keep"
    if misfits := changes.keys() - {"seed", *model.spec.flags}:
        raise InputError(f"the option {min(misfits)} does not apply to {model.spec.variant or model.task}.")
    call.check_new_tokens(max(body.options.max_new_tokens or 0, body.options.min_new_tokens or 0))
    model = service.model_with(**changes) if changes else model
    # What is drawn at random follows from a record's place in its batch, so such a request has a batch to itself.
    is_random = model.predictor.samples or bool(service.options.shots)
    answers = await call.answers(model, call.records(model, body.records), is_random)
    if not keeps_errors and (first := next((error for _, _, error in answers if error), None)):
        raise first
    return {"predictions": [{"error": error.cause} if error else with_lists(own) for _, own, error in answers]}
