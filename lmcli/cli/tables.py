"""Results as tables, for a terminal."""

from collections.abc import Iterable, Sequence
from typing import Any


def _cell(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{name} {_cell(entry)}" for name, entry in value.items())
    if isinstance(value, float):
        return f"{value:.1e}" if 0 < abs(value) < 1e-3 else f"{value:,.4f}"
    if isinstance(value, bool):
        return "yes" if value else "no"
    return "" if value is None else f"{value:,}" if isinstance(value, int) else str(value)


def _table(header: Sequence[str], rows: Iterable[Sequence[Any]], justify: Any = "right") -> Any:
    from rich import box
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, show_header=any(header), pad_edge=False)
    for place, name in enumerate(header):
        table.add_column(name, justify=justify if place else "left")
    for row in rows:
        table.add_row(*(Text(_cell(value)) for value in row))  # as Text, a label such as [red] is no markup
    return table


def score_tables(result: dict[str, Any]) -> list[Any]:
    from rich.text import Text

    baseline = result.get("baseline", {})
    header = ["metric", "value", "baseline"][: 3 if baseline else 2]
    rows = ([name, value, baseline.get(name)][: len(header)] for name, value in result["metrics"].items())
    title = Text(f"{result['task']} on {result['split']}, {result['examples']:,} examples", "bold")
    parts = [title, _table(header, rows)]
    if per_label := result.get("per_label"):
        columns = ["label", *next(iter(per_label.values()))]
        parts.append(_table(columns, ([label, *scores.values()] for label, scores in per_label.items())))
    return [*parts, Text(f"Protocol: {_cell(result['protocol'])}", "dim")]


def fact_tables(result: dict[str, Any]) -> list[Any]:
    return [_table(["", ""], ([name.replace("_", " "), value] for name, value in result.items()), justify="left")]
