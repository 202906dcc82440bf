"""Messages to token ids, by the model's chat template. A template is a stranger's code, so it runs in a sandbox.

Only the template writes control tokens. While it runs, each character of a message that could begin or end one is
replaced by a stand-in. The control tokens that it wrote then get secret aliases, the characters are put back, and the
text is encoded by a tokenizer that knows those tokens by their aliases alone.
"""

import json
import re
import time
import uuid
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

from tokenizers import AddedToken, Encoding
from tokenizers import Tokenizer as Backend

from lmcli.data.tokenizer import Tokenizer, without_surrogates
from lmcli.errors import InputError

Messages = Sequence[tuple[str, str]]  # roles and contents
# A template may build a token around one of these, as in <|user|>. Any other role is text.
_ROLES = frozenset({"system", "developer", "user", "assistant", "tool", "function", "ipython"})
# Halves of surrogate pairs serve as marks and stand-ins, since no text holds them.
_ODD_ROLE, _ANSWER_START, _ANSWER_END, _FIRST_STAND_IN = "\ud800", "\ud801", "\ud802", 0xD803


class Conversation(NamedTuple):
    ids: list[int]
    answers: list[range]  # where the assistant's turns are in `ids`, each with the token that ends it, if one does


def _to_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    """Jinja's own filter escapes HTML, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


def _compiled(source: str, names: dict[str, str]) -> Callable[..., str]:
    from jinja2 import TemplateError
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    def refuse(cause: str) -> NoReturn:
        raise TemplateError(cause)

    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = _to_json
    # These tags mark the assistant's part for training, and write nothing.
    source = re.sub(r"(\{%-?\s*)generation(\s*-?%\})", r"\1if true\2", source)
    source = re.sub(r"(\{%-?\s*)endgeneration(\s*-?%\})", r"\1endif\2", source)
    try:
        template = sandbox.from_string(source, {**names, "raise_exception": refuse, "strftime_now": time.strftime})
    except TemplateError as error:
        raise InputError(f"this model's chat template cannot be read: {error}") from None

    def render(**variables: Any) -> str:
        try:
            return template.render(**variables)
        except (TemplateError, TypeError) as error:
            raise InputError(f"the model's chat template refuses these messages: {error}") from None

    return render


def _is_control(token: dict[str, Any], source: str) -> bool:
    """Qwen's <think> is not flagged as special. An added word, or a run of spaces, is text like any other."""
    return token["special"] or (token["content"] in source and bool(re.search(r"[^\w\s]", token["content"])))


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer):
        if not (source := tokenizer.chat_template):
            raise InputError("this model's tokenizer has no chat template. Give it plain text, or use a chat model.")
        self._render = _compiled(source, tokenizer.token_names)
        definition, secret = tokenizer.definition(), uuid.uuid4().hex
        controls = [token for token in definition["added_tokens"] if _is_control(token, source)]
        self._aliases = {token["content"]: f"{secret}-{token['id']};" for token in controls}
        self._spelled = re.compile("|".join(map(re.escape, sorted(self._aliases, key=len, reverse=True))) or "(?!)")
        self._answer = re.compile(rf"{_ANSWER_START}.*?{_ANSWER_END}(\s*{secret}-\d+;)?", re.DOTALL)

        edges = sorted({edge for text in map(str.strip, self._aliases) for edge in text[:1] + text[-1:]})
        self._hide = {ord(edge): _FIRST_STAND_IN + index for index, edge in enumerate(edges)}
        self._restore: dict[int, int | None] = dict.fromkeys(map(ord, (_ODD_ROLE, _ANSWER_START, _ANSWER_END)))
        self._restore |= {stand_in: edge for edge, stand_in in self._hide.items()}

        for token in controls:
            token["special"] = True  # a `Tokenizer` reads the spelling of a special token as text
        backend = Backend.from_str(json.dumps(definition))
        backend.add_tokens(
            [
                AddedToken(alias, lstrip=token["lstrip"], rstrip=token["rstrip"], normalized=False)
                for token, alias in zip(controls, self._aliases.values(), strict=True)
            ]
        )
        self._aliased = Tokenizer(backend, {})
        self._true_ids = {backend.token_to_id(self._aliases[token["content"]]): token["id"] for token in controls}
        self.control_ids = frozenset(self._true_ids.values())
        self._never_text = self.control_ids - {tokenizer.special.unk}

    def ids(self, messages: Messages) -> list[int]:
        """The prompt for the assistant's next turn."""
        return self._encoded(self._text(messages, is_whole=False))[0]

    def conversation(self, messages: Messages) -> Conversation:
        """The messages as the model is trained on them."""
        text = self._text(messages, is_whole=True)
        ids, encoding = self._encoded(text)
        starts, ends = ([offsets[side] for offsets in encoding.offsets] for side in (0, 1))
        answers = []
        for found in self._answer.finditer(text):
            start, end = (len(text[:place].translate(self._restore)) for place in found.span())
            answers.append(range(bisect_right(ends, start), bisect_left(starts, end)))
        if not answers and any(role == "assistant" for role, _ in messages):
            raise InputError("the model's chat template leaves out the assistant's answers, so they cannot be learned.")
        return Conversation(ids, answers)

    def _text(self, messages: Messages, is_whole: bool) -> str:
        """With aliases, stand-ins and marks."""
        hidden = []
        for role, content in messages:
            content = without_surrogates(content).translate(self._hide)
            if role not in _ROLES:
                role = _ODD_ROLE + without_surrogates(role).translate(self._hide)
            elif is_whole and role == "assistant":  # within the spaces, which a template may trim
                words = content.strip()
                content = content.replace(words, _ANSWER_START + words + _ANSWER_END, 1)
            hidden.append({"role": role, "content": content})
        text = self._render(messages=hidden, add_generation_prompt=not is_whole)
        return self._spelled.sub(lambda found: self._aliases[found[0]], text)

    def _encoded(self, text: str) -> tuple[list[int], Encoding]:
        (encoding,) = self._aliased.encodings([text.translate(self._restore)], offsets=True)
        # A vocabulary may hold a control token as a word, too.
        if forged := self._never_text.intersection(encoding.ids):
            token = self._aliased.token(min(forged))
            raise InputError(f"a message holds {token}, which this model can only read as a control token. Remove it.")
        return [self._true_ids.get(index, index) for index in encoding.ids], encoding
