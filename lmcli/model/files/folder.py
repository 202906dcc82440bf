"""Model folders: config.json and safetensors weights, as transformers reads and writes them."""

from collections.abc import Container
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from lmcli import events
from lmcli.data.tokenizer import SpecialIds
from lmcli.errors import InputError, LmcliError
from lmcli.model.config import Head, ModelConfig
from lmcli.model.families import FAMILIES, blaming, config_from_json, config_to_json, stored_config
from lmcli.model.families.settings import Settings
from lmcli.model.files.pooling_block import with_pooling_block, without_pooling_block
from lmcli.model.files.weights import StoredWeights, links, write_weights
from lmcli.model.network import Network
from lmcli.store.atomic import read_json, write_json
from lmcli.store.hub import locate
from lmcli.store.model_files import CONFIG_FILE, GENERATION_FILE, OUR_MARK
from lmcli.store.ownership import is_users_own

# Entries about one stored copy of a model, which are untrue of the next.
_COPY_ENTRIES = (
    *("_name_or_path", "transformers_version", "dtype", "torch_dtype", "transformers_weights"),
    *("architectures", "id2label", "label2id", "num_labels", "_num_labels"),
)
# Entries about one trained sequence head.
_HEAD_ENTRIES = ("problem_type", "finetuning_task", "sbert_ce_default_activation_function")
_GENERATION_IDS = ("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id")
# Older models keep these in config.json, where transformers no longer saves them.
_OLD_GENERATION_ENTRIES = (
    *("max_length", "min_length", "num_beams", "length_penalty", "early_stopping", "no_repeat_ngram_size"),
    *("repetition_penalty", "forced_bos_token_id", "forced_eos_token_id"),
)


def locate_model(name: str | Path) -> Path:
    """As `locate`, but a model that we cannot run is refused before its weights are downloaded."""
    return locate(name, vet=lambda folder: stored_config(folder, blamed=name))


def open_weights(folder: Path, entries: dict[str, Any]) -> tuple[ModelConfig, StoredWeights]:
    """The config that `entries` describe, without its heads, and the folder's tensors."""
    config = config_from_json(entries)
    stored = StoredWeights(folder, FAMILIES[config.family])
    if config.family == "t5" and not config.scaled_output and "lm_head.weight" in stored:
        config = replace(config, tied=False)  # transformers 5 calls every T5 tied
    return replace(config, generation=_generation_entries(folder, config)), stored


def load_network(folder: Path) -> Network:
    """The stored model in fp32 on the CPU, in evaluation mode."""
    path = Path(folder, CONFIG_FILE)
    if not path.is_file():
        cause = f"holds no {CONFIG_FILE}" if path.parent.is_dir() else "is not a folder"
        raise InputError(f"{cause}. Name a model folder, or a model on the hub.", folder)
    entries = read_json(path)
    with blaming(path):
        config, stored = open_weights(path.parent, entries)
        network = allocate(with_stored_heads(config, Settings(entries), stored))
    plan = list(links(network.config, network.named_parameters()))
    for link in plan:
        stored.check(link)
    stored.check_rest(config)
    for link in plan:
        stored.fill(link)
    if unused := stored.unused(plan):
        shown = ", ".join(unused[:4]) + (f" and {len(unused) - 4} more" if len(unused) > 4 else "")
        events.warn(f"{folder}: left out stored weights that are no part of a known, whole head: {shown}.")
    return without_pooling_block(network).eval()


def save_network(network: Network, folder: Path, special: SpecialIds) -> None:
    folder, network = Path(folder), with_pooling_block(network)
    entries = config_entries(network.config, special)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise LmcliError(f"cannot be written: {error.strerror}.", folder) from error
    # The weights go first: if they do not fit, an earlier config still matches the earlier weights.
    write_weights(network, folder)
    write_json(folder / CONFIG_FILE, dict(sorted(entries.items())))
    if (config := network.config).generation and "lm" in config.heads and not is_users_own(folder / GENERATION_FILE):
        # transformers takes ids from this file alone, if it is there.
        ids = {key: entries[key] for key in _GENERATION_IDS if entries.get(key) is not None}
        write_json(folder / GENERATION_FILE, ids | config.generation | {OUR_MARK: True})


def with_heads(config: ModelConfig, heads: tuple[Head, ...], labels: tuple[str, ...], **entries: str) -> ModelConfig:
    """The config for new heads. `entries` of config.json say what their outputs mean, in place of the old ones."""
    extra = {key: value for key, value in config.extra.items() if key not in (*_HEAD_ENTRIES, "id2label")}
    pooling = "first" if config.pooling == "normed_mean" and "sequence" not in heads else config.pooling
    return replace(config, heads=heads, labels=labels, pooling=pooling, extra=extra | entries)


def _generation_entries(folder: Path, config: ModelConfig) -> dict[str, Any]:
    if (folder / GENERATION_FILE).is_file():
        entries = read_json(folder / GENERATION_FILE)
    else:
        entries = {key: config.extra.get(key) for key in _OLD_GENERATION_ENTRIES if config.encoder_layers}
    about_the_copy = (*_COPY_ENTRIES, "_from_model_config", OUR_MARK)
    return {key: value for key, value in entries.items() if value is not None and key not in about_the_copy}


def allocate(config: ModelConfig) -> Network:
    try:
        return Network(config)
    except RuntimeError as error:
        raise InputError("describes a model too large for this machine's memory. Check its sizes.") from error


def with_stored_heads(
    config: ModelConfig, settings: Settings, stored: StoredWeights, among: Container[Head] | None = None
) -> ModelConfig:
    classes = [str(name) for name in settings.take("architectures", [])]
    known = FAMILIES[config.family].heads_for(config)
    heads = [head for head in known if (among is None or head in among) and _is_stored(head, config, classes, stored)]
    classifiers = [head for head in heads if "classifier" in known[head].names]
    # The network has one classifier, and a pooler under another head is part of that head.
    surplus = [*classifiers[1:], *(["pooler"] if {"nsp", "sequence", "choice"} & set(heads) else [])]
    heads = [head for head in heads if head not in surplus]

    labels: tuple[str, ...] = ()
    if {"sequence", "token"} & set(heads):
        labels = _labels(settings, stored.row_count(f"{known[classifiers[0]].names['classifier']}.weight"))
    stale = _COPY_ENTRIES if "sequence" in heads else (*_COPY_ENTRIES, *_HEAD_ENTRIES)
    extra = {key: value for key, value in config.extra.items() if key not in stale and value is not None}
    if extra.keys() & set(_HEAD_ENTRIES):
        extra["id2label"] = _id2label(labels)  # tells a later save which head those entries were about
    return replace(config, heads=tuple(heads), labels=labels, extra=extra)


def _is_stored(head: Head, config: ModelConfig, classes: list[str], stored: StoredWeights) -> bool:
    suffix = FAMILIES[config.family].heads_for(config)[head].class_suffix
    is_named = suffix is None or any(name.endswith(suffix) for name in classes)
    # Weights cannot tell one kind of classifier from another, nor vouch for a head that has none of its own.
    if head == "lm" and config.tied and not config.lm_bias:
        is_bare = config.encoder_layers > 0 and all(name.endswith("Model") for name in classes)  # as bart-base is
        is_named = is_named or not classes or is_bare
    elif head in ("lm", "nsp") or (head == "span" and head not in config.transform_before):
        is_named = True
    if not is_named:
        return False
    probe = allocate(replace(config, layers=1, encoder_layers=0, heads=(head,), labels=("",)))
    own = (entry for entry in probe.named_parameters() if not entry[0].startswith("transformer."))
    return all(map(stored.holds, links(probe.config, own)))


def _labels(settings: Settings, count: int) -> tuple[str, ...]:
    names = settings.take("id2label", {}) or {str(index): f"LABEL_{index}" for index in range(count)}
    if names.keys() != {str(index) for index in range(count)}:
        raise InputError(
            f"id2label must name the ids 0 to {count - 1}, one for each output of the stored classifier. "
            "Correct it, or take it out."
        )
    return tuple(str(names[str(index)]) for index in range(count))


def _id2label(labels: tuple[str, ...]) -> dict[str, str]:
    return {str(index): label for index, label in enumerate(labels)}


def _class_names(config: ModelConfig) -> list[str]:
    family = FAMILIES[config.family]
    suffixes = [family.heads_for(config)[head].class_suffix for head in config.heads]
    if set(suffixes) == {"ForMaskedLM", "ForNextSentencePrediction"}:
        suffixes = ["ForPreTraining"]
    return [family.class_prefix + suffix for suffix in list(filter(None, suffixes)) or ["Model"]]


def _special_entries(config: ModelConfig, special: SpecialIds) -> dict[str, Any]:
    """Every role is written, null if need be: a family's default id may lie outside this vocabulary."""
    entries: dict[str, Any] = {}
    for role, index in special._asdict().items():
        earlier = config.extra.get(key := f"{role}_token_id")
        # A chat model may list several ids that end a text.
        entries[key] = earlier if index is None or (isinstance(earlier, list) and index in earlier) else index
    if entries["pad_token_id"] is None and config.causal and "sequence" in config.heads:
        entries["pad_token_id"] = special.eos  # transformers finds the last token of a row by the pad id
    return entries


def config_entries(config: ModelConfig, special: SpecialIds) -> dict[str, Any]:
    computation = config_to_json(config)
    _check_expressible(config, computation)
    id2label = _id2label(config.labels)
    same_head = "sequence" in config.heads and config.extra.get("id2label", id2label) == id2label
    stale = (*_COPY_ENTRIES, *(() if same_head else _HEAD_ENTRIES))
    stale += _OLD_GENERATION_ENTRIES if config.encoder_layers else ()
    entries = {key: value for key, value in config.extra.items() if key not in stale}
    entries |= _special_entries(config, special) | computation
    entries |= {"architectures": _class_names(config), "dtype": "float32", "torch_dtype": "float32"}
    if {"sequence", "token"} & set(config.heads):
        entries["id2label"] = id2label
        entries["label2id"] = {label: index for index, label in enumerate(config.labels)}
    return entries


def _check_expressible(config: ModelConfig, computation: dict[str, Any]) -> None:
    """A folder that would load as another model is never written."""
    read_back = asdict(replace(config_from_json(computation), heads=config.heads, labels=config.labels))
    lost = [name for name, value in asdict(config).items() if not isinstance(value, dict) and value != read_back[name]]
    lost += [f"{head} head" for head in config.heads if head not in FAMILIES[config.family].heads_for(config)]
    if lost:
        raise LmcliError(f"a {config.family} folder cannot hold this model's {', '.join(lost)}.")
