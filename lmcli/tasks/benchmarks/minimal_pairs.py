"""Find a grammatical sentence likelier than its ungrammatical twin, as the BLiMP benchmark asks."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from lmcli.data.corpora.sources import source_files
from lmcli.data.readers import read_rows
from lmcli.data.readers.columns import asked_column, field, names_of
from lmcli.data.readers.values import as_text
from lmcli.data.records import ReadOptions, Record
from lmcli.errors import InputError
from lmcli.model.files.stored import StoredModel
from lmcli.options.fields import as_names
from lmcli.options.inference import EvalOptions
from lmcli.store.workspace import cache_folder
from lmcli.tasks.base import EvalRunner, Task, texts_of
from lmcli.tasks.metrics.intervals import means
from lmcli.tasks.metrics.mistakes import mistake
from lmcli.tasks.metrics.report import Mistake, Report
from lmcli.tasks.own_data import NAME_DATA
from lmcli.tasks.scoring.score import GapLikelihood, Likelihood

_METHODS = {
    "decoder": "the sum of each token's log-probability, given those before it",
    "encoder": "pseudo-log-likelihood: each token is masked in turn",
    "encoder-decoder": "pseudo-log-likelihood: the decoder fills a gap at each token in turn",
}


def _pairs(path: str, reading: ReadOptions) -> list[Record]:
    """The good sentence is the text, and the bad one its pair."""
    source, rows = read_rows(path, reading)
    if not rows:
        raise InputError("holds no pair.", source.name)
    good, bad = next(iter(reading.text_columns), "sentence_good"), reading.pair_column or "sentence_bad"
    try:
        names = names_of(rows)
        columns = asked_column(good, "--text-column", names), asked_column(bad, "--pair-column", names)
    except InputError as error:
        way_out = "Name the good sentence with --text-column, and the bad one with --pair-column."
        raise InputError(f"needs the columns {good} and {bad}. {way_out}", source.name) from error
    records = []
    for row in rows:
        first, second = (as_text(field(row.fields, name), name) or "" for name in columns)
        if not (first.strip() and second.strip()):
            raise InputError(f"a pair needs both {good} and {bad}.", source.name, row.line)
        records.append(Record(row.fields, source.name, row.line, first, second))
    return records


def _named_files(given: list[str], cache: Path) -> dict[str, str]:
    """Each under its name without the ending, or under its path if two would share that."""
    listed = (source_files(Path(name), cache) if Path(name).is_dir() else [name] for name in given)
    paths = list(dict.fromkeys(str(path) for files in listed for path in files))
    if not paths:
        raise InputError("holds no file of pairs.", given[0])
    short = {Path(path).name.partition(".")[0]: path for path in paths}
    return short if len(short) == len(paths) else {path: path for path in paths}


class MinimalPairs(Task):
    name = "minimal-pairs"
    head = "lm"
    flags = ("errors",)

    @classmethod
    def reports(cls, model: StoredModel, options: EvalOptions, run: EvalRunner) -> tuple[str, list[Report]]:
        if options.data is None:
            raise InputError(f"minimal-pairs needs files of pairs. {NAME_DATA}")
        paths = _named_files([str(options.data), *as_names(options.more)], cache_folder(options.cache_dir))
        files = {name: _pairs(path, options.reading) for name, path in paths.items()}
        records = [record for own in files.values() for record in own]
        config, length = model.config, model.sequence_length(options.max_length)
        if config.kind == "encoder-decoder":
            scorer: Likelihood = GapLikelihood(model.tokenizer, length, config)
        else:
            scorer = Likelihood(model.tokenizer, length, config.kind == "decoder")
        # Once for each distinct text, so that rounding cannot part two equal ones.
        texts = [*texts_of(records), *(record.text_pair or "" for record in records)]
        distinct = list(dict.fromkeys(texts))
        scored = zip(distinct, scorer.token_scores(distinct, run), strict=True)
        log_probs = {text: -np.inf if rows is None else rows[:, 0].sum() for text, rows in scored}
        good, bad = np.split(np.array([log_probs[text] for text in texts]), 2)
        is_right = good > bad

        def mistakes() -> Iterator[Mistake]:
            for at in np.flatnonzero(~is_right):
                share = 0.5 if good[at] == bad[at] else 1 / (1 + np.exp(good[at] - bad[at]))
                yield mistake(records[at], "text", "text_pair", share)

        by_file = np.split(is_right, np.cumsum(list(map(len, files.values())))[:-1])
        report = Report.of(
            len(records),
            means(accuracy=is_right),
            baseline={"accuracy": 0.5},
            per_label={
                name: {"accuracy": float(own.mean()), "support": len(own)}
                for name, own in zip(files, by_file, strict=True)
            },
            protocol={"likelihood": _METHODS[config.kind], "ties_counted_wrong": int((good == bad).sum())},
            unit="pair",
            mistakes=mistakes,
        )
        return "test", [report]


TASK = MinimalPairs
