"""`lmcli scale plan`: the best size and length for a budget. Only timing the machine takes torch."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

from lmcli import events
from lmcli.data.corpora.corpus import Corpus
from lmcli.data.shards import open_shards
from lmcli.data.tokenizer import Tokenizer
from lmcli.errors import InputError
from lmcli.options.fields import as_names, as_tuple, flag_name, options_of
from lmcli.options.scale import PlanOptions
from lmcli.options.shared import HardwareOptions
from lmcli.results import PlanResult
from lmcli.scaling.drafts import Draft
from lmcli.scaling.findings import law_in
from lmcli.scaling.laws import PUBLISHED, Law
from lmcli.scaling.planning import Planner
from lmcli.scaling.shapes import Shape
from lmcli.stages.api import command
from lmcli.stages.scale.fit import stored_or_fitted_law
from lmcli.stages.train.pretrain_inputs import corpus_or_origins, is_shards, pretraining_tokenizer
from lmcli.store.manifest import read_manifest
from lmcli.store.workspace import cache_folder, newest

Result = dict[str, Any]
_DEFAULT_VOCAB = 30000
_BYTES_PER_TOKEN = 4  # about right for English and a vocabulary of tens of thousands
_COUNT_UNITS = ((10**9, "B"), (10**6, "M"), (10**3, "k"), (1, ""))
_READING = (
    "input_format",
    "encoding",
    "text_column",
    "documents",
    "keep_line_breaks",
    "sheet",
    "separator",
    "cache_dir",
)
_HARDWARE = tuple(option.name for option in options_of(HardwareOptions))


@dataclass(frozen=True)
class _Inputs:
    vocab_size: int
    tokenizer: Path | None  # None: it is still to be trained
    corpus: list[str]  # as the command names it
    corpus_tokens: int | None = None


@command(PlanOptions)
def scale_plan(options: PlanOptions) -> PlanResult:
    sources = as_names(options.corpus)
    if [str(options.law), *sources].count("-") > 1:
        raise InputError("a command has one stdin, and two things here would read it. Name a file for one of them.")
    law, objective = _law(options)
    inputs = _inputs(sources, options)
    draft = Draft(objective, inputs.vocab_size, options.recipe, options.arch, options.batch, options.max_length)
    planner, flags = _planner(draft, inputs, options), options.changed()
    result: Result = {"kind": "plan", "task": objective, "vocab_size": inputs.vocab_size}
    result["budget"] = {name: value for name in ("flops", "seconds", "tokens") if (value := getattr(planner, name))}
    if options.time or flags.keys() & set(_HARDWARE):
        planner, result["machine"] = _timed(planner, options, flags)
    result["laws"] = {name: planner.optimum(one) for name, one in (PUBLISHED | {law.name: law}).items()}
    (shape, run), notes = planner.run(law), list(planner.remarks(law))
    if inputs.corpus_tokens:
        passes = planner.wanted_tokens(law) / inputs.corpus_tokens
        result["corpus"] = {"tokens": inputs.corpus_tokens, "estimated": inputs.tokenizer is None, "passes": passes}
        result["corpus"] |= {"useful_passes": planner.useful_passes, "enough": passes <= planner.useful_passes}
    if not flags.keys() & {"flops", "time", "tokens", "epochs"}:
        notes.append(planner.default_remark())
    if inputs.tokenizer is None and not inputs.corpus:
        notes.append(
            f"First run `lmcli tokenize-train CORPUS --vocab {inputs.vocab_size}`, whose corpus the command takes."
        )
    advice = _command(objective, inputs, shape, _length(options, run), flags)
    return cast(PlanResult, result | {"law": law.name, "run": run, "notes": notes, "command": advice})


def _law(options: PlanOptions) -> tuple[Law, str]:
    """And the objective, which a fitted law knows."""
    name = str(options.law)
    if name in PUBLISHED:
        return PUBLISHED[name], options.objective or "clm"
    if name != "-" and not Path(name).exists():
        raise InputError(f"--law is {', '.join(PUBLISHED)}, a file from `scale fit -o`, or a sweep; not '{name}'.")
    fitted = stored_or_fitted_law(name)
    law, task = law_in(fitted, name), fitted.get("task")
    if task and options.objective not in (None, task):
        raise InputError(f"is a law of {task}, and says nothing of --objective {options.objective}.", name)
    for warning in fitted["warnings"]:
        events.warn(warning)
    return law, options.objective or task or "clm"


def _tokenizer(sources: list[str], options: PlanOptions) -> Path | None:
    if options.vocab and is_shards(sources):
        raise InputError("has its own vocabulary. Leave out --vocab.", sources[0])
    if options.tokenizer or is_shards(sources) or (not options.vocab and newest(lambda run: run.kind == "tokenizer")):
        return pretraining_tokenizer(options.tokenizer, sources)
    return None


def _inputs(named: list[str], options: PlanOptions) -> _Inputs:
    folder, reading, sources = _tokenizer(named, options), options.corpus_reading, named
    tokenizer = None if folder is None else Tokenizer.load(folder)
    vocab_size = tokenizer.vocab_size if tokenizer else options.vocab or _DEFAULT_VOCAB
    # --flops and --tokens are as often a question on paper, which the workspace's corpus should not answer.
    if (
        folder
        and not (options.flops or options.tokens)
        and (made := read_manifest(folder))
        and "corpus" in made.settings
    ):
        sources, reading = corpus_or_origins(named, reading, folder)
    if not sources:
        if not (options.flops or options.time or options.tokens):
            raise InputError("there is nothing to plan for. Name a corpus, or give --flops, --time or --tokens.")
        if unused := [name for name in _READING if name in options.changed()]:
            raise InputError(f"{flag_name(unused[0])} is about a corpus, and none is named.")
        return _Inputs(vocab_size, folder, [])
    cache = cache_folder(options.cache_dir)
    if tokenizer:
        shards = open_shards(sources, tokenizer, reading, cache)
        kept, tokens = shards.sources, len(shards.split()[0])
    else:
        text = Corpus.open(sources, reading, cache)
        kept, tokens = text.sources, sum(len(piece.encode()) for piece, _ in text.pieces("Reading")) // _BYTES_PER_TOKEN
    # A pipe cannot be read again, but its copy in the cache can.
    lasting = [copy if name == "-" or Path(name).is_fifo() else name for name, copy in zip(named, kept, strict=False)]
    return _Inputs(vocab_size, folder, [f"./{name}" if name[0] == "-" else name for name in lasting], max(1, tokens))


def _planner(draft: Draft, inputs: _Inputs, options: PlanOptions) -> Planner:
    planner = Planner(draft, corpus_tokens=inputs.corpus_tokens)
    if options.flops:
        return replace(planner, flops=float(options.flops))
    if options.time:
        return replace(planner, seconds=float(options.time))
    in_passes = max(1, round((options.epochs or 1) * (inputs.corpus_tokens or 0)))
    return replace(planner, tokens=int(options.tokens or in_passes))


def _timed(planner: Planner, options: PlanOptions, flags: Result) -> tuple[Planner, Result]:
    """Takes --gpus out of `flags` where there is none, since the plan is then one for the CPU."""
    from lmcli.runtime.device import choose_hardware
    from lmcli.stages.scale.machine import whole_machine_flops
    from lmcli.training.planning.batch_size import busy_tokens

    hardware = choose_hardware(options.device, options.precision, options.gpus, options.procs)
    if hardware.lacks_gpus:
        del flags["gpus"]
    flops = whole_machine_flops(hardware)

    def speed(shape: Shape) -> float:
        return planner.draft.tokens_per_second(shape, flops, hardware.device.type, busy_tokens(hardware, shape.width))

    timed = replace(planner, speed=speed, on_cpu=hardware.device.type == "cpu")
    return timed, {"device": str(hardware), "flops_per_second": flops}


def _length(options: PlanOptions, run: Result) -> Result:
    if options.time and not run["limited_by_corpus"]:
        seconds = float(options.time)
        size, unit = next(((size, unit) for size, unit in ((3600, "h"), (60, "m")) if seconds % size == 0), (1, "s"))
        return {"time": f"{seconds / size:f}".rstrip("0").rstrip(".") + unit}
    if not (options.flops or options.time or options.tokens):
        return {"epochs": f"{options.epochs or 1:g}"}
    tokens = run["tokens"]
    size, unit = next((size, unit) for size, unit in _COUNT_UNITS if tokens >= size and tokens * 100 % size == 0)
    return {"tokens": f"{tokens / size:.15g}{unit}"}


def _words(flags: Result, names: Sequence[str]) -> list[str]:
    values = ((name, flags[name]) for name in names if name in flags)
    listed = ((name, as_tuple(value) if name == "text_column" else [value]) for name, value in values)
    spelled = ([flag_name(name), str(value)][: 1 if value is True else 2] for name, own in listed for value in own)
    return [word for words in spelled for word in words]


def _command(objective: str, inputs: _Inputs, shape: Shape, length: Result, flags: Result) -> str:
    trains_tokenizer = inputs.tokenizer is None and bool(inputs.corpus)
    own = ({"tokenizer": inputs.tokenizer or "-"} if inputs.tokenizer or inputs.corpus else {}) | shape.options | length
    words = _words(own, list(own)) + _words(flags, ("recipe", "arch", "batch", "max_length", *_READING, *_HARDWARE))
    training = shlex.join(["lmcli", "pretrain", objective, *inputs.corpus, *words])
    if not trains_tokenizer:
        return training
    first = ["lmcli", "tokenize-train", *inputs.corpus, "--vocab", str(inputs.vocab_size), *_words(flags, _READING)]
    return f"{shlex.join(first)} | {training}"
