"""Prompts in, text out, for a decoder or an encoder-decoder."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import asdict, fields, replace
from functools import cached_property, partial
from itertools import groupby
from typing import Any, Self

import numpy as np
import torch

from lmcli import events
from lmcli.data.order import seeded
from lmcli.data.records import Record
from lmcli.data.tokenizer import Tokenizer
from lmcli.data.tokenizer.chat import ChatTemplate
from lmcli.errors import InputError
from lmcli.model.config import ModelConfig
from lmcli.model.files.stored import StoredModel
from lmcli.model.generation.batch import first_logits, generate
from lmcli.model.generation.decoding import Decoding, declared_search, end_ids
from lmcli.model.network import Network
from lmcli.options.fields import as_tuple
from lmcli.options.inference import InferenceOptions
from lmcli.tasks.base import BatchRunner, Prediction, Predictor, rounded, texts_of
from lmcli.tasks.generating.draft import Draft, text_after

_SAMPLING = ("temperature", "top_k", "top_p")
_SEARCH = ("max_new_tokens", "min_new_tokens", "beams", "length_penalty", "repetition_penalty", "no_repeat_ngram")
GENERATION_FLAGS = (*_SAMPLING, *_SEARCH, "stop", "top", "chat", "system")
_TEMPERATURE, _CONTINUATION_TOKENS, _ANSWER_TOKENS = 0.8, 50, 256
# Gets a record's text, and each piece of its completion as it is written, when that record is answered alone.
watcher: ContextVar[Callable[[str, str], object] | None] = ContextVar("watcher", default=None)


def with_start(tokenizer: Tokenizer, ids: Sequence[int] | np.ndarray) -> np.ndarray:
    """The template's opening tokens alone: a text that goes on must not get those that close one."""
    return np.concatenate([tokenizer.wrap([])[0][: tokenizer.prefix_length], np.asarray(ids, np.int64)])


def _decoding(model: StoredModel, options: InferenceOptions, is_answer: bool, is_chat: bool) -> Decoding:
    """An answer is searched for as the model declares. A continuation is sampled."""
    config, given = model.config, options.changed_among(*_SAMPLING, *_SEARCH)
    chosen: dict[str, Any] = {"max_new_tokens": _ANSWER_TOKENS if is_answer or is_chat else _CONTINUATION_TOKENS}
    chosen |= declared_search(config) if is_answer else {}
    if given.get("temperature", "top_k" in given or "top_p" in given or not (is_answer or "beams" in given)):
        chosen |= {"temperature": _TEMPERATURE, "beams": 1}
    if "max_new_tokens" not in given:
        chosen["max_new_tokens"] = max(chosen["max_new_tokens"], given.get("min_new_tokens", 0))
    return Decoding(**chosen | given, end_ids=end_ids(config, model.tokenizer.special.eos))


class Completion(Predictor):
    @classmethod
    def of(cls, model: StoredModel, options: InferenceOptions) -> Self:
        is_answer = model.config.encoder_layers > 0 or (options.task or model.settings.get("task")) == "seq2seq"
        length = model.sequence_length(options.max_length)
        task = cls(model.tokenizer, length, model.config, _decoding(model, options, is_answer, False), options.seed)
        if not is_answer:
            task.chat_limit = _decoding(model, options, is_answer, True).max_new_tokens
        task.stops, task.top = as_tuple(options.stop), options.changed().get("top")
        task.is_chat, task.system = options.chat or options.system is not None, options.system
        task.is_answer = is_answer
        if options.length_penalty is not None and task.decoding.beams == 1:
            events.warn("--length-penalty has no effect without --beams.")
        if task.is_chat and not model.tokenizer.chat_template:
            raise InputError("has no chat template. Leave out --chat and --system, or name a chat model.", model.name)
        return task

    @classmethod
    def with_defaults(cls, tokenizer: Tokenizer, max_length: int, config: ModelConfig, max_new_tokens: int) -> Self:
        """Greedy."""
        forced = {name: value for name, value in declared_search(config).items() if name.startswith("forced")}
        decoding = Decoding(max_new_tokens, end_ids=end_ids(config, tokenizer.special.eos), **forced)
        return cls(tokenizer, max_length, config, decoding)

    def __init__(self, tokenizer: Tokenizer, max_length: int, config: ModelConfig, decoding: Decoding, seed: int = 0):
        super().__init__(tokenizer, max_length)
        self.has_encoder = config.encoder_layers > 0
        if self.has_encoder and decoding.max_new_tokens > config.longest:
            decoding = replace(decoding, max_new_tokens=config.max_length)
        self.decoding, self.seed, self.samples = decoding, seed, decoding.temperature > 0
        self.chat_limit = decoding.max_new_tokens
        self.stops: Sequence[str] = ()
        self.top: int | None = None
        self.is_answer, self.is_chat = True, False
        self.system: str | None = None
        self._has_noted_chat = False

    @property
    def protocol(self) -> dict[str, Any]:
        """The settings that are not at their neutral values, beside the main ones."""
        neutral = {own.name: own.default for own in fields(Decoding) if own.name not in ("beams", "temperature")}
        shown = {name: value for name, value in asdict(self.decoding).items() if value != neutral.get(name, ...)}
        shown |= {name: value for name, value in (("stop", self.stops), ("system", self.system)) if value}
        shown |= {"seed": self.seed} if self.decoding.temperature else {}
        return {name: list(value) if isinstance(value, tuple) else value for name, value in shown.items()}

    @property
    def chat_decoding(self) -> Decoding:
        """Many models end a turn with another special token than those that they declare."""
        markers = set(self.tokenizer.special_ids.tolist()) - {self.tokenizer.special.unk}
        ends = tuple(sorted({*self.decoding.end_ids, *markers}))
        return replace(self.decoding, end_ids=ends, max_new_tokens=self.chat_limit)

    @cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer)

    def prompt_of(self, ids: Sequence[int]) -> np.ndarray:
        """Of a plain text that fits."""
        if self.has_encoder:
            return self.tokenizer.wrap(ids)[0]
        return with_start(self.tokenizer, ids or [self.tokenizer.separator_id])

    def _text(self, prompt: np.ndarray, tokens: list[int]) -> str:
        if self.has_encoder:  # BART begins with <s>. T5's sentinels stay, as they say which blank is filled
            return self.tokenizer.decode([token for token in tokens if token not in self.tokenizer.special])
        return text_after(self.tokenizer, prompt, tokens)

    def draft(self, prompt: np.ndarray, limit: int, random: np.random.Generator | None, **rest: Any) -> Draft:
        return Draft(prompt, limit, random, decode=partial(self._text, prompt), **rest)

    def _read_top(self, network: Network, prompts: list[np.ndarray]) -> list[np.ndarray]:
        """For each prompt, [2, top]: probabilities and ids."""
        probabilities = first_logits(network, prompts).softmax(dim=-1)[:, : self.tokenizer.vocab_size]
        best = probabilities.topk(min(self.top or 1, probabilities.shape[1]))
        return list(torch.stack([best.values, best.indices.float()], dim=1).cpu().numpy())

    def _candidate(self, prompt: np.ndarray, score: float, token: float) -> Prediction:
        return {"token": self._text(prompt, [int(token)]) or self.tokenizer.token(int(token)), "score": rounded(score)}

    def complete(
        self, prompts: Sequence[np.ndarray], run: BatchRunner, records: Sequence[Record] = (), is_chat: bool = False
    ) -> list[str]:
        decoding = self.chat_decoding if is_chat else self.decoding
        # A generator for each prompt: what it gets does not depend on its batch.
        drafts = [self.draft(prompt, decoding.max_new_tokens, None, stops=self.stops) for prompt in prompts]
        for number, draft in enumerate(drafts if decoding.temperature else (), self.answered_before + 1):
            draft.random = seeded(self.seed, number)
        if len(records) == 1 and (watch := watcher.get()):
            drafts[0].hand_over = lambda text, _: watch(records[0].whole_text, text)

        def read(network: Network, queue: list[Draft]) -> list[np.ndarray]:
            generate(network, sorted(queue, key=lambda own: -len(own.prompt)), decoding, self.max_length)
            return [np.array([own.ending == "length", *own.tokens], np.int64) for own in queue]

        for draft, (is_cut, *tokens) in zip(drafts, map(np.ndarray.tolist, run(read, drafts)), strict=True):
            draft.tokens = tokens  # which another rank may have written
            self.counts["unfinished"] += is_cut and (self.is_answer or is_chat)
        return [draft.text for draft in drafts]

    def predict_ids(
        self, prompts: Sequence[np.ndarray], run: BatchRunner, records: Sequence[Record] = (), is_chat: bool = False
    ) -> list[Prediction | None]:
        found: list[Prediction] = [{"completion": text} for text in self.complete(prompts, run, records, is_chat)]
        if self.top:
            for prediction, prompt, best in zip(found, prompts, run(self._read_top, prompts), strict=True):
                prediction["candidates"] = [self._candidate(prompt, *pair) for pair in best.T]
        return list(found)

    def chat_prompt(self, messages: Sequence[tuple[str, str]]) -> np.ndarray:
        has_system = self.system is None or messages[0][0] == "system"
        return np.array(self.template.ids([("system", self.system or "")] * (not has_system) + [*messages]), np.int64)

    def _chat_ids(self, record: Record) -> np.ndarray:
        return self.chat_prompt(record.messages or [("user", record.whole_text)])

    def problem(self, record: Record) -> str | None:
        if not (self.is_chat or record.messages):
            return super().problem(record)
        try:
            length = len(self._chat_ids(record))
        except InputError as error:
            return error.cause
        if length > self.max_length:
            return f"has {length:,} tokens as a chat, and the model reads {self.max_length:,}. Shorten it."
        return super().problem(record)

    def predict(self, records: Sequence[Record], run: BatchRunner) -> list[Prediction | None]:
        found: list[Prediction | None] = []
        before = self.answered_before
        for is_chat, alike in groupby(records, lambda record: self.is_chat or bool(record.messages)):
            own = list(alike)
            prompts = list(map(self._chat_ids, own)) if is_chat else self._plain_ids(own)
            found += self.predict_ids(prompts, run, records, is_chat)
            self.answered_before += len(own)
        self.answered_before = before
        return found

    def _plain_ids(self, records: Sequence[Record]) -> list[np.ndarray]:
        if self.tokenizer.chat_template and not self._has_noted_chat:
            self._has_noted_chat = True
            events.note("This is a chat model, and it only continues plain text. To ask it something, add --chat.")
        prompts, room = [], self.room()
        for ids in (self.ids_of if self.has_encoder else self.ends_of)(texts_of(records), self.overlong):
            self.counts["cut"] += len(ids) > room
            prompts.append(self.prompt_of(ids[:room] if self.has_encoder else ids[-room:]))
        return prompts

    def report_cuts(self, what: str) -> None:
        if count := self.counts["unfinished"]:
            events.warn(f"{count:,} answers were cut off at {self.chat_limit} tokens. --max-new-tokens allows more.")
        super().report_cuts(what)
