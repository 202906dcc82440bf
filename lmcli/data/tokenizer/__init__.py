"""Text to token ids and back, for our own tokenizers and for published ones."""

import copy
import hashlib
import json
import re
import unicodedata
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from tokenizers import Encoding, Regex, decoders, models, pre_tokenizers
from tokenizers import Tokenizer as Backend

from lmcli.data.tokenizer.files import CONFIG_FILE, ROLES, TOKENIZER_FILE, read_tokenizer
from lmcli.data.tokenizer.template import FIRST, SECOND, Ids, Template
from lmcli.data.tokenizer.word_starts import WordStarts
from lmcli.errors import InputError
from lmcli.store.atomic import write_bytes, write_json

TYPED_MASK = "[MASK]"
_SURROGATE = re.compile("[\ud800-\udfff]")
_GPT1_LINE_BREAK = "\n</w>"


class SpecialIds(NamedTuple):
    pad: int | None
    unk: int | None
    cls: int | None
    sep: int | None
    mask: int | None
    bos: int | None
    eos: int | None


class Encoded(NamedTuple):
    ids: list[int]
    offsets: list[tuple[int, int]]  # in characters; a token that holds a leading space covers it


class EncodedWords(NamedTuple):
    ids: list[int]
    first_pieces: list[int]  # for each word, an index into `ids`


def without_surrogates(text: str) -> str:
    """JSON can spell half a surrogate pair, and UTF-8 cannot. One character for one: offsets hold."""
    return _SURROGATE.sub("\ufffd", text)


def _continues_letter(character: str) -> bool:
    """A combining mark, or the vowel or last consonant of a Hangul syllable that is spelled in parts."""
    return unicodedata.category(character)[0] == "M" or "\u1160" <= character <= "\u11ff"


def _over_whole_letters(text: str, offsets: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """Where a normaliser composes a letter or drops its accent, the library counts only its first character."""
    if text.isascii():
        return offsets
    stops = {len(text), *(start for start, _ in offsets)}
    for index, (start, end) in enumerate(offsets):
        while start < end and end not in stops and _continues_letter(text[end]):
            offsets[index] = start, (end := end + 1)
    return offsets


def fingerprint_of(definition: dict[str, Any]) -> str:
    """A hash of what decides the ids of plain text, in a tokenizer.json."""
    deciding = [definition[part] for part in ("normalizer", "pre_tokenizer", "model")]
    deciding.append([token for token in definition["added_tokens"] if not token["special"]])
    return hashlib.sha256(json.dumps(deciding, sort_keys=True).encode()).hexdigest()


class Tokenizer:
    """Encoding adds no special tokens and parses none; `wrap` puts them around ids."""

    def __init__(self, backend: Backend, settings: dict[str, Any]):
        """Takes `backend` over. `settings` are entries of tokenizer_config.json."""
        self._backend = backend
        self._settings = settings
        self._processor, self._pre_tokenizer = backend.post_processor, backend.pre_tokenizer
        self._template = Template.of_processor(self._processor)
        inputs = settings.get("model_input_names", ["token_type_ids"])
        if not self._template.has_segments or "token_type_ids" not in inputs:
            self._template = self._template.without_segments()

        names = (settings.get(f"{role}_token") for role in ROLES)
        self.special = SpecialIds(*(None if name is None else backend.token_to_id(name) for name in names))
        added = backend.get_added_tokens_decoder()
        self.special_ids = np.array(sorted(i for i, token in added.items() if token.special), np.int64)

        backend.post_processor = None  # some trim offsets, which would then differ by family
        backend.encode_special_tokens = True
        if isinstance(backend.decoder, decoders.WordPiece):
            backend.decoder.cleanup = False
        if isinstance(backend.model, models.Unigram) and self._pre_tokenizer and len(self.special_ids):
            # Unigram has its special tokens among its pieces, and would find them in text unless it is cut.
            spellings = [added[index].content for index in self.special_ids]
            pattern = "|".join(f"{re.escape(text[0])}(?={re.escape(text[1:])})" for text in spellings)
            cut = pre_tokenizers.Split(Regex(pattern), "merged_with_previous")
            backend.pre_tokenizer = pre_tokenizers.Sequence([self._pre_tokenizer, cut])

    @classmethod
    def load(cls, folder: Path) -> Self:
        return cls(*read_tokenizer(Path(folder)))

    def save(self, folder: Path, *, max_length: int | None = None) -> None:
        stored = Backend.from_str(self._backend.to_str())
        stored.post_processor, stored.pre_tokenizer = self._processor, self._pre_tokenizer
        segments = ["token_type_ids"] if self._template.has_segments else []
        config = self._settings | {
            # A family's own class would rebuild the pipeline its way and ignore ours.
            "tokenizer_class": "PreTrainedTokenizerFast",
            "model_input_names": ["input_ids", *segments, "attention_mask"],
            "clean_up_tokenization_spaces": False,
        }
        # Written even when null, so that loading does not fill a role in from the family's usual names.
        config |= {f"{role}_token": config.get(f"{role}_token") for role in ROLES}
        if max_length is not None:
            config["model_max_length"] = max_length
        folder.mkdir(parents=True, exist_ok=True)
        write_bytes(folder / TOKENIZER_FILE, stored.to_str().encode())
        write_json(folder / CONFIG_FILE, dict(sorted(config.items())))

    @cached_property
    def vocab_size(self) -> int:
        """One more than the highest id, which a count of tokens would miss where ids have gaps."""
        return max(self._backend.get_vocab().values()) + 1

    def definition(self) -> dict[str, Any]:
        """The pipeline that encodes plain text, in the form of tokenizer.json."""
        return json.loads(self._backend.to_str())

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint_of(self.definition())

    @cached_property
    def word_starts(self) -> WordStarts:
        tokens = [self.token(index) for index in range(self.vocab_size)]
        return WordStarts(self.definition(), tokens)

    @property
    def token_names(self) -> dict[str, str]:
        """The spelling of `eos_token` and its like."""
        return {name: value for name, value in self._settings.items() if name.endswith("_token") and value}

    @property
    def chat_template(self) -> str | None:
        """Its source, in Jinja."""
        source = self._settings.get("chat_template")
        if isinstance(source, list):
            named = (each for each in source if isinstance(each, dict) and each.get("name") == "default")
            source = next(named, {}).get("template")
        return source if isinstance(source, str) else None

    @property
    def has_chat_template(self) -> bool:
        return bool(self.chat_template)

    @property
    def separator_id(self) -> int:
        """The token that ends a document. GPT-1 has no special one, and gets its line break."""
        for index in (self.special.eos, self.special.sep, self._backend.token_to_id(_GPT1_LINE_BREAK)):
            if index is not None:
                return index
        raise InputError(f"the tokenizer has no token that ends a text. Name an eos_token in {CONFIG_FILE}.")

    def with_template(self, style: Literal["bert", "encoder", "decoder"]) -> Self:
        changed = copy.copy(self)
        if style == "decoder":
            bos = tuple(slot for slot in self._template.prefix if slot[0] == self.special.bos)
            between = self.separator_id if self.special.sep is None else self.special.sep
            template = Template((*bos, (FIRST, 0)), (*bos, (FIRST, 0), (between, 0), (SECOND, 0)))
            if self.special.pad is None and self.special.eos is not None:
                changed.special = self.special._replace(pad=self.special.eos)
                changed._settings = self._settings | {"pad_token": self.token(self.special.eos)}
        else:
            cls, sep = self.special.cls, self.special.sep
            if cls is None or sep is None:
                raise InputError(
                    "the tokenizer has no [CLS] and [SEP] tokens, which an encoder needs. "
                    "Use an encoder's tokenizer, or one from `lmcli tokenize-train`."
                )
            single = ((cls, 0), (FIRST, 0), (sep, 0))
            template = Template(single, (*single, (SECOND, 1), (sep, 1)))
        changed._template = template if style == "bert" else template.without_segments()
        changed._processor = changed._template.to_processor(self._backend)
        return changed

    def with_model(self, model: dict[str, Any]) -> Self:
        """The same pipeline around another vocabulary, given as in tokenizer.json."""
        backend = Backend.from_str(json.dumps(self.definition() | {"model": model}))
        backend.post_processor, backend.pre_tokenizer = self._processor, self._pre_tokenizer
        return type(self)(backend, self._settings)

    def wrap(self, ids: Ids, pair: Ids | None = None) -> tuple[np.ndarray, np.ndarray]:
        """The ids with the template's special tokens around them, and their segments."""
        return self._template.apply(ids, pair)

    def added_count(self, pair: bool = False) -> int:
        return len(self._template.pair) - 2 if pair else len(self._template.single) - 1

    @property
    def prefix_length(self) -> int:
        return len(self._template.prefix)

    def encodings(self, texts: list[str], *, offsets: bool) -> list[Encoding]:
        """The library's own results, for callers that cannot afford a Python object for every token."""
        encode: Callable[..., list[Encoding]]
        encode = self._backend.encode_batch if offsets else self._backend.encode_batch_fast
        try:
            return encode(texts, add_special_tokens=False)
        except (TypeError, UnicodeError):
            return encode(list(map(without_surrogates, texts)), add_special_tokens=False)

    def encode_ids(self, texts: list[str]) -> list[list[int]]:
        return [encoding.ids for encoding in self.encodings(texts, offsets=False)]

    def encode(self, texts: list[str]) -> list[Encoded]:
        encoded = zip(texts, self.encodings(texts, offsets=True), strict=True)
        return [Encoded(encoding.ids, _over_whole_letters(text, encoding.offsets)) for text, encoding in encoded]

    def encode_words(self, sentences: list[list[str]]) -> list[EncodedWords]:
        """The ids of the words joined by spaces, as in running text, with a piece for every word."""
        encoded = self.encode([" ".join(words) for words in sentences])
        return [self._align(words, *tokens) for words, tokens in zip(sentences, encoded, strict=True)]

    def _align(self, words: list[str], ids: list[int], offsets: list[tuple[int, int]]) -> EncodedWords:
        first_pieces, stand_ins = [], list[int]()
        token = word_start = 0
        for word in words:
            word_end = word_start + len(word)
            while token < len(ids) and offsets[token][1] <= word_start:
                token += 1
            first_pieces.append(token + len(stand_ins))
            if word and token < len(ids) and offsets[token][0] < word_end:
                token += 1
            else:
                stand_ins.append(first_pieces[-1])
            word_start = word_end + 1
        for position in stand_ins:
            ids.insert(position, self._stand_in_id)
        return EncodedWords(ids, first_pieces)

    @cached_property
    def _stand_in_id(self) -> int:
        if self.special.unk is None or self.special.unk == self.special.eos:
            return self.encode_ids(["?"])[0][-1]
        return self.special.unk

    def encode_masked(self, text: str) -> list[int]:
        """The ids of a text in which each typed [MASK] becomes the mask token."""
        if self.special.mask is None:
            raise InputError("this model's tokenizer has no mask token. Use a masked language model.")
        *before_masks, rest = text.split(TYPED_MASK)
        # The mask stands for a token that holds its own leading space.
        *parts, last = self.encode_ids([*(part.rstrip(" ") for part in before_masks), rest])
        return [index for part in parts for index in (*part, self.special.mask)] + last

    def decode(self, ids: Sequence[int] | np.ndarray) -> str:
        return self._backend.decode([int(index) for index in ids], skip_special_tokens=False)

    def token(self, index: int) -> str:
        """The vocabulary's spelling; empty for an id that only pads a model's embedding matrix."""
        return self._backend.id_to_token(int(index)) or ""
