"""`lmcli inspect`: what is in a data set, a corpus, a tokenizer, a model or a run. None of it needs torch."""

import os
import re
import shutil
import sys
import tempfile
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from lmcli import events
from lmcli.data.corpora.corpus import Corpus
from lmcli.data.readers import NoLabelsError
from lmcli.data.readers.formats.folders import split_of
from lmcli.data.splits.survey import Survey, data_shape, survey
from lmcli.data.tokenizer import Tokenizer
from lmcli.data.tokenizer.files import TOKENIZER_FILE
from lmcli.errors import InputError
from lmcli.model.families import stored_config
from lmcli.options.fields import as_tuple, options_of
from lmcli.options.viewing import InspectOptions
from lmcli.reporting.facts.corpus import corpus_facts, shard_facts
from lmcli.reporting.facts.data import TASK_OF_SHAPE, data_facts
from lmcli.reporting.facts.lengths import Ruler
from lmcli.reporting.facts.model import model_entries, run_facts, stored_facts
from lmcli.reporting.facts.tokenizer import tokenizer_facts, traced_texts
from lmcli.reporting.runs import RUN_KINDS, Run, stages_in
from lmcli.stages.api import command
from lmcli.stages.inputs import tokenizer_folder
from lmcli.store.adapters import holder_of_tokenizer, is_adapter
from lmcli.store.atomic import read_json
from lmcli.store.hub import locate
from lmcli.store.manifest import MANIFEST_FILE, Manifest, read_manifest
from lmcli.store.model_files import CONFIG_FILE, WEIGHTS_FILE
from lmcli.tasks.objectives import OBJECTIVES

Result = dict[str, Any]
_SHAPE_OF_TASK: dict[str | None, Any] = {task: shape for shape, task in reversed(TASK_OF_SHAPE.items())}
_LABEL_OPTIONS = ("pair_column", "label_column", "choice_column", "multi_label")
_DATA_OPTIONS = tuple(option.name for option in options_of(InspectOptions) if option.name != "text")
_FOLDER_PARTS = (TOKENIZER_FILE, WEIGHTS_FILE, CONFIG_FILE, MANIFEST_FILE)


@command(InspectOptions)
def inspect(options: InspectOptions) -> Result:
    name = str(options.path)
    if not name:
        raise InputError("the path is empty. Name a file or a folder.")
    if name == "-" or (os.path.exists(name) and Path(name).is_fifo()):  # noqa: PTH110 (it takes any name)
        kind, facts = _piped(name, options)
    elif os.path.isdir(name):  # noqa: PTH112
        kind, facts = _folder(Path(name), options)
    elif Path(name).name in _FOLDER_PARTS and Path(name).is_file():
        raise InputError("is one part of a tokenizer or a model. Name the folder that holds it.", name)
    elif os.path.exists(name) or name.startswith("hf:"):  # noqa: PTH110
        kind, facts = _texts(name, options)
    elif re.search(r"\.[a-z]{2,8}\d?$", name) or set(options.changed()) - {"text"}:
        raise InputError("there is no such file or folder. Check the path.", name)
    else:
        kind, facts = _published(name, options)
    return {"kind": kind, "path": name, **facts}


def _is_model(folder: Path) -> bool:
    """A folder of data may have a config.json too."""
    if is_adapter(folder):
        return True
    return (folder / CONFIG_FILE).is_file() and (
        (folder / WEIGHTS_FILE).is_file() or "model_type" in read_json(folder / CONFIG_FILE)
    )


def _is_tokenizer(folder: Path) -> bool:
    names = {path.name for path in folder.iterdir() if not path.name.startswith(".")}
    return bool(names & {TOKENIZER_FILE, "merges.txt", "tokenizer_config.json"}) or names == {"vocab.txt"}


def _published(name: str, options: InspectOptions) -> tuple[str, Result]:
    folder = locate(name, weights=False)
    return _folder(locate(name, vet=stored_config) if _is_model(folder) else folder, options)


def _folder(folder: Path, options: InspectOptions) -> tuple[str, Result]:
    manifest, texts = read_manifest(folder), as_tuple(options.text)
    if manifest and manifest.kind == "sweep":
        options.allow_only((), "a sweep", folder)
        return "workspace", {"finished": manifest.finished, "stages": [_stage(*stage) for stage in stages_in(folder)]}
    if manifest:
        kind = manifest.kind
    elif _is_model(folder):
        kind = "model"
    elif _is_tokenizer(folder):
        kind = "tokenizer"
    else:
        # A model may have been written beside its data.
        has_data = options.changed() or any(split_of(path.name) for path in folder.iterdir() if path.is_file())
        if has_data or not (stages := stages_in(folder)):
            return _texts(str(folder), options)
        return "workspace", {"stages": [_stage(*stage) for stage in stages]}
    options.allow_only(("text",), f"a {kind} folder", folder)
    if kind in RUN_KINDS:
        run = manifest and Run(folder, manifest)
        facts = run_facts(run) if run else {"finished": True, **stored_facts(folder)}
        folder = run.checkpoints[-1] if run and run.checkpoints and not facts["finished"] else folder
    elif manifest and not manifest.finished:
        facts = {"finished": False}
    elif manifest and kind == "shards":
        facts = {"finished": True, **shard_facts(folder, manifest)}
    else:
        trained = {"corpus": manifest.settings.get("corpus"), **manifest.result} if manifest else {}
        return kind, {"finished": True, **trained, **tokenizer_facts(folder, texts)}
    return kind, facts | ({"texts": traced_texts(Tokenizer.load(holder_of_tokenizer(folder)), texts)} if texts else {})


def _stage(folder: Path, manifest: Manifest) -> Result:
    stage = {"path": str(folder), "kind": manifest.kind, "finished": manifest.finished}
    if manifest.kind not in RUN_KINDS:
        return stage
    run = Run(folder, manifest)
    score = {run.main_metric: run.metrics.get(run.main_metric)}
    return stage | {"task": run.task, "steps": run.progress["steps"], "score": score}


def _piped(name: str, options: InspectOptions) -> tuple[str, Result]:
    """A pipe can be read only once, and it takes one reading to tell data from a corpus."""
    if name == "-" and sys.stdin.isatty():
        raise InputError("nothing is piped in. Pipe a file in, or name it.", "stdin")
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "stdin" if name == "-" else Path(name).name)
        with copy.open("wb") as file, nullcontext(sys.stdin.buffer) if name == "-" else Path(name).open("rb") as pipe:
            shutil.copyfileobj(pipe, file)
        return _texts(str(copy), options)


def _ruler(options: InspectOptions) -> Ruler | None:
    if options.tokenizer is not None:
        return Ruler(Tokenizer.load(tokenizer_folder(options.tokenizer)), options.max_length)
    if options.model is None:
        if options.max_length is not None:
            raise InputError("--max-length counts tokens, so it needs --model or --tokenizer.")
        return None
    folder = locate(options.model, weights=False)
    if not ((folder / CONFIG_FILE).is_file() or is_adapter(folder)):
        raise InputError("holds no finished model. Name one or its checkpoint, or give --tokenizer.", options.model)
    config, manifest = model_entries(folder)[0], read_manifest(folder)
    tokenizer = Tokenizer.load(holder_of_tokenizer(folder))
    settings = manifest.settings if manifest else {}
    # A fine-tuned model reads texts as it did in training; a language model takes all the context it knows.
    limit = settings.get("max_length" if "data" in settings else "context") or config.max_length
    return Ruler(tokenizer.with_template("decoder") if config.causal else tokenizer, options.max_length or limit)


def _labelled(name: str, options: InspectOptions) -> Survey | None:
    """None for a corpus. Prose can pass for a broken table, but a broken table is never taken for prose."""
    try:
        is_plain = data_shape(name, options.reading) is None
    except InputError:  # `survey` tells a fault from a folder of texts
        is_plain = False
    heard: list[events.Event] = []
    try:
        with events.listening(heard.append) if is_plain else nullcontext():
            surveyed = survey(name, options.reading)
    except InputError as error:
        if is_plain:
            return None
        if not isinstance(error, NoLabelsError):
            raise
        events.note(f"Reading it as a corpus, since as labelled data: {error}")
        return None
    if is_plain and any(len(split.malformed) >= len(split.records) for split in surveyed.splits):
        return None
    for event in heard:
        events.emit(event)
    return surveyed


def _texts(name: str, options: InspectOptions) -> tuple[str, Result]:
    """Labelled data, or failing that a corpus."""
    options.allow_only(_DATA_OPTIONS, "data", name)
    wants_labels = options.task in _SHAPE_OF_TASK or bool(set(options.changed()) & set(_LABEL_OPTIONS))
    wants_corpus = options.task in OBJECTIVES or options.documents is not None or options.keep_line_breaks
    if wants_labels and wants_corpus:
        raise InputError("some of these flags are for a corpus, and others for labelled data. Drop one kind.")
    ruler = _ruler(options)
    measured = {"max_length": ruler.limit} if ruler and ruler.limit else {}
    if wants_labels:
        return "data", measured | data_facts(survey(name, options.reading, _SHAPE_OF_TASK.get(options.task)), ruler)
    if not wants_corpus and (surveyed := _labelled(name, options)):
        return "data", measured | data_facts(surveyed, ruler)
    with tempfile.TemporaryDirectory() as cache:
        return "corpus", measured | corpus_facts(Corpus.open([name], options.corpus_reading, Path(cache)), ruler)
