"""A model's folder as a whole: its network, its tokenizer, and what lmcli noted of its training."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from lmcli import events
from lmcli.data.tokenizer import SpecialIds, Tokenizer, fingerprint_of
from lmcli.data.tokenizer.files import TOKENIZER_FILE
from lmcli.errors import InputError
from lmcli.model.config import ModelConfig
from lmcli.model.files.adapter import Adapter
from lmcli.model.files.folder import load_network, locate_model, save_network
from lmcli.model.files.sentence_modules import SentenceModules, read_sentence_modules
from lmcli.model.network import Network
from lmcli.store.adapters import holder_of_tokenizer, is_adapter
from lmcli.store.atomic import read_json, write_bytes
from lmcli.store.hub import locate
from lmcli.store.manifest import Manifest, read_finished_manifest, tensors_hash
from lmcli.store.model_files import ADAPTER_CONFIG_FILE, MODULES_FILE

_UNIGRAM_FILE = "unigram.safetensors"
# Published models round their embeddings up, or reserve ids: Phi-2 has 1.8% more rows than tokens.
_SPARE_ROWS, _SPARE_SHARE = 128, 0.03


@dataclass(frozen=True)
class StoredModel:
    name: str  # as the user knows it
    folder: Path
    tokenizer: Tokenizer
    network: Network
    manifest: Manifest | None  # None for a model that lmcli did not make
    adapter: Adapter | None = None  # if that is what the folder holds

    @classmethod
    def open(cls, model: str | Path, tokenizer: str | Path | None = None) -> Self:
        """A `tokenizer` that is named must be the model's own."""
        folder = locate_model(model)
        manifest = read_finished_manifest(folder)
        if manifest is not None and manifest.kind not in ("model", "adapter", "checkpoint"):
            article = "an" if manifest.kind == "export" else "a"
            raise InputError(f"is {article} {manifest.kind} folder, and --model needs a model.", folder)
        adapter = Adapter(folder) if is_adapter(folder) else None
        if adapter is None and (folder / ADAPTER_CONFIG_FILE).is_file():
            events.warn(
                f"{model} holds a whole model, so the adapter beside it is not applied. "
                "If the model does not include the adapter yet, move the adapter to a folder of its own and name that."
            )
        own = Tokenizer.load(holder_of_tokenizer(folder))
        if tokenizer is not None and Tokenizer.load(locate(tokenizer, weights=False)).fingerprint != own.fingerprint:
            raise InputError(
                f"the model {model} was trained with another tokenizer than {tokenizer}, whose ids would mean "
                "nothing to it. Leave out --tokenizer, or leave out --model to train from scratch."
            )
        network = adapter.network() if adapter else load_network(folder)
        _check_belonging(folder, own, network.config, manifest)
        return cls(str(model), folder, own, network, manifest, adapter)

    @property
    def config(self) -> ModelConfig:
        return self.network.config

    @property
    def base(self) -> Path:
        """The folder of the whole weights."""
        return self.adapter.base if self.adapter else self.folder

    @cached_property
    def base_hash(self) -> str:
        return tensors_hash(self.base)

    @property
    def weights_hash(self) -> str:
        """By which a resumed run knows the model that it started from."""
        return f"{self.base_hash}+{self.adapter.fingerprint}" if self.adapter else self.base_hash

    @property
    def settings(self) -> dict[str, Any]:
        return self.manifest.settings if self.manifest else {}

    @property
    def sentence_modules(self) -> SentenceModules | None:
        has_own = self.manifest or (self.folder / MODULES_FILE).is_file()
        return read_sentence_modules(self.folder if has_own else self.base)

    @property
    def context(self) -> int:
        """The positions that the model has learned, which can be fewer than it has room for."""
        return min(self.config.max_length, self.settings.get("context") or self.config.max_length)

    def sequence_length(self, asked: int | None, usual: int | None = None) -> int:
        if asked is not None and asked > self.config.longest:
            raise InputError(f"--max-length {asked} is over this model's {self.config.max_length} positions.")
        return asked or min(self.context, usual or self.context)

    def unigram_counts(self) -> np.ndarray | None:
        """How often each token came in the corpus, if lmcli pretrained the model."""
        path = self.folder / _UNIGRAM_FILE
        try:
            return safetensors.numpy.load_file(path)["counts"] if path.is_file() else None
        except (SafetensorError, KeyError) as error:
            raise InputError("is damaged. Delete it to go on without the unigram baseline.", path) from error


def _written_fingerprint(folder: Path) -> str | None:
    """Of the file as it stands: a later `tokenizers` may serialise the same tokenizer differently."""
    try:
        return fingerprint_of(read_json(folder / TOKENIZER_FILE))
    except (InputError, KeyError):
        return None


def _check_belonging(folder: Path, tokenizer: Tokenizer, config: ModelConfig, manifest: Manifest | None) -> None:
    """lmcli's own models note their tokenizer. Of the others, only the sizes can tell."""
    sizes = f"its tokenizer has {tokenizer.vocab_size:,} tokens and its weights"
    row_count = config.vocab_size
    # bart-large-cnn has no row for its last token, the mask, which no text can spell.
    lacks_mask = config.kind == "encoder-decoder" and tokenizer.special.mask == row_count
    if tokenizer.vocab_size > row_count + lacks_mask:
        raise InputError(f"{sizes} only {row_count:,}: they do not belong together.", folder)
    trained_with = manifest.settings.get("identity", {}).get("the tokenizer") if manifest else None
    if trained_with is None:
        if row_count - tokenizer.vocab_size > max(_SPARE_ROWS, _SPARE_SHARE * row_count):
            events.warn(f"{folder}: {sizes} {row_count:,}, so it may be another model's. Check {TOKENIZER_FILE}.")
    elif trained_with != _written_fingerprint(folder) and trained_with != tokenizer.fingerprint:
        events.warn(
            f"{folder}: its tokenizer is not the one that the model was trained with, so its answers may be "
            f"nonsense. Put the model's own {TOKENIZER_FILE} back."
        )


def write_model(
    folder: Path,
    network: Network,
    tokenizer: Tokenizer,
    context: int,
    counts: np.ndarray | None = None,
    save: Callable[[Network, Path, SpecialIds], None] = save_network,
) -> None:
    save(network, folder, tokenizer.special)
    tokenizer.save(folder, max_length=context)
    if counts is not None:
        write_bytes(folder / _UNIGRAM_FILE, safetensors.numpy.save({"counts": counts}))
