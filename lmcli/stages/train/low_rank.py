"""What `--lora` decides in a run: which weights are still trained whole, and what is noted of the base."""

from pathlib import Path
from typing import Any

import torch

from lmcli import events
from lmcli.errors import InputError
from lmcli.model.files.stored import StoredModel
from lmcli.model.lora import add_lora
from lmcli.model.network import Network
from lmcli.store.adapters import base_reference
from lmcli.store.ownership import check_room_for_adapter


def check_base_stays(source: StoredModel, out: str | Path | None, has_lora: bool) -> None:
    if out is not None and (has_lora or source.adapter) and Path(out).resolve() == source.base.resolve():
        adapter = "the new adapter will need" if has_lora else f"{source.name} needs"
        raise InputError(f"is the base that {adapter}, so it must stay. Choose another -o.", out)


def lora_settings(rank: int, source: StoredModel, out: str | Path | None) -> dict[str, Any]:
    """Those by which the adapter finds its base again. A rank or an `out` that cannot work is refused."""
    if rank > (width := source.config.width):
        raise InputError(f"--lora {rank} is over this model's width, {width}. Ranks of 4 to 64 are usual.")
    if out is not None:
        check_room_for_adapter(Path(out))
    return {"lora": rank, "base": base_reference(source.base), "base_hash": source.base_hash}


def adapt(network: Network, source: StoredModel, settings: dict[str, Any], dtype: torch.dtype) -> None:
    """A fine-tuned head and any new weights are trained whole. For pairs, so are the segments' few vectors."""
    config, known = network.config, dict(source.network.named_parameters())

    def is_whole(name: str) -> bool:
        if name.startswith("transformer."):
            return ".segments." in name and config.segment_count > 1 and bool(settings.get("pairs"))
        return name not in known or (config.classifier is not None and not name.startswith("lm_"))

    whole, count = set(filter(is_whole, dict(network.named_parameters()))), network.parameter_count
    add_lora(network, settings["lora"], settings["plan"]["seed"], dtype, whole)
    trained = sum(weight.numel() for weight in network.parameters() if weight.requires_grad)
    events.note(
        f"LoRA of rank {settings['lora']} trains {trained:,} weights, {trained / count:.1%} as many as the model has."
    )
