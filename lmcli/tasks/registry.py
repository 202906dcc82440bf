"""The tasks are the files in these folders. They are listed without being imported, so `--help` needs no torch."""

import pkgutil
from collections.abc import Sequence
from importlib import import_module
from typing import TYPE_CHECKING

from lmcli import events
from lmcli.errors import InputError
from lmcli.tasks import benchmarks, embedding, pretraining, scoring, supervised

if TYPE_CHECKING:
    from lmcli.model.files.stored import StoredModel
    from lmcli.options.fields import Options
    from lmcli.tasks.base import Task

_FOLDERS = {
    "finetune": (supervised,),
    "eval": (supervised, pretraining, benchmarks, embedding),
    "predict": (supervised, pretraining, embedding, scoring),
}


def task_modules(command: str) -> dict[str, str]:
    """The module of each task that a command takes, by the task's name."""
    return {
        found.name.replace("_", "-"): f"{folder.__name__}.{found.name}"
        for folder in _FOLDERS[command]
        for found in pkgutil.iter_modules(folder.__path__)
        if not found.ispkg
    }


def task_named(name: str, command: str) -> "type[Task]":
    modules = task_modules(command)
    if name not in modules:
        raise InputError(f"the task is one of {', '.join(modules)}, not '{name}'.")
    return import_module(modules[name]).TASK


def tasks_of(command: str) -> "list[type[Task]]":
    return [task_named(name, command) for name in task_modules(command)]


def task_of_model(asked: str | None, model: "StoredModel", command: str) -> "type[Task]":
    """The task asked for, or the one that the model was trained for. An untrained head is never used."""
    config, name = model.config, asked or model.settings.get("task")
    task = task_named(name, command) if name else next((t for t in tasks_of(command) if t.is_meant_by(config)), None)
    if task and not task.lack(config):
        return task
    possible = [other for other in tasks_of(command) if not other.lack(config)]
    if task:
        names = ", ".join(other.name for other in possible)
        way_out = f"It can do: {names}." + " Or run `lmcli finetune` first." * task.is_finetuned
        raise InputError(f"cannot do {task.name}: the model {task.lack(config)}. {way_out}", model.name)
    return min(possible, key=lambda other: other.is_finetuned)  # a decoder can do seq2seq, but only if asked to


def check_flags(kinds: "Sequence[type[Task]]", options: "Options", command: str) -> None:
    """Refuse a flag that none of a task's `kinds` takes, or warn of it."""
    from lmcli.tasks.prompting.entailment import EntailedLabel
    from lmcli.tasks.prompting.plan import PromptedChoice, PromptedLabel

    for option in options.given():
        if option.flag.misfit is None or any(option.name in kind.flags for kind in kinds):
            continue
        others = [kind for task in tasks_of(command) for kind in task.kinds()]
        others += [] if command == "finetune" else [PromptedLabel, PromptedChoice, EntailedLabel]
        takers = ", ".join(kind.variant or kind.name for kind in others if option.name in kind.flags)
        here = kinds[0].variant or kinds[0].name
        misfit = f"{option.spelled} belongs to {takers}, and the task here is {here}."
        if option.flag.misfit == "warn":
            events.warn(f"{misfit} It has no effect.")
        elif kinds[0].is_finetuned and option.flag.group != "Prompt":
            raise InputError(f"{option.spelled} does not apply to {here}, only to {takers}.")
        else:
            raise InputError(misfit)
