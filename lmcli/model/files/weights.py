"""A network's parameters to and from safetensors files, under their family's names."""

import re
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from lmcli.errors import InputError
from lmcli.model.config import ModelConfig
from lmcli.model.families import FAMILIES
from lmcli.model.families.family import Family
from lmcli.model.network import Network
from lmcli.store.atomic import writing
from lmcli.store.model_files import INDEX_FILE, PICKLE_FILES, PICKLE_ONLY, WEIGHTS_FILE, read_shard_names

_FLOAT_TYPES = ("F32", "F16", "BF16", "F64")
TOKENS = "transformer.embeddings.tokens.weight"


class Part(NamedTuple):
    """One stored tensor, which is a parameter or a run of its rows."""

    names: tuple[str, ...]  # the first is written; a tied tensor may be stored under the second
    shape: tuple[int, ...]  # as stored


class Link(NamedTuple):
    name: str
    parameter: nn.Parameter
    parts: list[Part]
    transposed: bool


def _module_names(config: ModelConfig) -> dict[str, tuple[str, ...]]:
    family = FAMILIES[config.family]
    heads = [family.heads_for(config)[head] for head in config.heads]
    base = next((head.base for head in heads if head.base is not None), family.base)
    prefix = f"{base}." if base and set(config.heads) - {"pooler"} else ""
    names = {}
    for table, our_prefix, stored_prefix in [
        (family.backbone, "transformer.", prefix),
        *((head.names, "", "") for head in heads),
    ]:
        for ours, stored in table.items():
            parts = (stored,) if isinstance(stored, str) else stored
            names[our_prefix + ours] = tuple(stored_prefix + part.replace("{base}.", prefix) for part in parts)
    gated = {name.removesuffix(":gated"): parts for name, parts in names.items() if name.endswith(":gated")}
    return names | gated if config.gated else names


def links(config: ModelConfig, parameters: Iterable[tuple[str, nn.Parameter]]) -> Iterator[Link]:
    """Where each parameter is stored."""
    family, modules = FAMILIES[config.family], _module_names(config)
    output = family.heads_for(config)["lm"].names["lm_output"]
    copies = (*family.token_copies, *([output] if config.tied else []))
    twins = {"lm_bias": (f"{output}.bias",), TOKENS: tuple(f"{module}.weight" for module in copies)}
    query_and_key_rows = [count * config.head_size for count in (config.attention_heads, config.key_value_heads)]
    qkv_rows = [*query_and_key_rows, query_and_key_rows[1]]
    for name, parameter in parameters:
        layer = re.search(r"(?<=blocks\.)\d+", name)
        if name in modules or name.startswith("bilstm."):
            stored = list(modules.get(name, (name,)))
        else:
            module, kind = re.sub(r"\d+", "{n}", name).rsplit(".", 1)
            stored = [f"{part.format(n=layer and layer[0])}.{kind}" for part in modules[module]]
        # The table decides this, since the shape of a square matrix cannot.
        transposed = family.transposed and layer is not None and parameter.ndim == 2
        part_rows = qkv_rows if len(stored) == 3 else [len(parameter) // len(stored)] * len(stored)
        shapes = [(rows, *parameter.shape[1:]) for rows in part_rows]
        parts = [
            Part(tuple(dict.fromkeys((part, *twins.get(name, ())))), shape[::-1] if transposed else shape)
            for part, shape in zip(stored, shapes, strict=True)
        ]
        yield Link(name, parameter, parts, transposed)


def _weight_files(folder: Path) -> list[Path]:
    if (folder / WEIGHTS_FILE).is_file():
        return [folder / WEIGHTS_FILE]
    if (folder / INDEX_FILE).is_file():
        return [folder / name for name in read_shard_names(folder / INDEX_FILE)]
    if any((folder / name).exists() for name in PICKLE_FILES):
        raise InputError(PICKLE_ONLY, folder)
    raise InputError(f"holds no weights: it needs {WEIGHTS_FILE}, or {INDEX_FILE} and its shards.", folder)


def open_tensors(path: Path) -> Any:
    try:
        path.open("rb").close()  # safetensors calls every failure to open "not found"
        return safe_open(path, framework="pt")
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror or error}.", path) from error
    except SafetensorError as error:
        raise InputError(f"is damaged or cut short ({error}). Fetch or copy it again.", path) from error


class StoredTensor(NamedTuple):
    name: str
    path: Path
    file: Any

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.file.get_slice(self.name).get_shape())

    def tensor(self) -> Tensor:
        """A view of a private mapping: pages are read when used, and a write never reaches the file."""
        return self.file.get_tensor(self.name)


class StoredWeights:
    """The tensors of a model folder. Only `fill` reads more than the files' headers."""

    def __init__(self, folder: Path, family: Family):
        self._family = family
        self._prefixes = [
            f"{family.base}.",
            *(f"{head.base}." for head in family.heads.values() if head.base),
        ]
        paths = _weight_files(folder)
        self._place = paths[0] if len(paths) == 1 else folder / INDEX_FILE
        files = {path: open_tensors(path) for path in paths}
        self.tensors = {
            self.key(name): StoredTensor(name, path, file)
            for path, file in files.items()
            for name in file.keys()  # noqa: SIM118 (not a dict)
        }

    def key(self, name: str) -> str:
        """One spelling for a name with or without the backbone's prefix, and for TensorFlow's norms."""
        prefix = next((prefix for prefix in self._prefixes if name.startswith(prefix)), "")
        return re.sub(r"\.beta$", ".bias", re.sub(r"\.gamma$", ".weight", name.removeprefix(prefix)))

    def _find(self, part: Part) -> list[StoredTensor]:
        return [self.tensors[key] for key in map(self.key, part.names) if key in self.tensors]

    def row_count(self, name: str) -> int:
        return next(iter(self.tensors[self.key(name)].shape), 1)

    def holds(self, link: Link) -> bool:
        return all(map(self._find, link.parts))

    def check(self, link: Link) -> None:
        for part in link.parts:
            if not (found := self._find(part)):
                raise InputError(
                    f"lacks the weight {part.names[0]}. It is incomplete, or config.json is another model's.",
                    self._place,
                )
            for stored in found:
                if (dtype := stored.file.get_slice(stored.name).get_dtype()) not in _FLOAT_TYPES:
                    raise InputError(
                        f"{stored.name} is stored as {dtype}, and quantised weights are not implemented. "
                        "Use the model's fp32, fp16 or bf16 weights.",
                        stored.path,
                    )
                if stored.shape != part.shape:
                    raise InputError(
                        f"{stored.name} has the shape {list(stored.shape)}, where config.json implies "
                        f"{list(part.shape)}. Use the config.json that came with these weights.",
                        stored.path,
                    )

    def check_rest(self, config: ModelConfig) -> None:
        """Running only the first layers of a deeper model, or leaving a bias out, gives wrong answers and no error."""
        for stack, layers in (("", config.block_count), ("encoder.", config.encoder_layers)):
            beyond = f"{self._family.backbone.get(stack + 'blocks.{n}.mlp.out')}.weight".format(n=layers)
            if stored := self.tensors.get(beyond):
                raise InputError(
                    f"holds {stored.name}, though config.json ends the model before that layer. "
                    "Use the config.json that came with these weights.",
                    stored.path,
                )
        for name in self._family.zeros:
            if (stored := self.tensors.get(name)) and stored.tensor().any():
                raise InputError(f"{name} is not all zeros, and nothing else is implemented.", stored.path)

    def __contains__(self, name: str) -> bool:
        return self.key(name) in self.tensors

    def unused(self, used: Iterable[Link]) -> list[str]:
        keys = {self.key(name) for link in used for part in link.parts for name in part.names}
        names = (stored.name for key, stored in self.tensors.items() if key not in keys)
        return sorted(name for name in names if not name.endswith(self._family.ignored))

    def _tensor(self, part: Part) -> Tensor:
        first, *twins = self._find(part)
        if twins and len(part.shape) == 2 and not torch.equal(first.tensor(), twins[0].tensor()):
            raise InputError(
                f"{first.name} and {twins[0].name} differ, though config.json ties them. "
                'Set "tie_word_embeddings" to false there.',
                first.path,
            )
        # Of two stored output biases, the output layer's own is the one that was added to the logits.
        return (twins[0] if twins and len(part.shape) == 1 else first).tensor()

    def fill(self, link: Link) -> None:
        pieces = [self._tensor(part) for part in link.parts]
        pieces = [piece.T for piece in pieces] if link.transposed else pieces
        whole = pieces[0]
        # Old files do not pad their header, which leaves floats at odd addresses.
        if len(pieces) == 1 and whole.dtype == torch.float32 and not link.transposed and not whole.data_ptr() % 4:
            link.parameter.data = whole
            return
        for rows, piece in zip(link.parameter.data.split([len(piece) for piece in pieces]), pieces, strict=True):
            rows.copy_(piece)


def write_weights(network: Network, folder: Path) -> None:
    config, weights, tensors = network.config, network.state_dict(), {}
    for link in links(config, network.named_parameters()):
        whole = weights[link.name].to("cpu", torch.float32)
        pieces = [whole.T] if link.transposed else whole.split([part.shape[0] for part in link.parts])
        for part, piece in zip(link.parts, pieces, strict=True):
            tensors[part.names[0]] = piece.contiguous()
            if not config.tied and link.name == "lm_bias":  # transformers then expects it under both of its names
                tensors |= {twin: piece.clone() for twin in part.names[1:]}
    write_tensors(folder / WEIGHTS_FILE, tensors)


def write_tensors(path: Path, tensors: dict[str, Tensor]) -> None:
    with writing(path) as aside:
        # safetensors makes a file that only its owner can read; an empty one shows what the umask allows.
        aside.touch()
        mode = stat.S_IMODE(aside.stat().st_mode)
        try:
            save_file(tensors, aside, metadata={"format": "pt"})  # a second key would come in no fixed order
        except SafetensorError as error:
            raise OSError(str(error).rpartition("I/O error: ")[2]) from error
        aside.chmod(mode)
