"""What `eval` scores a model on when no data is named: the data that was held out of its training."""

import hashlib
from dataclasses import replace
from pathlib import Path
from typing import Any

from lmcli import events
from lmcli.data.files.names import is_pipe, lasting_name, source_name
from lmcli.data.readers import NoLabelsError
from lmcli.data.readers.formats.folders import split_of
from lmcli.data.records import ReadOptions, Shape
from lmcli.data.splits import Split, has_splits, read_split, split_files, training_splits
from lmcli.errors import InputError
from lmcli.model.files.stored import StoredModel
from lmcli.options.fields import as_names
from lmcli.options.inference import EvalOptions
from lmcli.store.manifest import file_hash

NAME_DATA = "Name the data: `lmcli eval DATA`."


def content_hash(split: Split) -> str:
    """Of the records as read, so that it also covers a pipe, and the share that was held out."""
    digest = hashlib.sha256()
    for record in split.records:
        entities = list(map(tuple, record.entities)) if record.entities else []
        shown = f"{(record.text, record.text_pair, record.label, record.tokens, record.tags)!a}{entities!a}"
        # Only where there are any, so that the hashes in stored runs hold.
        if any(more := (record.labels, record.question, record.answers, record.choices)):
            shown += ascii(more)
        if record.target:
            shown += ascii((record.target, record.messages))
        digest.update(shown.encode())
    return digest.hexdigest()


def path_identity(path: Path) -> str:
    """A file is known by its content, and a folder of texts or a split on the hub by its name."""
    return file_hash(path) if path.is_file() else "" if is_pipe(path) else lasting_name(str(path))


def own_setting(model: StoredModel, key: str, task: str) -> Any:
    if key not in model.settings:
        raise InputError(f"has no held-out data of its own for {task}. {NAME_DATA}", model.name)
    return model.settings[key]


def check_unchanged(model: StoredModel, role: str, content: str) -> None:
    if model.settings["identity"][role] != content:
        raise InputError(
            f"{role} has changed since the model was trained, so what was held out is unknown. {NAME_DATA}"
        )


def named_by_its_use(split: Split, model: StoredModel) -> Split:
    """A file that the model was trained on is no test data, whatever it is called."""
    settings, inputs = model.settings, model.manifest.inputs if model.manifest else {}
    if "data" not in settings:
        return split
    # Older folders do not note which of their inputs were for training.
    known = {own for path, own in inputs.items() if path == settings["data"] or split_of(Path(path).name) == "train"}
    known = set(settings.get("trained_on", known))
    if seen := [path for path in split.paths if path_identity(path) in known]:
        events.warn(f"The model was trained on {source_name(seen[0])}, so it will score lower on new texts.")
    return replace(split, name="train") if len(seen) == len(split.paths) else split


def own_split(model: StoredModel, task: str, shape: Shape, options: EvalOptions) -> Split:
    names, settings, asked = as_names(own_setting(model, "data", task)), model.settings, options.split
    reading = ReadOptions.of_run(settings)
    events.note(f"Data: {', '.join(names)}, which the model was fine-tuned on.")
    if options.reading != ReadOptions():
        events.warn("It is read as it was then. Flags for columns and formats apply only to DATA that you name.")
    tests = [
        path
        for name in names
        if asked in (None, "test") and has_splits(name)
        for path in split_files(Path(name), "test")
    ]
    if tests:
        try:
            return read_split("test", tests, shape, reading)
        except NoLabelsError:
            if asked:
                raise
            events.warn("Its test data has no labels to score against, so dev is used.")
    elif asked == "test":
        raise InputError(f"has no test split. {NAME_DATA}", names[0])
    seed, is_whole = settings.get("split_seed", settings["plan"]["seed"]), "folds" in settings
    if is_whole and asked != "train" and not any(has_splits(name) and split_files(Path(name), "dev") for name in names):
        raise InputError(
            f"was trained on all of its data, and `lmcli inspect` shows how its folds scored. {NAME_DATA}", model.name
        )
    needs_dev = not (is_whole and asked == "train")
    train, dev = training_splits(names, shape, reading, dev=settings["dev"], seed=seed, needs_dev=needs_dev)
    if dev.held_out:
        check_unchanged(model, "the dev data", content_hash(dev))
    return train if asked == "train" else dev
