"""Checked reading of the entries of a config.json."""

import json
from collections.abc import Mapping
from typing import Any, NoReturn

from lmcli import events
from lmcli.errors import InputError

_KIND_NAMES = {
    bool: "true or false",
    int: "a whole number",
    float: "a number, 0 or more",
    str: "a string",
    list: "a list",
    dict: "an object",
}


def refuse(key: str, value: Any) -> NoReturn:
    shown = json.dumps(value)
    shown = shown if len(shown) <= 80 else f"{shown[:77]}..."
    raise InputError(
        f"the setting {key} = {shown} is not implemented, and lmcli will not approximate it. Choose a model without it."
    )


def _is_kind(value: Any, kind: type) -> bool:
    if kind in (int, float):
        return type(value) in (int, kind) and 0 <= value < 2**62
    return isinstance(value, kind)


class Settings:
    """Reading an entry takes it out, so that what remains is what no computation here depends on."""

    def __init__(self, entries: Mapping[str, Any]):
        self.remaining = dict(entries)

    def take(self, key: str, default: Any) -> Any:
        """The entry, which must be of the default's type. An absent or null one gives the default."""
        value, kind = self.remaining.pop(key, None), type(default)
        if value is None:
            return default
        if not _is_kind(value, kind):
            raise InputError(f"{key} must be {_KIND_NAMES[kind]}, not {json.dumps(value)}. Correct it.")
        return kind(value)

    def choose(self, key: str, default: str, choices: Mapping[str, Any]) -> Any:
        name = self.take(key, default)
        return choices[name] if name in choices else refuse(key, name)

    def require(self, key: str, implemented: Any) -> None:
        value = self.remaining.pop(key, None)
        if value is not None and value != implemented:
            refuse(key, value)

    def merge_dropout(self, key: str, default: float, rate: float) -> None:
        """One rate serves embeddings and residual branches here, where some families have two."""
        if (own_rate := self.take(key, default)) != rate:
            events.note(f"this model's {key} is {own_rate}; training uses its other dropout rate, {rate}.")

    def rotary(self, parameters: Mapping[str, Any], default: float, *kinds: str) -> tuple[float, str, "Settings"]:
        """Of one `rope_parameters` object: the base, the kind of scaling and its entries. Other `kinds` are refused."""
        self.require("partial_rotary_factor", 1)
        rotary = Settings({**parameters, **self.take("rope_scaling", {})})
        named = [rotary.take(key, "default") for key in ("rope_type", "type")]
        for kind in named:
            if kind not in ("default", *kinds):
                refuse("rotary scaling", kind)
        rotary.require("partial_rotary_factor", 1)
        kind = next((kind for kind in named if kind != "default"), "default")
        return rotary.take("rope_theta", default) or refuse("rope_theta", 0), kind, rotary
