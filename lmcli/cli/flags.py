"""Options as Typer's parameters."""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import MISSING
from typing import Annotated, Any, Literal

import typer

from lmcli.options.fields import Flag, Option, Options, flag_name
from lmcli.tasks.registry import task_modules

_GROUPS = (
    "Places Task Corpus Prompt Generation Tokenizer Scaling Length Step Shape Trials Checkpoints Server Hardware "
    "Input Output"
)


class Verbosity(Options):
    quiet: Annotated[bool, Flag("Output", None, "Only warnings and errors on stderr.", short="-q")] = False
    debug: Annotated[bool, Flag("Output", None, "Show the traceback of an error.")] = False


def in_order(options: Iterable[Option]) -> list[Option]:
    return sorted(options, key=lambda option: _GROUPS.index(option.flag.group) if option.flag.group else -1)


def choices(option: Option) -> tuple[str, ...]:
    return tuple(task_modules(option.flag.tasks_of)) if option.flag.tasks_of else option.choices


def usage(option: Option) -> str:
    """Of a positional argument."""
    name = option.flag.metavar or "|".join(choices(option))
    return (name if option.default is MISSING else f"[{name}]") + "..." * option.flag.repeats


def help_of(option: Option) -> str:
    return option.flag.help + " Repeatable." * bool(option.flag.repeats and option.flag.group)


def _parameter(option: Option) -> inspect.Parameter:
    flag, default = option.flag, inspect.Parameter.empty if option.default is MISSING else option.default
    kind: Any = Literal[choices(option)] if choices(option) else list[str] if flag.repeats else option.shell_type
    if flag.group:
        names = filter(None, [flag_name(option.name), flag.short])
        shown: dict[str, Any] = {"rich_help_panel": flag.group, "show_default": default is not None}
        described = typer.Option(*names, metavar=flag.metavar, help=help_of(option), **shown)
    else:
        described = typer.Argument(metavar=usage(option), help=flag.help)
    default = None if default == () else default
    return inspect.Parameter(
        option.name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, described]
    )


def add_parameters(command: Callable[..., None], options: Iterable[Option]) -> None:
    parameters = list(map(_parameter, in_order(options)))
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
