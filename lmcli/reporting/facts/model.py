"""What a model, a checkpoint or an unfinished run is, from its small files and its weights' headers."""

import math
from collections import Counter
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from lmcli.errors import InputError
from lmcli.model.config import ModelConfig
from lmcli.model.families import FAMILIES, blaming, config_from_json
from lmcli.reporting.html.curves import thinned
from lmcli.reporting.runs import Run
from lmcli.store.adapters import base_name, is_adapter, merged_entries, read_adapter_config
from lmcli.store.atomic import read_json
from lmcli.store.model_files import (
    ADAPTER_WEIGHTS_FILE,
    CONFIG_FILE,
    INDEX_FILE,
    MERGED_CONFIG_FILE,
    WEIGHTS_FILE,
    read_shard_names,
)

_CURVE_POINTS = 40
_SHAPE = ("layers", "width", "attention_heads", "key_value_heads", "mlp_width", "vocab_size", "max_length", "causal")


def _tensor_shapes(folder: Path) -> dict[str, tuple[int, ...]]:
    """Of the vectors and matrices of floats: a published file may also hold masks and position ids."""
    is_sharded = (folder / INDEX_FILE).is_file() and not (folder / WEIGHTS_FILE).is_file()
    single = ADAPTER_WEIGHTS_FILE if is_adapter(folder) else WEIGHTS_FILE
    shapes = {}
    for name in read_shard_names(folder / INDEX_FILE) if is_sharded else [single]:
        if not (folder / name).is_file():
            return {}
        try:
            with safe_open(folder / name, "numpy") as file:
                for key in file.keys():  # noqa: SIM118 (it is no dict)
                    tensor = file.get_slice(key)
                    if "F" in tensor.get_dtype() and len(tensor.get_shape()) in (1, 2):
                        shapes[key] = tuple(tensor.get_shape())
        except SafetensorError as error:
            raise InputError("is damaged or cut short. Fetch it or train it again.", folder / name) from error
    return shapes


def parameter_count(folder: Path, config: ModelConfig) -> int | None:
    """A tensor that is tied counts once, though it may be stored under both names."""
    shapes = _tensor_shapes(folder)
    output = FAMILIES[config.family].heads["lm"].names["lm_output"]
    twins = [f"{output}.bias", *([f"{output}.weight"] if config.tied else [])]
    twins += [name for name in shapes if name.removesuffix(".weight").endswith(FAMILIES[config.family].token_copies)]
    copies = Counter(shapes.values())
    own = (shape for name, shape in shapes.items() if name not in twins or copies[shape] == 1)
    return sum(map(math.prod, own)) or None


def model_entries(folder: Path) -> tuple[ModelConfig, dict[str, Any]]:
    """The config of a model, or of an adapter together with its base."""
    entries = merged_entries(folder) if is_adapter(folder) else read_json(folder / CONFIG_FILE)
    with blaming(folder if is_adapter(folder) else folder / CONFIG_FILE):
        return config_from_json(entries), entries


def stored_facts(folder: Path) -> dict[str, Any]:
    config, entries = model_entries(folder)
    facts = {
        "family": config.family,
        "architectures": entries.get("architectures") or [],
        "shape": {name: getattr(config, name) for name in _SHAPE}
        | ({"encoder_layers": config.encoder_layers} if config.encoder_layers else {}),
        "parameters": parameter_count(folder, config),
    }
    if is_adapter(folder):  # the parameters are then its own, and the base's class and labels may not be
        facts["architectures"] = []
        facts["adapter"] = {"base": base_name(folder), "rank": read_adapter_config(folder)["r"]}
    has_config = (folder / CONFIG_FILE).is_file() or (folder / MERGED_CONFIG_FILE).is_file()
    if has_config and isinstance(names := entries.get("id2label"), dict):
        facts["labels"] = [names[index] for index in sorted(names, key=lambda index: (len(index), index))]
    return facts


def lineage(run: Run) -> list[dict[str, Any]]:
    """The stages that led to the run, oldest first. Of one that is published, or gone, only the name is known."""
    stage = {"path": str(run.folder), "task": run.task, "data": run.sources}
    stage |= {name: run.progress[name] for name in ("steps", "tokens")}
    if not run.settings.get("model") or run.settings.get("from_scratch"):
        return [stage | {"from_scratch": True}]
    parent = run.parent()
    return [*(lineage(parent) if parent else [{"path": run.settings["model"]}]), stage]


def run_facts(run: Run) -> dict[str, Any]:
    manifest, settings, plan = run.manifest, run.settings, run.plan
    facts: dict[str, Any] = {"finished": manifest.finished, "task": run.task}
    stored = [
        folder for folder in (*run.checkpoints, run.folder) if (folder / CONFIG_FILE).is_file() or is_adapter(folder)
    ]
    if stored:
        facts |= stored_facts(stored[-1])
    elif shape := settings.get("shape"):  # nothing is saved yet
        facts |= {"family": shape["arch"], "shape": {name: shape[name] for name in ("layers", "width")}}
    training = {name: value for name, value in run.progress.items() if name != "metrics"}
    training |= {"planned_steps": plan.get("steps"), "recipe": settings.get("recipe")}
    training |= {name: plan.get(name) for name in ("batch", "optimizer", "lr", "seed")}
    training |= {"max_length": settings.get("max_length"), "hardware": settings.get("hardware")}
    training |= {"lora": settings["lora"]} if "lora" in settings else {}
    return facts | {
        "metrics": run.metrics,
        "training": training,
        "loss_curve": [list(point) for point in thinned(run.curve("loss"), _CURVE_POINTS)],
        "lineage": lineage(run),
        "checkpoints": list(map(str, run.checkpoints)),
        "command": run.command,
    }
