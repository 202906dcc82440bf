"""Conversations, in OpenAI's layout or in ShareGPT's."""

from typing import Any

from lmcli.data.readers.columns import field, first_field
from lmcli.data.readers.source import Row, Source
from lmcli.data.readers.values import structured
from lmcli.data.records import TURN_NAMES, Record
from lmcli.errors import InputError

_ROLES = {"human": "user"} | dict.fromkeys(("gpt", "chatgpt", "bot", "model"), "assistant")


def turns_of(fields: dict[str, Any]) -> list[Any] | None:
    """As the row has them, if it is a conversation."""
    turns = structured(next((fields[name] for name in TURN_NAMES if fields.get(name)), None))
    first = turns[0] if isinstance(turns, list) and turns else None
    return turns if isinstance(first, dict) and first.keys() & {"role", "from"} else None


def _message(turn: Any, number: int) -> tuple[str, str]:
    role = first_field(turn, ("role", "from")) if isinstance(turn, dict) else None
    if not isinstance(role, str) or not role.strip():
        raise InputError(f"message {number} has no role. Give each message a 'role' and a 'content'.")
    content = first_field(turn, ("content", "value"))
    if isinstance(content, list):
        parts = [part.get("text") if isinstance(part, dict) else part for part in content]
        content = "".join(parts) if all(isinstance(part, str) for part in parts) else None  # type: ignore[arg-type]
    if not isinstance(content, str) or turn.get("tool_calls") or turn.get("function_call"):
        raise InputError(f"message {number} is not plain text. Pictures, sounds and tool calls cannot be read.")
    role = role.strip().lower()
    return _ROLES.get(role, role), content


def chat_record(row: Row, turns: list[Any], source: Source, labelled: bool) -> Record:
    """The assistant's last turn is the target, and what precedes it is answered."""
    messages = [_message(turn, number) for number, turn in enumerate(turns, 1)]
    if isinstance(system := field(row.fields, "system"), str) and system.strip() and messages[0][0] != "system":
        messages.insert(0, ("system", system))
    last = max((at for at, (role, _) in enumerate(messages) if role == "assistant"), default=len(messages))
    if last < len(messages) - 1:
        if labelled:
            source.mend("left out what follows the last answer in {}", "conversation", row.line, row.file)
        else:
            last = len(messages)
    asked, target = messages[:last], messages[last][1] if last < len(messages) else None
    text = next((content for _, content in reversed(asked) if content.strip()), "")
    return Record(
        row.fields, source.name, row.line, text, target=target if target and target.strip() else None, messages=asked
    )
