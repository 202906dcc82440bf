"""Reading a tokenizer folder, ours or a published model's, into a `tokenizers` pipeline and its settings."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors
from tokenizers import Tokenizer as Backend

from lmcli import events
from lmcli.errors import InputError
from lmcli.store.atomic import read_json

TOKENIZER_FILE = "tokenizer.json"
CONFIG_FILE = "tokenizer_config.json"
CHAT_TEMPLATE_FILE = "chat_template.jinja"
ROLES = ("pad", "unk", "cls", "sep", "mask", "bos", "eos")
END_OF_TEXT = "<|endoftext|>"
BERT_NAMES = {"pad": "[PAD]", "unk": "[UNK]", "cls": "[CLS]", "sep": "[SEP]", "mask": "[MASK]"}
_SENTENCEPIECE_NAMES = {"pad": "<pad>", "unk": "<unk>", "bos": "<s>", "eos": "</s>"}
_STRAY_CAPITALS = 0.002  # the share of tokens with a capital that an uncased vocabulary may have
# Many published folders name no special tokens. The first of these keys in the vocabulary tells the family.
_NAMES_BY_FAMILY = {
    "[CLS]": BERT_NAMES,
    "<mask>": _SENTENCEPIECE_NAMES | {"cls": "<s>", "sep": "</s>", "mask": "<mask>"},
    END_OF_TEXT: dict.fromkeys(("unk", "bos", "eos"), END_OF_TEXT),
    "<unk>": _SENTENCEPIECE_NAMES,
}
_QWEN = ("qwen2", "qwen3")
# Where the vocabulary would mislead: MPNet's has an unused [CLS], and ALBERT's mixes two styles.
_NAMES_BY_MODEL_TYPE = {
    "mpnet": _NAMES_BY_FAMILY["<mask>"] | {"unk": "[UNK]"},
    "albert": BERT_NAMES | {"pad": "<pad>", "unk": "<unk>", "bos": "[CLS]", "eos": "[SEP]"},
    "deberta-v2": BERT_NAMES | {"bos": "[CLS]", "eos": "[SEP]"},
    **dict.fromkeys(_QWEN, dict.fromkeys(("pad", "unk", "eos"), END_OF_TEXT)),
}
_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def read_tokenizer(folder: Path) -> tuple[Backend, dict[str, Any]]:
    """The pipeline, and the settings worth keeping: `*_token` names, inputs, length and chat template."""
    if not folder.is_dir():
        raise InputError("is not a folder. Name the folder that holds tokenizer.json.", folder)
    config = _optional_json(folder / "special_tokens_map.json") | _optional_json(folder / CONFIG_FILE)
    model_type = _optional_json(folder / "config.json").get("model_type")
    backend = _read_pipeline(folder, config, model_type)
    backend.no_padding()
    backend.no_truncation()
    try:
        _apply_options(backend, config)
        _add_listed_tokens(backend, config, _optional_json(folder / "added_tokens.json"))
        settings: dict[str, Any] = _name_special_tokens(backend, config, str(model_type))
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"has damaged tokenizer settings ({error}). Fetch them again.", folder) from error
    if backend.post_processor is None and not (folder / TOKENIZER_FILE).is_file():
        backend.post_processor = _classic_processor(backend, settings, model_type)
    if model_type == "t5" and isinstance(marking := backend.pre_tokenizer, pre_tokenizers.Metaspace):
        # Flan-T5's file would make a token of a space at a text's end, which SentencePiece and transformers drop.
        backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), marking])
    if model_type == "distilbert":  # BERT's tokenizer on a model with no segment embeddings
        settings["model_input_names"] = ["input_ids", "attention_mask"]
    kept = {"model_input_names": (list,), "model_max_length": (int,), "chat_template": (str, list)}
    settings |= {key: config[key] for key, kind in kept.items() if isinstance(config.get(key), kind)}
    if (folder / CHAT_TEMPLATE_FILE).is_file():
        settings["chat_template"] = (folder / CHAT_TEMPLATE_FILE).read_text("utf-8", errors="replace")
    return backend, settings


def _optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.is_file() else {}


def _read_pipeline(folder: Path, config: dict[str, Any], model_type: str | None) -> Backend:
    candidates = (folder / name for name in (TOKENIZER_FILE, "vocab.txt", "vocab.json"))
    path = next((path for path in candidates if path.is_file()), None)
    if path is None:
        raise InputError(
            "holds no tokenizer: it needs tokenizer.json, vocab.txt, or vocab.json with merges.txt. If the model "
            "comes with only a SentencePiece file (spm.model or spiece.model), convert that as docs/models.md shows.",
            folder,
        )
    try:
        if path.name == TOKENIZER_FILE:
            backend = Backend.from_buffer(path.read_bytes())
        elif path.name == "vocab.txt":
            backend = _wordpiece_pipeline(path, config)
        else:
            backend = _bpe_pipeline(path, model_type)
        backend.encode("\U00013000")  # a vocabulary that lacks its unknown token fails only in use
        if not backend.get_vocab_size():
            raise ValueError("its vocabulary is empty")
    except Exception as error:  # `tokenizers` raises nothing narrower
        raise InputError(f"is damaged ({error}). Fetch it or train it again.", path) from error
    return backend


def _is_cased(tokens: Collection[str]) -> bool:
    """Only tokens of letters count, since `[CLS]` and its like are in capitals everywhere."""
    pieces = (token.removeprefix("##") for token in tokens)
    return sum(piece.isalpha() and piece != piece.lower() for piece in pieces) > _STRAY_CAPITALS * len(tokens)


def _wordpiece_pipeline(vocabulary: Path, config: dict[str, Any]) -> Backend:
    unknown = _content(config.get("unk_token")) or "[UNK]"
    backend = Backend(models.WordPiece.from_file(str(vocabulary), unk_token=unknown))
    keeps_case = config.get("do_lower_case") is None and _is_cased(backend.get_vocab())
    if keeps_case:
        events.note(f"{vocabulary} has capitals, so case is kept. do_lower_case in {CONFIG_FILE} overrides that.")
    backend.normalizer = normalizers.BertNormalizer(lowercase=not keeps_case)
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece()
    return backend


def _bpe_pipeline(vocabulary: Path, model_type: str | None) -> Backend:
    files = str(vocabulary), str(vocabulary.with_name("merges.txt"))
    if not Path(files[1]).is_file():
        raise ValueError("merges.txt, which goes with it, is missing")
    if model_type == "openai-gpt":
        backend = Backend(models.BPE.from_file(*files, unk_token="<unk>", end_of_word_suffix="</w>"))
        backend.normalizer = normalizers.BertNormalizer()
        backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        backend.decoder = decoders.BPEDecoder()
    else:
        backend = Backend(models.BPE.from_file(*files))
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
    if model_type in _QWEN:
        spelling = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.normalizer = normalizers.NFC()
        backend.pre_tokenizer = pre_tokenizers.Sequence(
            [pre_tokenizers.Split(Regex(_QWEN_WORDS), "isolated"), spelling]
        )
    return backend


def _apply_options(backend: Backend, config: dict[str, Any]) -> None:
    """Where the config and tokenizer.json disagree, transformers follows the config."""
    if isinstance(backend.normalizer, normalizers.BertNormalizer):
        options = {
            "do_lower_case": "lowercase",
            "strip_accents": "strip_accents",
            "tokenize_chinese_chars": "handle_chinese_chars",
        }
        for key, attribute in options.items():
            if config.get(key) is not None:
                setattr(backend.normalizer, attribute, config[key])
    if isinstance(backend.pre_tokenizer, pre_tokenizers.ByteLevel) and config.get("add_prefix_space"):
        backend.pre_tokenizer.add_prefix_space = True


def _content(token: Any) -> Any:
    return token["content"] if isinstance(token, dict) else token


def _add_listed_tokens(backend: Backend, config: dict[str, Any], added_ids: dict[str, int]) -> None:
    listed = {index: {"content": content} for content, index in added_ids.items()}
    listed |= {int(index): entry for index, entry in config.get("added_tokens_decoder", {}).items()}
    for _, entry in sorted(listed.items()):
        if backend.token_to_id(entry["content"]) is None:
            flags = ("lstrip", "rstrip", "single_word", "normalized", "special")
            options = {flag: entry[flag] for flag in flags if flag in entry}
            backend.add_tokens([AddedToken(entry["content"], **options)])


def _name_special_tokens(backend: Backend, config: dict[str, Any], model_type: str) -> dict[str, str]:
    def is_known(token: str) -> bool:
        return backend.token_to_id(token) is not None

    usual = next((names for marker, names in _NAMES_BY_FAMILY.items() if is_known(marker)), {})
    usual = _NAMES_BY_MODEL_TYPE.get(model_type, usual)
    names = {f"{role}_token": token for role, token in usual.items() if is_known(token)}
    names |= {key: _content(config[key]) for role in ROLES if (key := f"{role}_token") in config}
    names = {key: token for key, token in names.items() if token is not None}
    marked = {token.content for token in backend.get_added_tokens_decoder().values() if token.special}
    for key, token in names.items():
        if token not in marked:
            backend.add_special_tokens([AddedToken(token, lstrip=key == "mask_token", normalized=False)])
    return names


def _classic_processor(
    backend: Backend, names: dict[str, str], model_type: str | None
) -> processors.PostProcessor | None:
    """The template that a bare vocabulary implies: BERT's for WordPiece, RoBERTa's for BPE and MPNet."""
    if "cls_token" not in names or "sep_token" not in names:
        return None
    sep, cls = ((names[key], backend.token_to_id(names[key])) for key in ("sep_token", "cls_token"))
    if isinstance(backend.model, models.WordPiece) and model_type != "mpnet":
        return processors.BertProcessing(sep, cls)
    return processors.RobertaProcessing(sep, cls, add_prefix_space=False)
