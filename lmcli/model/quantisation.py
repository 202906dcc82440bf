"""A network's projections in int8. They are made once for a model, and then kept in the user's cache."""

import hashlib
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from lmcli import __version__, events
from lmcli.data.packing import TokenSequence, pack
from lmcli.errors import LmcliError
from lmcli.kernels.int8 import Int8Linear, Quantised, largest_weight
from lmcli.model.files.stored import StoredModel
from lmcli.model.layers import Linear
from lmcli.model.network import Network
from lmcli.store.atomic import writing
from lmcli.store.workspace import user_cache

# Which channels are wild follows from the model, and hardly from the text. A fixed one makes answers repeat.
_SAMPLE = [
    "The committee met in Geneva on 14 March 2019, and Dr. Okafor presented her report.",
    "honestly, i didn't love it: the plot drags, but the acting is wonderful!",
    "Why does my card keep getting declined?\n\nPlease call +1 (555) 010-2368 before Friday.",
]
_OUTPUT = "int8_output"
_CACHED_MODELS = 4


def _projections(network: Network) -> dict[Linear, str]:
    modules = network.transformer.named_modules(prefix="transformer")
    return {module: name for name, module in modules if isinstance(module, Linear)}


@torch.inference_mode()
def _quantised(model: StoredModel, limit: int) -> dict[str, Quantised]:
    """Where there are two stacks, the encoder reads the sample and the decoder writes it out again."""
    network, tokenizer = model.network, model.tokenizer
    names = _projections(network)
    samples: dict[nn.Module, list[Tensor]] = {module: [] for module in names}  # a shared one runs many times
    wrapped = (tokenizer.wrap(ids)[0][: model.context] for ids in tokenizer.encode_ids(_SAMPLE))
    with ExitStack() as hooks:
        for module in names:
            hooks.enter_context(module.register_forward_pre_hook(lambda own, given: samples[own].append(given[0])))
        hidden = network(pack([TokenSequence(ids, np.arange(len(ids))) for ids in wrapped]))
    found = {
        name: Quantised.of(module.weight, module.bias, torch.cat(samples[module]), limit)
        for module, name in names.items()
    }
    if network.config.causal and "lm" in network.config.heads:  # a third of GPT-2's work for each new token
        features, weight, bias = network.lm_operands(hidden)
        found[_OUTPUT] = Quantised.of(weight, bias, features, limit)
    return found


def _cache_file(model: StoredModel, limit: int) -> Path:
    folders, patterns = {model.folder, model.base}, ("*.safetensors", "*.json")
    files = sorted(path.resolve() for folder in folders for pattern in patterns for path in folder.glob(pattern))
    stamps = [(path, path.stat().st_size, path.stat().st_ctime_ns) for path in files]
    key = __version__, limit, stamps, list(_projections(model.network).values())
    return user_cache() / f"int8-{hashlib.sha256(repr(key).encode()).hexdigest()[:16]}.safetensors"


def _recall(path: Path) -> dict[str, Quantised]:
    tensors = load_file(path)
    names = {key.partition("/")[0] for key in tensors}
    return {name: Quantised(*(tensors[f"{name}/{part}"] for part in Quantised._fields)) for name in names}


def _remember(path: Path, found: dict[str, Quantised]) -> None:
    tensors = {f"{name}/{part}": own.contiguous() for name in found for part, own in found[name]._asdict().items()}
    with suppress(OSError, LmcliError, SafetensorError):  # a read-only home only costs quantising again
        path.parent.mkdir(parents=True, exist_ok=True)
        with writing(path) as aside:
            save_file(tensors, aside)
        for old in sorted(path.parent.glob("int8-*"), key=lambda file: file.stat().st_atime)[:-_CACHED_MODELS]:
            old.unlink()


def quantise(model: StoredModel) -> None:
    """Swap the projections of a network that is ready for inference."""
    if (limit := largest_weight()) is None:
        events.warn("int8 needs an x86-64 processor, so this runs in fp32.")
        return
    model.network.attention_backend, model.network.is_int8 = "torch-unpadded", True
    path = _cache_file(model, limit)
    try:
        found = _recall(path)
    except (OSError, SafetensorError, KeyError):
        _remember(path, found := _quantised(model, limit))
    for name, quantised in found.items():
        parent, _, leaf = name.rpartition(".")
        setattr(model.network.get_submodule(parent), leaf, Int8Linear(quantised, is_last_user=leaf == "out"))
