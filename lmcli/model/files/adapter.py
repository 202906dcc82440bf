"""Reading a LoRA adapter in peft's format. It is merged into its base, so the result is an ordinary network."""

import hashlib
import json
import math
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lmcli.errors import InputError
from lmcli.model.config import Head, ModelConfig
from lmcli.model.families import FAMILIES, blaming, stored_config
from lmcli.model.families.settings import Settings
from lmcli.model.files.folder import allocate, open_weights, with_stored_heads
from lmcli.model.files.pooling_block import without_pooling_block
from lmcli.model.files.weights import StoredTensor, StoredWeights, links, open_tensors
from lmcli.model.network import Network
from lmcli.store.adapters import locate_base, merged_entries, read_adapter_config
from lmcli.store.manifest import file_hash
from lmcli.store.model_files import ADAPTER_CONFIG_FILE, ADAPTER_PICKLE_FILE, ADAPTER_WEIGHTS_FILE, PICKLE_ADAPTER

PREFIX = "base_model.model."
# lmcli adds these to the merged config that it keeps with an adapter.
HEADS_ENTRY, GENERATION_ENTRY = "lmcli_heads", "lmcli_generation"
_FACTOR = re.compile(r"(?P<module>.+)\.lora_(?:(?P<side>[AB])\.weight|embedding_(?P<table_side>[AB]))")
HEADS_OF_TASK: dict[str, tuple[Head, ...]] = {
    "CAUSAL_LM": ("lm",),
    "SEQ_2_SEQ_LM": ("lm",),
    "SEQ_CLS": ("sequence",),
    "TOKEN_CLS": ("token",),
    "QUESTION_ANS": ("span",),
    "FEATURE_EXTRACTION": (),
}


class Update(NamedTuple):
    """A matrix [out, in] gains `second @ first`. An embedding table counts as [width, tokens]."""

    first: Tensor
    second: Tensor  # already scaled
    is_embedding: bool


class _Updated(StoredTensor):
    first: Tensor
    second: Tensor

    def tensor(self) -> Tensor:
        return torch.addmm(super().tensor().float(), self.second, self.first)


def _are_equal(one: StoredTensor, other: StoredTensor) -> bool:
    return one is other or torch.equal(one.tensor().float(), other.tensor().float())


class Adapter:
    """Its tensors go by the names that the base's weights have."""

    def __init__(self, folder: Path):
        self.folder, self.entries = folder, read_adapter_config(folder)
        self.path = folder / ADAPTER_WEIGHTS_FILE
        if not self.path.is_file():
            has_pickle = (folder / ADAPTER_PICKLE_FILE).exists()
            raise InputError(PICKLE_ADAPTER if has_pickle else f"holds no {ADAPTER_WEIGHTS_FILE}.", folder)
        self.replacements: dict[str, StoredTensor] = {}
        file, factors = open_tensors(self.path), dict[tuple[str, bool], dict[str, Tensor]]()
        for name in file.keys():  # noqa: SIM118 (not a dict)
            if found := _FACTOR.fullmatch(own := name.removeprefix(PREFIX)):
                sides = factors.setdefault((found["module"], not found["side"]), {})
                sides[found["side"] or found["table_side"]] = file.get_tensor(name)
            else:
                self.replacements[own.replace(".base_layer.", ".")] = StoredTensor(name, self.path, file)
        self.updates = {f"{key[0]}.weight": self._update(*key, sides) for key, sides in factors.items()}
        self.base = locate_base(folder, vet=stored_config)

    @property
    def fingerprint(self) -> str:
        """Of all that it does to its base, wherever that lies."""
        entries = {key: self.entries[key] for key in self.entries.keys() - {"base_model_name_or_path", "revision"}}
        return hashlib.sha256(json.dumps([file_hash(self.path), entries], sort_keys=True).encode()).hexdigest()

    def _setting(self, module: str, key: str, patterns: str) -> Any:
        by_pattern = self.entries.get(patterns, {})
        try:
            matches = (value for pattern, value in by_pattern.items() if re.fullmatch(rf"(.*\.)?({pattern})", module))
            return float(next(matches, self.entries[key]))
        except (re.error, TypeError, ValueError) as error:
            cause = f"is damaged: {patterns} must give a number for each regular expression."
            raise InputError(cause, self.folder / ADAPTER_CONFIG_FILE) from error

    def _update(self, module: str, is_embedding: bool, sides: dict[str, Tensor]) -> Update:
        rank, alpha = self._setting(module, "r", "rank_pattern"), self._setting(module, "lora_alpha", "alpha_pattern")
        if len(sides) < 2 or not all(side.dim() == 2 and side.is_floating_point() for side in sides.values()):
            raise InputError(f"is damaged: {module} needs the two matrices of floats A and B.", self.path)
        first, second = sides["A"].float(), sides["B"].float()
        if not 0 < rank == len(first) == second.shape[1]:
            cause = f"{module} has the rank {len(first)}, where {ADAPTER_CONFIG_FILE} says {rank:g}."
            raise InputError(f"{cause} Use the config that came with these weights.", self.path)
        scale = alpha / (math.sqrt(rank) if self.entries.get("use_rslora") else rank)
        return Update(first, second * scale, is_embedding)

    def _keeps_a_copy_of(self, name: str) -> bool:
        """peft copies its modules to save, which ends their ties to other modules."""
        return any(f".{module}." in f".{name}" for module in self.entries.get("modules_to_save", ()))

    def _heads(self, entries: dict[str, Any], config: ModelConfig) -> Sequence[Head] | None:
        """Those of the class that the adapter was made for. None if it does not tell."""
        known, task = FAMILIES[config.family].heads_for(config), self.entries.get("task_type")
        stated = str(self.entries.get("auto_mapping", {}).get("base_model_class") or "")
        if HEADS_ENTRY in entries:
            heads = entries[HEADS_ENTRY]
        elif stated.endswith("ForPreTraining") or not (stated or task):
            return None
        elif stated:
            heads = [head for head, own in known.items() if own.class_suffix and stated.endswith(own.class_suffix)]
        else:
            heads = HEADS_OF_TASK.get(str(task), [task])
        if unknown := [head for head in heads if head not in known]:
            raise InputError(f"a {config.family} model has no head for {unknown[0]}.")
        return heads

    def _apply(self, stored: StoredWeights, config: ModelConfig, has_lm_head: bool) -> ModelConfig:
        """Lay the adapter over the base's tensors. That may resize the token table, or untie it."""
        tensors, family = stored.tensors, FAMILIES[config.family]
        table, *copies = (f"{module}.weight" for module in (family.backbone["embeddings.tokens"], *family.token_copies))
        output = stored.key(f"{family.heads_for(config)['lm'].names['lm_output']}.weight")
        tied = [table, *copies, *[output] * config.tied]
        if found := next((tensors[key] for key in tied if key in tensors), None):
            tensors |= dict.fromkeys(tied, found)
        for name, tensor in sorted(self.replacements.items(), key=lambda entry: self._keeps_a_copy_of(entry[0])):
            key = stored.key(name)
            tensors |= dict.fromkeys(tied if key in tied and not self._keeps_a_copy_of(name) else [key], tensor)
        for name, update in self.updates.items():
            if (key := stored.key(name)) in tensors:
                # Of the stored matrices, only embeddings and some families' blocks are [in, out].
                transposed = update.is_embedding or (family.transposed and bool(re.search(r"\.\d+\.", name)))
                tensors[key] = self._updated(tensors[key], update, transposed)
        if found is None:
            return config
        if not all(_are_equal(tensors[table], tensors[key]) for key in copies):
            raise InputError("gives the encoder and the decoder token tables of their own, which is not implemented.")
        if config.tied and has_lm_head and not _are_equal(tensors[table], tensors[output]):
            config = replace(config, tied=False)
        elif config.tied:
            tensors[output] = tensors[table]
        return replace(config, vocab_size=stored.row_count(table))

    def _updated(self, tensor: StoredTensor, update: Update, transposed: bool) -> StoredTensor:
        first, second = (update.second.T, update.first.T) if transposed else update[:2]
        if (shape := (len(second), first.shape[1])) != tensor.shape:
            cause = (
                f"its update of {tensor.name} has the shape {list(shape)}, and the base's matrix {list(tensor.shape)}."
            )
            raise InputError(f"{cause} It was made for another model than {self.base}.", self.path)
        updated = _Updated(*tensor)
        updated.first, updated.second = first, second
        return updated

    def _config(self) -> tuple[ModelConfig, StoredWeights]:
        entries = merged_entries(self.folder, self.base)
        config, stored = open_weights(self.base, entries | dict.fromkeys((HEADS_ENTRY, GENERATION_ENTRY)))
        config = replace(config, generation=entries.get(GENERATION_ENTRY, config.generation))
        family, heads = FAMILIES[config.family], self._heads(entries, config)
        stored.check_rest(stored_config(self.base))
        config = self._apply(stored, config, heads is None or "lm" in heads)
        if heads is None:
            return with_stored_heads(config, Settings(entries), stored), stored
        own = [family.heads_for(config)[head] for head in heads]
        entries["architectures"] = [family.class_prefix + head.class_suffix for head in own if head.class_suffix]
        for name in (f"{head.names['classifier']}.weight" for head in own if "classifier" in head.names):
            if name in stored and len(entries.get("id2label") or ()) != stored.row_count(name):
                # Those are about the base's own head.
                entries |= {"id2label": None, "problem_type": None}
                config = replace(config, extra=config.extra | {"problem_type": None})
        config = with_stored_heads(config, Settings(entries), stored, heads or ("pooler",))
        if lacking := [head for head in heads if head not in config.heads]:
            raise InputError(
                f"was made for a {lacking[0]} head, and neither it nor its base holds all of that head's weights. "
                "Train it again with each of the head's layers in modules_to_save."
            )
        return config, stored

    def network(self) -> Network:
        """In fp32 on the CPU, in evaluation mode."""
        with blaming(self.folder):
            config, stored = self._config()
            network = allocate(config)
        plan = list(links(config, network.named_parameters()))
        used = {stored.key(name) for link in plan for part in link.parts for name in part.names}
        names = (name for name in (*self.updates, *self.replacements) if stored.key(name) not in used)
        if unused := [name for name in names if not name.endswith(FAMILIES[config.family].ignored)]:
            cause = f"holds {unused[0]}, which is no part of a {config.family} model like {self.base}."
            raise InputError(f"{cause} Check base_model_name_or_path and task_type in its config.", self.path)
        for link in plan:
            stored.check(link)
        for link in plan:
            stored.fill(link)
        return without_pooling_block(network).eval()
