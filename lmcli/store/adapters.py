"""A LoRA adapter's folder, in peft's format: what its config asks for, and where its base model is. No torch."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from lmcli.errors import InputError, LmcliError
from lmcli.store.atomic import read_json
from lmcli.store.hub import TOKENIZER_FILES, Vet, locate, pinned
from lmcli.store.manifest import read_manifest, tensors_hash
from lmcli.store.model_files import ADAPTER_CONFIG_FILE, CONFIG_FILE, INDEX_FILE, MERGED_CONFIG_FILE, WEIGHTS_FILE

_TYPES: dict[str, Any] = {
    "base_model_name_or_path": str,
    "revision": str,
    "task_type": str,
    "auto_mapping": dict,
    "r": int,
    "lora_alpha": int | float,
    "rank_pattern": dict,
    "alpha_pattern": dict,
    "use_rslora": bool,
    "modules_to_save": list,
}
# The stored tensors tell what these did, or they only matter in training. Any other entry that is switched on
# belongs to a variant of LoRA, and peft keeps adding those.
_WITHOUT_EFFECT = (
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "bias", "fan_in_fan_out"),
    *("ensure_weight_tying", "modules_to_tie", "target_modules_to_tie", "lora_dropout", "inference_mode"),
    *("peft_type", "peft_version", "megatron_core", "qalora_group_size", "eva_config", "runtime_config"),
)
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")  # the others change the base's weights as well
MERGE_IT = "Merge the adapter into its base with peft's merge_and_unload(), and name the saved model."


def is_adapter(folder: Path) -> bool:
    """A folder that also has a whole model's weights is that model."""
    has_weights = (folder / WEIGHTS_FILE).is_file() or (folder / INDEX_FILE).is_file()
    return (folder / ADAPTER_CONFIG_FILE).is_file() and not has_weights


def read_adapter_config(folder: Path) -> dict[str, Any]:
    """The entries that are set. An adapter that is no plain LoRA is refused."""
    path = folder / ADAPTER_CONFIG_FILE
    entries = {key: value for key, value in read_json(path).items() if value is not None}
    if (kind := entries.get("peft_type")) != "LORA":
        raise InputError(f"its peft_type is {json.dumps(kind)}, and only LORA is implemented.", path)
    # lmcli's own adapters list their layers only to add or drop the pooling block.
    known = (*_TYPES, *_WITHOUT_EFFECT, *(["layer_replication"] if read_manifest(folder) else []))
    for key, value in entries.items():
        if not isinstance(value, _TYPES.get(key, object)):
            raise InputError(f"is damaged: {key} cannot be {json.dumps(value)}.", path)
        if value not in _PLAIN_STARTS if key == "init_lora_weights" else value and key not in known:
            raise InputError(f"{key} = {json.dumps(value)} is not implemented. {MERGE_IT}", path)
    if not entries.get("base_model_name_or_path"):
        raise InputError("names no base model. Set base_model_name_or_path to its folder or its name on the hub.", path)
    return {"r": 8, "lora_alpha": 8} | entries


def base_name(folder: Path) -> str:
    """A folder, or NAME[@REVISION] on the hub."""
    entries, manifest = read_adapter_config(folder), read_manifest(folder)
    name = entries["base_model_name_or_path"]
    if os.path.isdir(name):  # noqa: PTH112 (it takes any name)
        return name
    if not Path(name).is_absolute():
        return f"{name}@{entries['revision']}" if entries.get("revision") else name
    moved = manifest.settings.get("base", name) if manifest else name  # the manifest follows a project that has moved
    return moved if os.path.isdir(moved) else name  # noqa: PTH112


def base_reference(folder: Path) -> str:
    """A name that finds this very model from any other folder."""
    return pinned(folder) or str(folder.resolve())


def locate_base(folder: Path, *, weights: bool = True, vet: Vet | None = None) -> Path:
    """With `weights`, the base of an adapter that lmcli made is checked to be the one that it was trained on."""
    name, path = base_name(folder), folder / ADAPTER_CONFIG_FILE
    try:
        base = locate(name, weights=weights, vet=vet)
    except LmcliError as error:
        cause = f"its base model cannot be used: {error} base_model_name_or_path says where the base is."
        raise type(error)(cause, path) from error
    if is_adapter(base):
        raise InputError(f"its base model {name} is an adapter too. {MERGE_IT}", path)
    manifest = read_manifest(folder)
    if weights and manifest and (known := manifest.settings.get("base_hash")) and known != tensors_hash(base):
        cause = f"its base model {name} has other weights than those that the adapter was trained on."
        raise InputError(f"{cause} Set base_model_name_or_path to a copy of the earlier ones.", path)
    return base


def merged_entries(folder: Path, base: Path | None = None) -> dict[str, Any]:
    """config.json of the base with the adapter applied. peft stores none, but some people add one for the labels."""
    if (folder / MERGED_CONFIG_FILE).is_file():
        return read_json(folder / MERGED_CONFIG_FILE)
    own = read_json(folder / CONFIG_FILE) if (folder / CONFIG_FILE).is_file() else {}
    labels = {key: own.get(key) for key in ("id2label", "problem_type")} if "id2label" in own else {}
    return read_json((base or locate_base(folder, weights=False)) / CONFIG_FILE) | labels


def holder_of_tokenizer(folder: Path) -> Path:
    """An adapter that brings no tokenizer uses its base's."""
    has_own = not is_adapter(folder) or any((folder / name).is_file() for name in TOKENIZER_FILES)
    return folder if has_own else locate_base(folder, weights=False)


def with_local_base(folder: Path) -> list[Path]:
    """The folders that are read for this model, apart from the hub's cache."""
    with suppress(InputError, OSError):  # whoever opens the model will explain
        if is_adapter(folder) and (base := Path(base_name(folder))).is_dir():
            return [folder, base]
    return [folder]
