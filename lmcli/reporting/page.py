"""The report: one HTML page that needs no other file, no script and no network."""

import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from lmcli import __version__
from lmcli.reporting.comparison import Comparison, Entry
from lmcli.reporting.markup import Html, joined, remark, tag
from lmcli.reporting.runs import Run
from lmcli.reporting.scorecard import Scoring, scorecard
from lmcli.reporting.style import STYLE, highlighting

_MOST_OPEN = 3
_HEAD = Html(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
)


def run_names(runs: Sequence[Run]) -> list[str]:
    """Their paths, without the folders that all have in common."""
    paths = [Path(os.path.abspath(run.folder)) for run in runs]  # noqa: PTH100 (links keep their names)
    above = [
        path.parents[2] if run.is_checkpoint and len(path.parents) > 2 else path.parent
        for run, path in zip(runs, paths, strict=True)
    ]
    return [os.path.relpath(path, os.path.commonpath(above)) for path in paths]


def _details(entry: Entry, scoring: Scoring, is_open: bool) -> Html:
    run = entry.run
    score = f"{run.main_metric} {value:.4f}" if (value := run.metrics.get(run.main_metric)) is not None else ""
    summary = tag("summary", entry.name, tag("small", score))
    origin = tag("pre", run.command) if run.command else remark("Started from Python.")
    content = tag("div", origin, scorecard(scoring), id=entry.anchor)  # a link into a closed <details> opens it
    return tag("details", summary, content, open="open" if is_open else "")


def page(runs: Sequence[Run], scorings: Sequence[Scoring]) -> str:
    names = run_names(runs)
    by_task: dict[tuple[str, str | None], list[Entry]] = defaultdict(list)  # regression has scores of its own
    for number, (run, name) in enumerate(zip(runs, names, strict=True)):
        by_task[run.task, run.plan.get("best_metric")].append(Entry(run, number, name))
    sections = [
        tag(
            "section",
            tag("h2", task, tag("small", f"{len(entries)} runs" if len(entries) > 1 else "")),
            Comparison(entries).html(),
            *(_details(entry, scorings[entry.number], len(entries) <= _MOST_OPEN) for entry in entries),
        )
        for (task, _), entries in by_task.items()
    ]
    title = ", ".join(names) if len(names) <= _MOST_OPEN else f"{len(names)} runs"
    style = STYLE + highlighting(entry.anchor for entries in by_task.values() for entry in entries)
    head = tag("head", _HEAD, tag("title", f"{title}: lmcli report"), tag("style", Html(style)))
    body = tag("body", tag("h1", title), *sections, tag("footer", remark(f"Made by lmcli {__version__}.")))
    return joined(Html("<!doctype html>\n"), tag("html", head, body, lang="en"), Html("\n"))
