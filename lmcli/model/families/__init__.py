"""The model families, and the translation between their config.json and a `ModelConfig`."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lmcli.errors import InputError
from lmcli.model.config import ModelConfig
from lmcli.model.families.decoders.gpt1 import GPT1
from lmcli.model.families.decoders.gpt2 import GPT2
from lmcli.model.families.decoders.llama import LLAMA
from lmcli.model.families.decoders.qwen import QWEN2, QWEN3
from lmcli.model.families.encoder_decoders.bart import BART
from lmcli.model.families.encoder_decoders.t5 import T5
from lmcli.model.families.encoders.albert import ALBERT
from lmcli.model.families.encoders.bert import BERT
from lmcli.model.families.encoders.deberta import DEBERTA
from lmcli.model.families.encoders.distilbert import DISTILBERT
from lmcli.model.families.encoders.electra import ELECTRA
from lmcli.model.families.encoders.modernbert import MODERNBERT
from lmcli.model.families.encoders.mpnet import MPNET
from lmcli.model.families.encoders.roberta import ROBERTA, XLM_ROBERTA
from lmcli.model.families.settings import Settings, refuse
from lmcli.store.atomic import read_json
from lmcli.store.model_files import CONFIG_FILE

_ENCODERS = BERT, DISTILBERT, ROBERTA, XLM_ROBERTA, MODERNBERT, MPNET, DEBERTA, ELECTRA, ALBERT
FAMILIES = {family.model_type: family for family in (*_ENCODERS, GPT1, GPT2, LLAMA, QWEN2, QWEN3, T5, BART)}
# `auto_map` names Python code that comes with a model and replaces its family's.
_REQUIRED_OF_ALL: dict[str, Any] = {
    "add_cross_attention": False,
    "is_encoder_decoder": False,
    "quantization_config": None,
    "pruned_heads": {},
    "auto_map": {},
}
_BILSTM_KEY = "lmcli_bilstm_width"


def config_from_json(entries: Mapping[str, Any]) -> ModelConfig:
    """The config with no heads: only the stored weights can tell which there are."""
    settings = Settings(entries)
    model_type = settings.take("model_type", "")
    if model_type not in FAMILIES:
        cause = f"the model family {model_type!r} is not implemented" if model_type else "has no model_type"
        raise InputError(f"{cause}. lmcli reads {', '.join(FAMILIES)}.")
    family = FAMILIES[model_type]
    for key, implemented in {**_REQUIRED_OF_ALL, **family.required}.items():
        settings.require(key, implemented)

    fields = {**family.fixed, "bilstm_width": settings.take(_BILSTM_KEY, 0)}
    for name, (key, default) in family.keys.items():
        if name.endswith("activation"):
            fields[name] = settings.choose(key, default, family.activations)
        else:
            fields[name] = settings.take(key, default)
    width, head_count = fields["width"], fields["attention_heads"]
    if not head_count or (width % head_count and "head_size" not in fields):
        raise InputError(f"a width of {width} does not split into {head_count} heads. Correct one of them.")
    fields = {"key_value_heads": head_count, "head_size": width // head_count} | fields
    fields |= family.derive(settings, fields)
    settings.require("is_causal", fields.get("causal", False))
    if settings.remaining.get("is_decoder") and not fields.get("causal"):
        refuse("is_decoder", True)
    return ModelConfig(family=model_type, **fields, extra=settings.remaining)


@contextmanager
def blaming(path: str | Path) -> Iterator[None]:
    """An error that names no file names this one."""
    try:
        yield
    except InputError as error:
        raise InputError(error.cause, error.path or path, error.line) from error


def stored_config(folder: Path, blamed: str | Path | None = None) -> ModelConfig:
    """Without the heads, which take torch to tell."""
    with blaming(blamed or folder / CONFIG_FILE):
        return config_from_json(read_json(folder / CONFIG_FILE))


def config_to_json(config: ModelConfig) -> dict[str, Any]:
    """The entries that decide the computation; `config.extra` and the heads are left to the caller."""
    family = FAMILIES[config.family]
    spellings = {ours: name for name, ours in reversed(list(family.activations.items()))}
    entries: dict[str, Any] = {"model_type": config.family}
    for name, (key, _) in family.keys.items():
        value = getattr(config, name)
        entries[key] = spellings.get(value, value) if name.endswith("activation") else value
    return entries | family.describe(config) | ({_BILSTM_KEY: config.bilstm_width} if config.bilstm_width else {})
