"""How the next token is chosen, and when a text ends."""

from dataclasses import dataclass
from typing import Any, Literal

from lmcli import events
from lmcli.errors import InputError
from lmcli.model.config import ModelConfig
from lmcli.model.families import blaming
from lmcli.model.families.settings import Settings
from lmcli.store.model_files import GENERATION_FILE

# Entries that would change what transformers writes, with their neutral values.
_NOT_IMPLEMENTED = {
    **dict.fromkeys(("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "sequence_bias", "stop_strings")),
    **dict.fromkeys(("force_words_ids", "exponential_decay_length_penalty", "encoder_no_repeat_ngram_size")),
    **dict.fromkeys(("penalty_alpha", "renormalize_logits")),
    **dict.fromkeys(("num_beam_groups", "encoder_repetition_penalty"), 1),
}


@dataclass(frozen=True)
class Decoding:
    max_new_tokens: int
    temperature: float = 0.0  # 0 is greedy
    top_k: int | None = None
    top_p: float | None = None
    end_ids: tuple[int, ...] = ()
    min_new_tokens: int = 0
    repetition_penalty: float = 1.0
    no_repeat_ngram: int = 0
    beams: int = 1
    length_penalty: float = 1.0  # a finished beam's log-probability is divided by its length to this power
    # True ends a search as soon as `beams` texts are finished; "never" only when no beam could still win.
    early_stopping: bool | Literal["never"] = False
    forced_first: tuple[int, ...] = ()
    forced_last: tuple[int, ...] = ()  # of a text that reaches its limit


def _ids(entries: dict[str, Any], key: str, config: ModelConfig) -> tuple[int, ...]:
    given = entries.get(key)
    listed = given if isinstance(given, list) else [] if given is None else [given]
    if not all(type(index) is int for index in listed):
        raise InputError(f"the model's {key} must be a token id or a list of them, not {given!r}. Correct it.")
    return tuple(index for index in listed if 0 <= index < config.vocab_size)  # a family's default may lie outside


def end_ids(config: ModelConfig, *others: int | None) -> tuple[int, ...]:
    """Every token that the model says ends a text, in either of its files."""
    declared = (_ids(entries, "eos_token_id", config) for entries in (config.extra, config.generation))
    return tuple(sorted({index for ids in (*declared, others) for index in ids if index is not None}))


def declared_search(config: ModelConfig) -> dict[str, Any]:
    """The fields of `Decoding` that a model's generation_config.json sets. Its sampling is left out."""
    entries, settings = config.generation, Settings(config.generation)
    if unused := [key for key, neutral in _NOT_IMPLEMENTED.items() if entries.get(key) and entries[key] != neutral]:
        events.warn(f"The model's {GENERATION_FILE} sets {', '.join(unused)}, which lmcli does not implement.")
    with blaming(GENERATION_FILE):
        # An encoder-decoder's lengths count the decoder's first token, and a decoder's would count its prompt.
        shortest, longest = (settings.take(key, 1) - 1 for key in ("min_length", "max_length"))
        shortest, longest = (shortest, longest) if config.encoder_layers else (0, 0)
        penalty, stopping = entries.get("length_penalty"), entries.get("early_stopping")  # one may be below 0
        found: dict[str, Any] = {
            "max_new_tokens": settings.take("max_new_tokens", longest),
            "min_new_tokens": settings.take("min_new_tokens", max(0, shortest)),
            "repetition_penalty": settings.take("repetition_penalty", 1.0) or 1.0,
            "no_repeat_ngram": settings.take("no_repeat_ngram_size", 0),
            "beams": settings.take("num_beams", 1) or 1,
            "length_penalty": penalty if type(penalty) in (int, float) else settings.take("length_penalty", 1.0),
            "early_stopping": stopping if stopping == "never" else settings.take("early_stopping", False),
            "forced_first": _ids(entries, "forced_bos_token_id", config) if config.encoder_layers else (),
            "forced_last": _ids(entries, "forced_eos_token_id", config),
        }
    return {name: value for name, value in found.items() if name != "max_new_tokens" or value > 0}
