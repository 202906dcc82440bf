"""predict's answers on a terminal. Each can be read without colour."""

from collections.abc import Callable, Iterator, Sequence
from contextvars import copy_context
from typing import TYPE_CHECKING, Any

from rich.console import Group
from rich.text import Text

from lmcli.cli.views.terminal import ACCENT, bar, colour, console, plain
from lmcli.reporting.wording import percent, shortened

if TYPE_CHECKING:
    from lmcli.stages.predict import Answered

Fields = dict[str, Any]
_BEST = f"bold {ACCENT}"
_LONGEST_NAME = 48
_SHOWN_NUMBERS = 6
_CONTEXT_AROUND_ANSWER = 240


def _ranking(scored: Sequence[tuple[str, float]], chosen: Sequence[int] = (0,)) -> list[Text]:
    return [
        Text.assemble(
            f"  {percent(score):>6} ",
            bar(score, 10, ACCENT if place in chosen else ""),
            " ",
            plain(name, _BEST if place in chosen else ""),
        )
        for place, (name, score) in enumerate(scored)
    ]


def _texts(seen: Fields) -> list[Text]:
    return [plain(text) for name in ("text", "text_pair", "question") if (text := seen.get(name))]


def _remark(text: str) -> Text:
    return plain(f"  {text}", "dim")


def _opening(prompt: str) -> Text:
    return Text.assemble(plain(prompt), ("▸", "dim"))


class _Typewriter:
    """Prints a completion while it is being written."""

    has_begun = False

    def __call__(self, prompt: str, piece: str) -> None:
        opening = Text() if self.has_begun else _opening(prompt)
        console().print(opening + plain(piece, ACCENT), end="", soft_wrap=True)
        self.has_begun = True

    def end_line(self) -> bool:
        had_begun, self.has_begun = self.has_begun, False
        if had_begun:
            console().print()
        return had_begun


class _Views:
    """A method for each task, from what was read and the prediction to lines."""

    def __init__(self) -> None:
        self._colours: dict[str, str] = {}

    def _colour(self, name: str) -> str:
        return self._colours.setdefault(name, colour(len(self._colours)))

    def classify(self, seen: Fields, answer: Fields) -> list[Text]:
        if "value" in answer:
            return [*_texts(seen), Text("  ") + plain(f"{answer['value']:.4g}", _BEST)]
        given = answer.get("labels", [answer] if answer.get("label") is not None else [])
        names = {entry["label"] for entry in given}
        scored = [(entry["label"], entry["score"]) for entry in answer.get("candidates") or given]
        chosen = [place for place, (name, _) in enumerate(scored) if name in names]
        return [*_texts(seen), *_ranking(scored, chosen), *([] if given else [_remark("no label")])]

    def ner(self, seen: Fields, answer: Fields) -> list[Text]:
        text, line, done = seen["text"], Text(), 0
        for entity in answer["entities"]:
            style = self._colour(entity["type"])
            line += plain(text[done : entity["start"]]) + plain(f"[{entity['text']}]", f"bold {style}")
            line += plain(f"({entity['type']} {entity['score']:.0%})", style)
            done = entity["end"]
        return [line + plain(text[done:])]

    def tag(self, seen: Fields, answer: Fields) -> list[Text]:
        pairs = zip(answer["tokens"], (tag or "?" for tag in answer["tags"]), strict=True)
        return [Text(" ").join(plain(word) + plain(f"/{tag}", self._colour(tag)) for word, tag in pairs)]

    def qa(self, seen: Fields, answer: Fields) -> list[Text]:
        text, lines = seen["text"], [plain(seen["question"], "bold")]
        if answer["answer"]:
            start, end, around = answer["start"], answer["end"], _CONTEXT_AROUND_ANSWER
            before = "…" * (start > around) + text[max(0, start - around) : start]
            after = text[end : end + around] + "…" * (end + around < len(text))
            lines.append(Text.assemble(plain(before), plain(f"[{text[start:end]}]", _BEST), plain(after)))
        candidates = answer.get("candidates") or ([answer] if answer["answer"] else [])
        scored = [(shortened(entry["answer"] or "no answer", _LONGEST_NAME), entry["score"]) for entry in candidates]
        if answer["answer"]:
            return lines + _ranking(scored)
        return [*lines, *_ranking(scored, ()), _remark("no answer")]

    def choice(self, seen: Fields, answer: Fields) -> list[Text]:
        order = sorted(range(len(answer["scores"])), key=lambda index: -answer["scores"][index])
        scored = [(f"{index}: {seen['choices'][index]}", answer["scores"][index]) for index in order]
        chosen = [place for place, index in enumerate(order) if index == answer["index"]]
        return [*_texts(seen), *_ranking(scored, chosen), *([] if chosen else [_remark("no choice")])]

    def mlm(self, seen: Fields, answer: Fields) -> list[Text]:
        lines, masks = _texts(seen), answer["masks"]
        for line in lines:
            line.highlight_words(["[MASK]"], _BEST)
        for number, candidates in enumerate(masks, 1):
            lines += [_remark(f"mask {number}")] if len(masks) > 1 else []
            tokens = [entry["token"] if entry["token"].strip() else repr(entry["token"]) for entry in candidates]
            lines += _ranking([(token, entry["score"]) for token, entry in zip(tokens, candidates, strict=True)])
        return lines

    def nsp(self, seen: Fields, answer: Fields) -> list[Text]:
        return [*_texts(seen), *_ranking([("is next" if answer["is_next"] else "is not next", answer["score"])])]

    def clm(self, seen: Fields, answer: Fields) -> list[Text]:
        line = Text.assemble(_opening(seen["text"]), plain(answer["completion"], ACCENT))
        return [line, *_ranking([(repr(entry["token"]), entry["score"]) for entry in answer.get("candidates", ())])]

    def embed(self, seen: Fields, answer: Fields) -> list[Text]:
        values = answer["embedding"]
        rows = values if values and isinstance(values[0], list) else [values]
        start = " ".join(f"{value:.3f}" for value in rows[0][:_SHOWN_NUMBERS])
        return [*_texts(seen), _remark(f"{start} … ({len(rows)} x {len(rows[0])} numbers; --json prints all)")]

    def score(self, seen: Fields, answer: Fields) -> list[Text]:
        return [*_texts(seen), Text("  ") + plain(answer, ACCENT)]


def answer_views(answers: Iterator["Answered"], key: str) -> Iterator[Any]:
    from lmcli.tasks.generating.completion import watcher

    views, typewriter, context = _Views(), _Typewriter(), copy_context()
    context.run(watcher.set, typewriter)
    while True:
        try:
            answer = context.run(next, answers, None)
        finally:
            was_typed = typewriter.end_line()
        if answer is None:
            return
        if (prediction := answer.output[key]) is not None:
            view: Callable[[Fields, Fields], list[Text]] = getattr(views, answer.task)
            if not (lines := view(answer.seen, prediction)[was_typed:]):
                continue
        elif error := answer.output.get("error"):
            lines = [*_texts(answer.seen), plain(f"  error: {error}", "red")]
        else:
            lines = [*_texts(answer.seen), _remark("nothing to answer")]
        yield Group(*lines, *([Text()] if len(lines) > 1 else []))
