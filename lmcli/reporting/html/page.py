"""The report: one HTML page that needs no other file, no script and no network."""

import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lmcli import __version__
from lmcli.reporting.comparison import Comparison, Entry
from lmcli.reporting.html.markup import Html, joined, remark, tag
from lmcli.reporting.html.scaling_law import law_section
from lmcli.reporting.html.scorecard import Scoring, scorecard
from lmcli.reporting.html.style import STYLE, highlighting
from lmcli.reporting.runs import Run
from lmcli.reporting.variants import Group, variant_tables, variants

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


def _by_task(runs: Sequence[Run]) -> list[list[Entry]]:
    by_task: dict[tuple[str, str | None], list[Entry]] = defaultdict(list)  # regression has scores of its own
    for number, (run, name) in enumerate(zip(runs, run_names(runs), strict=True)):
        by_task[run.task, run.plan.get("best_metric")].append(Entry(run, number, name))
    return list(by_task.values())


def seed_figures(runs: Sequence[Run], scorings: Sequence[Scoring]) -> list[Group]:
    return [group for entries in _by_task(runs) for groups in variants(entries, scorings) for group in groups]


def page(runs: Sequence[Run], scorings: Sequence[Scoring], laws: Sequence[dict[str, Any]] = ()) -> str:
    names, by_task = run_names(runs), _by_task(runs)
    sections = list(map(law_section, laws))
    sections += [
        tag(
            "section",
            tag("h2", entries[0].run.task, tag("small", f"{len(entries)} runs" if len(entries) > 1 else "")),
            Comparison(entries).html(variant_tables(list(variants(entries, scorings)))),
            *(_details(entry, scorings[entry.number], len(entries) <= _MOST_OPEN) for entry in entries),
        )
        for entries in by_task
    ]
    title = (", ".join(names) or "A fit") if len(names) <= _MOST_OPEN else f"{len(names)} runs"
    return document(title, sections, highlighting(entry.anchor for entries in by_task for entry in entries))


def document(title: str, sections: Sequence[Html], own_style: str) -> str:
    head = tag("head", _HEAD, tag("title", f"{title}: lmcli report"), tag("style", Html(STYLE + own_style)))
    body = tag("body", tag("h1", title), *sections, tag("footer", remark(f"Made by lmcli {__version__}.")))
    return joined(Html("<!doctype html>\n"), tag("html", head, body, lang="en"), Html("\n"))
