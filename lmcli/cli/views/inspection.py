"""What `inspect` found, for a terminal."""

from collections import Counter
from collections.abc import Callable, Iterator
from itertools import pairwise
from operator import methodcaller
from typing import Any

from rich.text import Text

from lmcli.cli.views.terminal import ACCENT, bar, facts, has_colour, plain, spaced, sparkline, table
from lmcli.data.readers.source import counted
from lmcli.reporting.wording import clock, compact, percent, shortened, spelled

Result = dict[str, Any]
_MOST_LABELS = 30
_MOST_TRACED = 3
_TOKEN_STYLES = tuple(f"black on {name}" for name in ("light_sky_blue1", "khaki1", "pale_green1", "pink1"))
_UNKNOWN_STYLE = "bold white on red"


def _title(result: Result, what: str) -> Text:
    return Text.assemble(plain(result["path"], "bold"), plain(f": {what}"))


def _range(summary: Result) -> str:
    return " / ".join(spelled(summary[name]) for name in ("median", "p95", "max") if name in summary)


def _splits(result: Result) -> Any:
    """A column for each split, and a row for each figure that any has."""
    splits, noun = result["splits"], "examples" if result["kind"] == "data" else "documents"
    rows: dict[str, tuple[str, Callable[[Any], Any]]] = {
        noun: ("examples", lambda count: plain(count, "bold")),
        "unlabelled": ("unlabelled", spelled),
        "malformed": ("malformed", spelled),
        "duplicates": ("duplicates", spelled),
        "conflicting labels": ("conflicting_labels", spelled),
        **{f"also in {name}": ("overlap", methodcaller("get", name)) for name in list(splits)[:-1]},
        "tag scheme": ("tag_scheme", spelled),
        "ill-formed tags": ("ill_formed_tags", spelled),
        "spans within words": ("spans_within_words", spelled),
        "scores, min to max": ("scores", lambda scores: f"{scores['min']:.4g} to {scores['max']:.4g}"),
        "mean score": ("scores", lambda scores: f"{scores['mean']:.4g}"),
        **{f"{unit}: median / 95% / max": (unit, _range) for unit in ("words", "tokens")},
        f"over {spelled(result.get('max_length'))} tokens": ("over_limit", spelled),
        "tokens per word": ("tokens_per_word", "{:.2f}".format),
        "unknown tokens": ("unknown_rate", percent),
    }
    lines = (
        [plain(name, "dim"), *(show(split[key]) if key in split else "" for split in splits.values())]
        for name, (key, show) in rows.items()
        if any(key in split for split in splits.values())
    )
    return table(["", *(splits if result["kind"] == "data" else [""])], lines)


def _balance(result: Result) -> Iterator[Any]:
    counts = {name: split["labels"] for name, split in result["splits"].items() if split.get("labels")}
    if not counts:
        return
    overall: Counter[str] = sum(map(Counter, counts.values()), Counter())
    totals, largest = {name: sum(labels.values()) for name, labels in counts.items()}, max(overall.values())

    def cell(split: str, label: str) -> Text:
        count = counts[split].get(label, 0)
        return Text.assemble(plain(count), plain(f" {percent(count / totals[split]):>6}", "dim"))

    rows = (
        [shortened(label, 30), *(cell(split, label) for split in counts), bar(count / largest, 12)]
        for label, count in overall.most_common(_MOST_LABELS)
    )
    noun = {"ner": "entities", "tag": "tag", "qa": "questions", "choice": "right option"}.get(result["task"], "label")
    yield table([noun, *counts, ""], rows, left=(0, len(counts) + 1))
    if len(overall) > _MOST_LABELS:
        yield plain(f"and {len(overall) - _MOST_LABELS:,} rarer ones, which --json lists", "dim")


def _data(result: Result) -> list[Any]:
    traits = "".join(f", {name.replace('_', '-')}" for name in ("pairs", "regression", "multi_label") if result[name])
    findings = table(["", ""], ([plain("!", "bold yellow"), text] for text in result["findings"]), left=(0, 1))
    verdict = findings if result["findings"] else plain("Nothing looks wrong.", "green")
    return [_title(result, f"data for {result['task']}{traits}"), _splits(result), *_balance(result), verdict]


def _corpus(result: Result) -> list[Any]:
    if "splits" not in result:
        return [_title(result, "token shards, unfinished")]
    sizes = ", ".join(f"{result[unit]:,} {unit}" for unit in ("characters", "words", "tokens") if unit in result)
    about = {"size": sizes, "files": result["files"], "a document": result["documents_rule"]}
    what = "a corpus" if result["kind"] == "corpus" else "token shards"
    return [_title(result, what), facts(about | {"made from": result.get("corpus")}), _splits(result)]


def _split_text(split: Result) -> Text:
    """Each token on a colour of its own, or between bars. A character of several tokens has their count after it."""
    spans: list[tuple[int, int, list[int]]] = []  # start, end, and the places of its tokens
    for place, (start, end) in enumerate(split["offsets"]):
        if spans and start < spans[-1][1]:
            spans[-1] = (spans[-1][0], max(end, spans[-1][1]), [*spans[-1][2], place])
        else:
            spans.append((start, end, [place]))
    text, line, done = split["text"].replace("\n", "↵"), Text(), 0
    for number, (start, end, places) in enumerate(spans):
        line += plain(text[done:start] + ("|" if number and not has_colour() else ""))
        if places[0] in split["unknown"]:
            line += plain(split["tokens"][places[0]], _UNKNOWN_STYLE)
        else:
            count = f"×{len(places)}" if len(places) > 1 else ""
            line += plain(text[start:end] + count, _TOKEN_STYLES[number % len(_TOKEN_STYLES)])
        done = end
    return line + plain(f"\n{len(split['tokens']):,} tokens, {split['tokens_per_word']:.2f} for each word", "dim")


def _visible(tokens: list[str], between: str) -> str:
    return between.join(token.replace(" ", "␣").replace("\n", "↵").replace("\t", "⇥") for token in tokens)


def _merge_rows(steps: list[Result]) -> Iterator[list[Any]]:
    """The piece that each merge made is in brackets."""
    yield [plain("start", "dim"), plain(_visible(steps[0]["pieces"], " "))]
    for before, step in pairwise(steps):
        pieces = step["pieces"]
        at = next(at for at, piece in enumerate(pieces) if piece != before["pieces"][at])
        parts = [plain(_visible([piece], "")) for piece in pieces]
        parts[at] = plain(f"[{parts[at].plain}]", f"bold {ACCENT}")
        yield [plain(step["rank"] or "whole", "dim"), Text(" ").join(parts)]


def _merges(split: Result) -> Iterator[Any]:
    words = [steps for steps in split.get("merges", ()) if len(steps) > 1]
    if len(words) > _MOST_TRACED:
        yield plain(f"The {_MOST_TRACED} longest words are traced, and --json has all {len(words):,}.", "dim")
        words = sorted(words, key=lambda steps: -len(steps[0]["pieces"]))[:_MOST_TRACED]
    yield from (table(["merge no.", "pieces"], _merge_rows(steps), left=(1,)) for steps in words)


def _tokenizer(result: Result) -> list[Any]:
    if "algorithm" not in result:
        return [_title(result, "a tokenizer, unfinished")]

    about = {
        "vocabulary": result["vocab_size"],
        "special tokens": shortened(" ".join(result["special_tokens"]), 200),
        "lower-cases": result["lowercase"],
        "trained on": result.get("corpus"),
        "tokens per word": f"{result['tokens_per_word']:.2f}" if "tokens_per_word" in result else None,
        "unknown tokens": percent(result["unknown_rate"]) if "unknown_rate" in result else None,
        "first merges": "  ".join(_visible(pair, "+") for pair in result.get("merges", ())),
        "first pieces": _visible(result.get("first_pieces", []), "  "),
        "longest tokens": "  ".join(shortened(_visible([token], ""), 24) for token in result["longest_tokens"]),
    }
    return [_title(result, f"a {result['algorithm']} tokenizer"), facts(about)]


def _shape(result: Result) -> str:
    shape = result.get("shape", {})
    if "causal" not in shape:
        return shape and f"{result['family']}, {shape['layers']} x {shape['width']}"
    kind, layers = "decoder" if shape["causal"] else "encoder", shape["layers"]
    if "encoder_layers" in shape:
        kind, layers = "encoder-decoder", f"({shape['encoder_layers']} + {layers})"
    return (
        f"{result['family']} {kind}, {layers} x {shape['width']}, "
        f"{counted(shape['attention_heads'], 'head')}, {shape['max_length']:,} positions"
    )


def _training(result: Result) -> dict[str, Any]:
    training, curve = result["training"], [loss for _, loss in result["loss_curve"]]
    planned, hardware = training["planned_steps"], training["hardware"] or {}
    done = f"{training['steps']:,}{f' of {planned:,}' if planned not in (None, training['steps']) else ''} steps"
    done += f", {compact(training['tokens'])} tokens, {clock(training['seconds'])}" if training["tokens"] else ""
    settings = {name: training[name] for name in ("recipe", "batch", "optimizer", "lora") if name in training}
    return {
        "trained": done + (f" on {hardware['device']} in {hardware['precision']}" if hardware else ""),
        "settings": settings | {"lr": training["lr"] and f"{training['lr']:.3g}", "seed": str(training["seed"])},
        "loss": curve and Text.assemble(f"{curve[0]:.4g} ", sparkline(curve), f" {curve[-1]:.4g}"),
        "checkpoints": "\n".join(result["checkpoints"]),
        "command": result["command"],
    }


def _lineage(stages: list[Result]) -> Any:
    def row(stage: Result) -> list[Any]:
        origin = ", from random weights" if stage.get("from_scratch") else ""
        what = f"{stage['task']} on {', '.join(stage['data'])}{origin}" if "task" in stage else ""
        return [stage["path"], what, stage.get("steps")]

    return table(["lineage", "", "steps"], map(row, stages), left=(0, 1))


def _model(result: Result) -> list[Any]:
    adapter = result.get("adapter")
    what = ("an adapter" if result["kind"] == "adapter" else f"a {result['kind']}") + (
        f" for {result['task']}" if "task" in result else ""
    )
    labels = result.get("labels", [])
    about = {
        "shape": _shape(result),
        "adapter": adapter and f"LoRA of rank {adapter['rank']} on {adapter['base']}",
        "parameters": result.get("parameters"),
        "vocabulary": result.get("shape", {}).get("vocab_size"),
        "loads as": result.get("architectures"),
        "labels": labels[:_MOST_LABELS] + ["…"] * (len(labels) > _MOST_LABELS),
    }
    if "training" not in result:
        return [_title(result, what), facts(about)]
    step = result["training"]["kept_step"]
    scores = table([f"held out, at step {spelled(step)}", ""], result["metrics"].items()) if result["metrics"] else None
    title = _title(result, what + ("" if result["finished"] else ", unfinished"))
    return [title, facts(about | _training(result)), scores, _lineage(result["lineage"])]


def _workspace(result: Result) -> list[Any]:
    def row(stage: Result) -> list[Any]:
        state = plain("" if stage["finished"] else "unfinished", "yellow")
        return [stage["path"], stage.get("task", stage["kind"]), stage.get("steps"), stage.get("score"), state]

    return [table(["folder", "holds", "steps", "held out", ""], map(row, result["stages"]), left=(0, 1, 3, 4))]


def inspection_tables(result: Result) -> list[Any]:
    views = {"data": _data, "corpus": _corpus, "shards": _corpus, "tokenizer": _tokenizer, "workspace": _workspace}
    texts = (part for split in result.get("texts", ()) for part in (_split_text(split), *_merges(split)))
    return spaced([*views.get(result["kind"], _model)(result), *texts])
