"""`lmcli report`: one HTML page about training runs."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

from lmcli import events
from lmcli.errors import InputError
from lmcli.options.fields import as_names
from lmcli.options.inference import EvalOptions
from lmcli.options.viewing import ReportOptions
from lmcli.reporting.html.page import page, seed_figures
from lmcli.reporting.html.scorecard import Scoring
from lmcli.reporting.runs import RUN_KINDS, Run, stages_in
from lmcli.results import ReportResult
from lmcli.scaling.findings import describe_fit, law_in
from lmcli.scaling.fitting import why_no_fit
from lmcli.scaling.points import Point, point_of, why_no_point
from lmcli.stages.api import command
from lmcli.stages.inputs import stored_data
from lmcli.store.atomic import read_json
from lmcli.store.manifest import read_manifest
from lmcli.store.single_file import OutputFile
from lmcli.store.workspace import runs_newest_first, workspace_root


@command(ReportOptions)
def report(options: ReportOptions) -> ReportResult:
    if options.text:
        from lmcli.stages.view.inside import look_inside  # imports torch

        return look_inside(options)
    named = list(map(Path, as_names(options.runs))) or [_newest()]
    laws = {path: law for path in named if (law := _stored_law(path))}
    found = [run for path in named if path not in laws for run in _runs_at(path)]
    distinct = list({run.folder.resolve(): run for run in found}.values())
    read = [*laws, *(path for run in distinct for path in stored_data(run.settings))]
    file = OutputFile(out := Path(options.out), options.overwrite, read)
    scorings: list[Scoring] = []
    for run in distinct:
        events.emit(events.Progress("Scoring", len(scorings), len(distinct), "runs"))
        scorings.append(_score(run, options))
    events.emit(events.Progress("Scoring", len(distinct), len(distinct), "runs", finished=True))
    drawn_laws = list(laws.values()) or _fitted_laws(distinct)
    with file.writing() as aside:
        aside.write_text(page(distinct, scorings, drawn_laws), "utf-8")
    if any(scoring.mistakes for scoring in scorings):
        events.note(f"{out} quotes examples from your data. --mistakes 0 leaves them out.")
    figures = {"groups": seed_figures(distinct, scorings), "laws": [law["constants"] for law in drawn_laws]}
    result = {"kind": "report", "path": str(out), "runs": len(distinct)}
    return cast(ReportResult, result | {key: own for key, own in figures.items() if own})


def _stored_law(path: Path) -> dict[str, Any] | None:
    """What `scale fit -o` wrote."""
    try:
        stored = read_json(path) if path.is_file() else {}
    except InputError:
        return None
    if stored.get("kind") != "law":
        return None
    law_in(stored, str(path))
    return stored


def _fitted_laws(runs: Sequence[Run]) -> list[dict[str, Any]]:
    """One for each set of pretrainings whose losses compare, and that has sizes and lengths enough."""
    comparable: dict[str, list[Point]] = defaultdict(list)
    for run in runs:
        if why_no_point(run.manifest) is None:
            point = point_of(run.folder.name, run.folder, run.manifest, "all")
            comparable[str(point.measure)].append(point)
    return [describe_fit(points, (), "all") for points in comparable.values() if why_no_fit(points) is None]


def _runs_at(path: Path) -> list[Run]:
    """A run, or all those in a folder of runs."""
    if not path.is_dir():
        cause = "is a file" if path.exists() else "there is no such folder"
        raise InputError(f"{cause}. Name the folder that pretrain or finetune wrote.", path)
    manifest = read_manifest(path)
    stages = [(path, manifest)] if manifest and manifest.kind != "sweep" else stages_in(path)
    if runs := [Run(*stage) for stage in stages if stage[1].kind in RUN_KINDS]:
        return runs
    cause = f"is a {manifest.kind} folder" if manifest and manifest.kind != "sweep" else "holds no run of lmcli"
    raise InputError(f"{cause}. Name a folder that pretrain or finetune wrote; `lmcli inspect` describes others.", path)


def _newest() -> Path:
    for folder, manifest in runs_newest_first():
        if manifest.kind in ("model", "sweep"):
            events.note(f"{'Run' if manifest.kind == 'model' else 'Sweep'}: {folder}, the newest in the workspace.")
            return folder
    raise InputError(f"there is no run in the workspace '{workspace_root()}'. Name one: `lmcli report RUN`.")


def _score(run: Run, options: ReportOptions) -> Scoring:
    """A model folder holds no examples, so the mistakes come from reading its data again."""
    if "data" not in run.settings or not options.mistakes:
        return Scoring()
    if not run.manifest.finished:
        return Scoring(lack="This run is unfinished, so it has no confusion matrix or mistakes yet.")
    for data in run.sources:
        # A pipe of the same name would be another one, and might never end.
        if not (data.startswith("hf:") or Path(data).is_file() or Path(data).is_dir()):
            return _unscored(run, f"its data, {data}, is no longer there.")

    from lmcli.stages.evaluate import evaluate_with_mistakes  # imports torch

    asked = options.as_options(EvalOptions, model=run.folder, overwrite=False)
    heard: list[events.Event] = []
    try:
        with events.listening(heard.append):  # the same notes for each run would bury the warnings
            result, mistakes = evaluate_with_mistakes(**vars(asked))
    except InputError as error:
        return _unscored(run, str(error))
    for event in heard:
        if isinstance(event, events.Message) and event.is_warning:
            events.warn(f"{run.folder}: {event.text}")
    return Scoring(dict(result), mistakes[: options.mistakes], len(mistakes))


def _unscored(run: Run, cause: str) -> Scoring:
    events.warn(f"{run.folder} has no confusion matrix or mistakes in the report: {cause}")
    return Scoring(lack=f"There is no confusion matrix and no list of mistakes: {cause}")
