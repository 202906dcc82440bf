"""Writing what a LoRA run has changed in its base, as an adapter that peft loads."""

import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lmcli.data.tokenizer import SpecialIds
from lmcli.model.config import ModelConfig
from lmcli.model.families import FAMILIES, stored_config
from lmcli.model.files.adapter import GENERATION_ENTRY, HEADS_ENTRY, HEADS_OF_TASK, PREFIX, Adapter
from lmcli.model.files.folder import config_entries
from lmcli.model.files.pooling_block import with_pooling_block
from lmcli.model.files.weights import TOKENS, Link, StoredWeights, links, write_tensors
from lmcli.model.lora import ALPHA, FACTORS, LoraLinear, lora_layers
from lmcli.model.network import Network
from lmcli.store.adapters import base_reference
from lmcli.store.atomic import make_folder, write_json
from lmcli.store.hub import pinned
from lmcli.store.model_files import ADAPTER_CONFIG_FILE, ADAPTER_WEIGHTS_FILE, MERGED_CONFIG_FILE


def _module_of(name: str) -> str:
    """peft saves the whole of a module called `classifier`, and RoBERTa's has two layers."""
    return "classifier" if name.startswith("classifier.") else name.rpartition(".")[0]


def _task_entries(config: ModelConfig, class_name: str) -> dict[str, Any]:
    head, task = config.classifier or "lm", None
    if head == "lm" and config.causal:
        task = "SEQ_2_SEQ_LM" if config.encoder_layers else "CAUSAL_LM"
    elif head != "lm" and FAMILIES[config.family].heads_for(config)[head].class_suffix:
        task = next((task for task, heads in HEADS_OF_TASK.items() if heads == (head,)), None)
    mapping = None if task else {"base_model_class": class_name, "parent_library": "transformers"}
    return {"task_type": task, "auto_mapping": mapping}


class AdapterWriter:
    """The projections go as factors, and any other module that differs from the base's goes whole.

    A run that starts from an `earlier` adapter takes that one in, so that its own needs only the base.
    """

    def __init__(self, base: Path, earlier: Adapter | None, rank: int):
        self._config, self._rank = stored_config(base), rank
        self._stored = stored = StoredWeights(base, FAMILIES[self._config.family])  # open, in case the base is moved
        self._name, _, self._revision = hub.partition("@") if (hub := pinned(base)) else (base_reference(base), "", "")
        self._updates = {stored.key(name): own for name, own in earlier.updates.items()} if earlier else {}
        self._replacements = {stored.key(name): own for name, own in earlier.replacements.items()} if earlier else {}

    def _is_as_in_base(self, names: tuple[str, ...], piece: Tensor) -> bool:
        found = [self._stored.tensors[self._stored.key(name)] for name in names if name in self._stored]
        return bool(found) and torch.equal(found[-1].tensor().float(), piece)

    def _factors(self, link: Link, layer: LoraLinear) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        for part, (first, second) in zip(link.parts, layer.factors(), strict=True):
            if earlier := self._updates.get(self._stored.key(part.names[0])):
                first = torch.cat([earlier.first, first])
                second = torch.cat([earlier.second * self._rank / ALPHA, second], dim=1)
            module = _module_of(part.names[0])
            tensors |= {f"{module}.lora_A.weight": first, f"{module}.lora_B.weight": second}
        return tensors

    def _tensors(self, network: Network) -> tuple[dict[str, Tensor], list[str]]:
        """With the modules that go whole."""
        layers, trained = lora_layers(network), {name for name, own in network.named_parameters() if own.requires_grad}
        network = with_pooling_block(network)
        config, weights = network.config, network.state_dict()
        tensors: dict[str, Tensor] = {}
        modules, changed = defaultdict[str, dict[str, Tensor]](dict), set[str]()
        for link in links(config, (entry for entry in network.named_parameters() if not entry[0].endswith(FACTORS))):
            own_module, _, kind = link.name.rpartition(".")
            if own_module in layers:
                tensors |= self._factors(link, layers[own_module]) if kind == "weight" else {}
                for name in (part.names[0] for part in link.parts):
                    if replacement := self._replacements.get(self._stored.key(name)):
                        tensors[f"{_module_of(name)}.base_layer.{kind}"] = replacement.tensor().float()
                continue
            whole = weights[link.name].to("cpu", torch.float32)
            pieces = [whole.T] if link.transposed else whole.split([part.shape[0] for part in link.parts])
            for part, piece in zip(link.parts, pieces, strict=True):
                # The output layer holds its bias, and also the token table if the two are tied.
                names = part.names[-1:] if link.name == "lm_bias" else part.names
                is_headless = link.name == TOKENS and config.tied and "lm" not in config.heads
                for name in names[:-1] if is_headless else names:
                    modules[_module_of(name)][name] = piece
                    if link.name in trained or not self._is_as_in_base(part.names, piece):
                        changed.add(_module_of(name))
        return tensors | {name: own for module in changed for name, own in modules[module].items()}, sorted(changed)

    def save(self, network: Network, folder: Path, special: SpecialIds) -> None:
        tensors, saved_whole = self._tensors(network)
        config = with_pooling_block(network).config
        merged = config_entries(config, special)
        merged |= {HEADS_ENTRY: config.heads, GENERATION_ENTRY: config.generation}
        ranks = {name.removesuffix(".lora_A.weight"): len(own) for name, own in tensors.items() if ".lora_A." in name}
        larger = {re.escape(module): rank for module, rank in ranks.items() if rank != self._rank}
        entries = {
            "peft_type": "LORA",
            "base_model_name_or_path": self._name,
            "revision": self._revision or None,
            **_task_entries(config, merged["architectures"][0]),
            "r": self._rank,
            "lora_alpha": ALPHA,
            "rank_pattern": larger,
            "alpha_pattern": {module: ALPHA * rank / self._rank for module, rank in larger.items()},
            "lora_dropout": 0.0,
            "fan_in_fan_out": FAMILIES[config.family].transposed,
            "target_modules": list(ranks),
            "modules_to_save": saved_whole or None,
            "inference_mode": True,
        }
        # peft makes room for a pooling block by repeating the last layer, or leaves out the base's.
        if (depth := self._config.layers) != config.layers:
            entries["layer_replication"] = [
                [0, min(depth, config.layers)],
                *[[depth - 1, depth]] * (config.layers > depth),
            ]
        copies = {PREFIX + name: own.clone(memory_format=torch.contiguous_format) for name, own in tensors.items()}
        make_folder(folder)
        write_tensors(folder / ADAPTER_WEIGHTS_FILE, copies)
        write_json(folder / MERGED_CONFIG_FILE, dict(sorted(merged.items())))
        write_json(folder / ADAPTER_CONFIG_FILE, entries)
