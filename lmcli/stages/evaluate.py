"""`lmcli eval`: score a model on labelled data or on a text."""

from collections.abc import Iterator
from typing import Any

from lmcli import events
from lmcli.data.splits.locations import data_paths
from lmcli.model.placement import Placement
from lmcli.options.fields import as_tuple
from lmcli.options.inference import EvalOptions
from lmcli.results import Evaluation
from lmcli.stages.api import command
from lmcli.stages.inputs import model_files, stored_data
from lmcli.stages.on_ranks import run_placed
from lmcli.stages.predict import loaded_model
from lmcli.store.json_lines import encoded, json_line
from lmcli.store.single_file import OutputFile
from lmcli.tasks.metrics.report import Mistake

_CURVE_KEYS = ("metrics", "intervals", "protocol")


@command(EvalOptions)
def evaluate(options: EvalOptions) -> Evaluation:
    """Score on `data`, or on the model's own held-out data."""
    (result,) = run_placed(_evaluate, options)
    return result


@command(EvalOptions)
def evaluate_with_mistakes(options: EvalOptions) -> tuple[Evaluation, list[Mistake]]:
    """Also the lines that `errors` would write: none for a pretraining objective."""
    result, mistakes = run_placed(_with_mistakes, options)
    return result, mistakes


def _with_mistakes(options: EvalOptions, placement: Placement) -> Iterator[Any]:
    return _evaluate(options, placement, with_mistakes=True)


def _evaluate(options: EvalOptions, placement: Placement, with_mistakes: bool = False) -> Iterator[Any]:
    """Yields the result, and then, if they are wanted, the mistakes."""
    placement.check_shared(options.data, *(more := as_tuple(options.more)))
    model, ranks, errors = loaded_model(options, placement), placement.ranks, list[OutputFile]()  # on the leader alone
    if (name := options.errors) is not None:
        named = [str(data) for data in (options.data, *more, options.examples) if data]
        read = [path for data in named for path in data_paths(data)]
        read += [*stored_data(model.stored.settings), *model_files(model.stored.folder, options.tokenizer)]
        ranks.from_leader(lambda: errors.append(OutputFile(name, options.overwrite, read, "--errors")))
    split, reports = model.reports()
    for report in reports if options.min_score is not None else ():
        report.protocol["min_score"] = options.min_score
        if report.confidence:
            report.add(report.confidence.covered(options.min_score or 0, report.examples))
    results = [report.result(options.seed) for report in reports]
    result = {"task": model.task, "split": split, **results[-1]}
    if len(results) > 1:
        points = ({key: value for key, value in point.items() if key in _CURVE_KEYS} for point in results)
        result["curve"] = [{"shots": point["protocol"]["shots"], **point} for point in points]
    mistakes = reports[-1].ranked_mistakes() if with_mistakes or name is not None else []
    if name is not None:
        ranks.from_leader(lambda: write_mistakes(errors[0], mistakes))
    yield from (result, mistakes) if with_mistakes else (result,)


def write_mistakes(file: OutputFile, mistakes: list[Mistake]) -> None:
    with file.writing() as aside:
        aside.write_bytes(encoded(list(map(json_line, mistakes))))
    events.note(f"Mistakes: {len(mistakes):,}, in {file.path}.")
