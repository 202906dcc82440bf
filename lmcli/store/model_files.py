"""The names of the files that hold a model, in a folder and on the hub."""

from pathlib import Path

from lmcli.errors import InputError
from lmcli.store.atomic import read_json

CONFIG_FILE = "config.json"
GENERATION_FILE = "generation_config.json"
OUR_MARK = "_written_by_lmcli"  # an entry of that file
WEIGHTS_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
# peft's own. A config.json beside them would make transformers look for a whole model there, so lmcli renames it.
ADAPTER_CONFIG_FILE = "adapter_config.json"
ADAPTER_WEIGHTS_FILE = "adapter_model.safetensors"
ADAPTER_PICKLE_FILE = "adapter_model.bin"
MERGED_CONFIG_FILE = "merged_config.json"
# sentence-transformers' own.
MODULES_FILE = "modules.json"
SENTENCE_CONFIG_FILE = "sentence_bert_config.json"
PROMPTS_FILE = "config_sentence_transformers.json"
SENTENCE_FILES = (MODULES_FILE, SENTENCE_CONFIG_FILE, PROMPTS_FILE, "1_Pooling/config.json")
PICKLE_FILES = ("pytorch_model.bin", "pytorch_model.bin.index.json")
PICKLE_ONLY = (
    "its weights are stored only as a pickle, which can run code and which lmcli never reads. "
    "Convert them to safetensors, as docs/models.md shows."
)
PICKLE_ADAPTER = (
    f"its weights are stored only as a pickle, {ADAPTER_PICKLE_FILE}, which can run code and which lmcli never reads. "
    "If you trust the adapter, load it with peft and save it again."
)


def read_shard_names(index: Path) -> list[str]:
    shards = read_json(index).get("weight_map")
    names = list(shards.values()) if isinstance(shards, dict) else []
    if not names or not all(isinstance(name, str) and Path(name).name == name for name in names):
        raise InputError("is damaged: its weight_map must name files in the same folder.", index)
    return sorted(set(names))
