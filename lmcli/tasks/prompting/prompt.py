"""The text around a blank: a `--prompt` filled with a record, and the words that stand for labels."""

import json
import re
from collections.abc import Sequence

from lmcli import events
from lmcli.data.readers.columns import listed
from lmcli.data.readers.examples.labels import label_key
from lmcli.data.records import BLANK, Record
from lmcli.data.tokenizer import TYPED_MASK, Tokenizer
from lmcli.errors import InputError
from lmcli.tasks.supervised.common.labels import class_labels

_EXAMPLE = r"'Review: {text}\nIt was {label}'"
_SYNTAX = re.compile(r"(\\[nt\\]|\{\{|\}\}|\{[^{}]+\}|[{}])")
_ESCAPES = {"\\n": "\n", "\\t": "\t", "\\\\": "\\", "{{": "{", "}}": "}"}
_BLANK = re.compile(f"{BLANK}|{re.escape(TYPED_MASK)}")
_OWN_FIELDS = ("text", "text_pair", "question")


def _value(record: Record, name: str) -> str | None:
    if name == "text":
        return record.whole_text
    if name in _OWN_FIELDS and (own := getattr(record, name)) is not None:
        return str(own)
    alike = (value for key, value in record.fields.items() if key.strip().casefold() == name.casefold())
    value = record.fields.get(name, next(alike, None))
    return value if value is None or isinstance(value, str) else json.dumps(value, ensure_ascii=False)


class Template:
    """The text of a `--prompt`, with fields that a record fills."""

    def __init__(self, template: str | None):
        self.template = template
        self._literals, self.fields = [""], list[str]()  # a field comes after the literal of its index
        for number, piece in enumerate(_SYNTAX.split(template or "")):
            if number % 2 == 0 or piece in _ESCAPES:
                self._literals[-1] += _ESCAPES[piece] if number % 2 else piece
            elif len(piece) == 1:
                raise InputError(f"--prompt has a lone '{piece}'. Write a field as {{text}}, and a brace twice.")
            else:
                self.fields.append(piece[1:-1].strip())
                self._literals.append("")

    def problem(self, record: Record) -> str | None:
        named = [name for name in self.fields if name != "label"]
        if lacking := [name for name in named if _value(record, name) is None]:
            known = listed([f"{{{name}}}" for name in dict.fromkeys(["text", *record.fields])])
            return f"has nothing for {{{lacking[0]}}} in --prompt. It has {known}."
        # Any other field may be the column that the second text came from.
        if record.text_pair and self.template and {*named} <= {"text", "question"}:
            return "has two texts, and --prompt uses one. Add {text_pair}, or name the one with --text-column."
        return None

    @property
    def closing(self) -> str:
        """What every filled prompt ends with."""
        return self._literals[-1]

    def values(self, record: Record) -> list[str]:
        return [_value(record, name) or "" for name in self.fields]

    def joined(self, values: Sequence[str]) -> str:
        """Filled with `values`, which may have been shortened."""
        return "".join(text + value for text, value in zip(self._literals, [*values, ""], strict=True))

    def _filled(self, record: Record, start: int, end: int, label: str = "") -> str:
        """The literals from `start` to `end`, both included, with the fields between them."""
        values = [label if name == "label" else _value(record, name) or "" for name in self.fields[start:end]] + [""]
        return "".join(text + value for text, value in zip(self._literals[start : end + 1], values, strict=True))

    def filled(self, record: Record, label: str = "") -> str:
        """With no template, the record's own texts."""
        if self.template is not None:
            return self._filled(record, 0, len(self.fields), label)
        parts = (record.whole_text, record.text_pair, record.question)
        return " ".join(part.strip() for part in parts if part and part.strip())


class Prompt(Template):
    """With no template, an option goes into the blank of its record's text, or else after that text."""

    def __init__(self, template: str | None, *, for_choices: bool, is_answered: bool = False):
        """A prompt that `is_answered`, as by an encoder-decoder, needs no blank: the option follows it."""
        super().__init__(template)
        self._needs_blank = template is not None and not is_answered
        if is_answered and not for_choices and "label" not in self.fields:
            self._literals[-1] += "" if self._literals[-1][-1:].isspace() else " "
            self._literals.append("")
            self.fields.append("label")
        blanks = self.fields.count("label")
        if blanks > 1 or not (blanks or for_choices):
            raise InputError(f"--prompt needs {{label}} once, where the answer goes, as in {_EXAMPLE}.")
        if self.fields == ["label"] and not for_choices:
            raise InputError(f"--prompt has no {{text}}, so every record would get one answer. Try {_EXAMPLE}.")

    @staticmethod
    def for_text(template: str) -> Template:
        """A prompt with no blank: the input of a model that writes its answer."""
        parsed = Template(template)
        if "label" in parsed.fields:
            raise InputError("--prompt is the model's input here, so it takes no {label}. Or add --task classify.")
        if not parsed.fields:
            raise InputError("--prompt has no {text}, so every record would get one answer. Try 'summarize: {text}'.")
        return parsed

    @property
    def opening(self) -> str:
        """What every filled prompt begins with."""
        return self._literals[0]

    def problem(self, record: Record) -> str | None:
        if problem := super().problem(record):
            return problem
        blanks = 1 if "label" in self.fields else len(_BLANK.findall(self.filled(record)))
        if blanks > 1:
            return f"has {blanks} blanks (XXXXX or [MASK]), and an option fills one."
        if not blanks and self._needs_blank:
            return "has no blank (XXXXX or [MASK]) for its options. Put {label} in --prompt, where they go."
        return None

    def around_blank(self, record: Record) -> tuple[str, str]:
        if "label" in self.fields:
            at = self.fields.index("label")
            return self._filled(record, 0, at), self._filled(record, at + 1, len(self.fields))
        whole = self.filled(record)
        if blank := _BLANK.search(whole):
            return whole[: blank.start()], whole[blank.end() :]
        return whole and whole + " ", ""


def _entries(given: str, fewest: int) -> list[list[str]]:
    r"""[label, word] or [word] for each entry. A word may hold `\,` and `\=`."""
    entries = [re.split(r"(?<!\\)=", entry, maxsplit=1) for entry in re.split(r"(?<!\\),", given)]
    entries = [[re.sub(r"\\([,=])", r"\1", part).strip() for part in entry] for entry in entries]
    if len(entries) < fewest or len({len(entry) for entry in entries}) > 1 or not all(map(all, entries)):
        raise InputError(f"--label-words takes a word for each label, such as 0=terrible,1=great, not '{given}'.")
    keys = [label_key(entry[0]) for entry in entries]
    if twice := [entry[0] for entry, key in zip(entries, keys, strict=True) if keys.count(key) > 1]:
        raise InputError(f"--label-words has '{twice[0]}' twice. Give one word for each label.")
    return entries


def label_words(given: str | None, labelled: Sequence[Record], fewest: int = 2) -> dict[str, str]:
    """The word of each label. Words with no `label=` go to the data's labels in their order, or are the labels."""
    if given is None:
        if not labelled:
            raise InputError("--prompt needs the labels to choose from: give --label-words terrible,great.")
        labels = class_labels(labelled)
        if not any(character.isalpha() for label in labels for character in label):
            events.warn(f"The model is asked for {listed(labels)}. Words do better: --label-words 0=bad,1=good.")
        return {label: label for label in labels}
    entries = _entries(given, fewest)
    words = [entry[-1] for entry in entries]
    found = {label_key(record.label or "") for record in labelled}
    if len(entries[0]) == 2 or found <= set(map(label_key, words)):
        return {entry[0]: entry[-1] for entry in entries}
    # The label of a word that the data itself uses as a label is not a matter of order.
    if len(found) != len(words) or found & set(map(label_key, words)):
        names = listed(sorted({record.label or "" for record in labelled}))
        raise InputError(f"--label-words does not match the labels {names}. Write each as LABEL=WORD.")
    paired = dict(zip(class_labels(labelled), words, strict=True))
    events.note("Label words, in order: " + listed([f"{label}={word}" for label, word in paired.items()]) + ".")
    return paired


def check_words(tokenizer: Tokenizer, words: list[str]) -> None:
    encoded, special = tokenizer.encode_ids([f" {word}" for word in words]), tokenizer.special
    for word, ids in zip(words, encoded, strict=True):
        if not ids or (special.unk in ids and special.unk != special.eos):
            raise InputError(f"the model's vocabulary cannot spell '{word}'. Choose another with --label-words.")
        if encoded.index(ids) != words.index(word) or words.count(word) > 1:
            twin = words[encoded.index(ids)]
            raise InputError(f"the model reads '{twin}' and '{word}' alike. Choose others with --label-words.")
