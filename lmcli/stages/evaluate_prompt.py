"""`lmcli eval` with no training: one report for each count of shots."""

from dataclasses import asdict
from pathlib import Path

from lmcli import events
from lmcli.data.records import Record
from lmcli.data.splits import Split, evaluation_split, has_splits
from lmcli.errors import InputError
from lmcli.inference.runner import Runner
from lmcli.stages.inputs import ModelSource
from lmcli.stages.options import EvalOptions
from lmcli.stages.prompting import PromptPlan, prompt_length, read_examples, shape_of, single_labelled
from lmcli.tasks.extremes import Extremes
from lmcli.tasks.prompted import Prompted
from lmcli.tasks.report import Report


def _default_examples(data: str | Path, scored: Split, task: str, options: EvalOptions) -> list[Record]:
    if not has_splits(data) or scored.name == "train":
        events.note("The shots come from the scored data, and never hold the question. --examples names other data.")
        return scored.records
    try:
        return read_examples(data, data, task, options)
    except InputError as error:
        cause = f"{error.cause} The shots come from the train split, unless --examples names a file."
        raise InputError(cause, error.path, error.line) from None


def prompted_reports(
    task: str, data: str | Path, options: EvalOptions, source: ModelSource, runner: Runner
) -> tuple[str, list[Report]]:
    config, plan = runner.network.config, PromptPlan(task, options)
    length = prompt_length(options, source, config)
    split = evaluation_split(data, shape_of(task), options.reading, split=options.split)
    records, examples, protocol = single_labelled(split.records), [], {}
    if options.examples is not None:
        examples = read_examples(options.examples, data, task, options)
    elif plan.wants_shots:
        examples = _default_examples(data, split, task, options)
    if options.extremes is not None:
        extremes = Extremes.of(records, options.extremes)
        records, examples = extremes.classes(records), examples and extremes.classes(examples)
        protocol["extremes"] = asdict(extremes) | {"left_out": len(split.records) - len(records)}
    questions, shots, counts = plan.prepare(source, examples, records)
    actual, reports = questions.answers(records), []
    for count in counts:
        runner.activity = f"Scoring, {count}-shot"
        asker = Prompted(source.tokenizer, length, config.causal, questions, shots, count, calibrate=options.calibrate)
        reports.append(asker.evaluate(records, actual, runner))
        reports[-1].protocol |= protocol | ({"seed": options.seed} if count else {})
    return split.name, reports
