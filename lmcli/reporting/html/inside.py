"""The page of `report --text`: what a model attends to, and how a word's vector depends on its context."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lmcli.reporting.html import attention
from lmcli.reporting.html.attention import AttentionMap, attention_grid
from lmcli.reporting.html.charts import Series, linear_axis, plot
from lmcli.reporting.html.markup import Html, joined, remark, tag
from lmcli.reporting.html.page import document

_MOST_WORDS = 10  # as many as there are colours
_SIDE, _EDGE = 270, 24


class Reading(NamedTuple):
    text: str
    maps: list[AttentionMap]
    words: dict[str, np.ndarray]  # unit vectors [1 + layers, width], of each word where it first occurs


def similarities(first: Reading, second: Reading) -> dict[str, np.ndarray]:
    """For each word of both texts, the cosine of its two vectors at each layer. The word that parts most is first."""
    found = {word: (own * second.words[word]).sum(axis=1) for word, own in first.words.items() if word in second.words}
    return dict(sorted(found.items(), key=lambda item: item[1].mean()))


def _legend(names: Sequence[str]) -> Html:
    entries = (tag("span", tag("i", class_=f"swatch c{at}"), name) for at, name in enumerate(names))
    return tag("p", *entries, class_="legend")


def _cosine_chart(cosines: dict[str, np.ndarray]) -> Html:
    shown = list(cosines.items())[:_MOST_WORDS]
    series = [
        Series(word, list(enumerate(own.tolist())), f"c{at}", dotted=True) for at, (word, own) in enumerate(shown)
    ]
    across = linear_axis(0, len(shown[0][1]) - 1, whole=True)
    up = linear_axis(min(0.99, *(float(own.min()) for _, own in shown)), 1)
    chart = plot("How alike each word is in the first two texts", series, across, up, "layer")
    return tag("div", chart, _legend([word for word, _ in shown]))


def _path_chart(word: str, readings: Sequence[Reading]) -> Html:
    """In the plane where the vectors, over all layers and texts, differ most."""
    vectors = np.stack([reading.words[word] for reading in readings])
    centred = vectors - vectors.mean(axis=(0, 1))
    points = centred @ np.linalg.svd(centred.reshape(-1, centred.shape[2]), full_matrices=False)[2][:2].T
    points -= (points.max(axis=(0, 1)) + points.min(axis=(0, 1))) / 2
    scale = (np.array([_SIDE, _SIDE / 2]) - _EDGE) / np.abs(points).max(axis=(0, 1)).clip(1e-6)
    paths = []
    for at, path in enumerate((points * scale.min() + [_SIDE, _SIDE / 2]).round(1).tolist()):
        dots = (tag("circle", cx=x, cy=y, r=2.5) for x, y in path)
        numbers = (tag("text", layer, x=x + 5, y=y + (14 if at % 2 else -5)) for layer, (x, y) in enumerate(path))
        line = tag("polyline", points=" ".join(f"{x},{y}" for x, y in path))
        paths.append(tag("g", line, *dots, *numbers, class_=f"series c{at % _MOST_WORDS}"))
    title = f"The path of “{word}” through the layers"
    picture = tag("svg", *paths, viewBox=f"0 0 {2 * _SIDE} {_SIDE}", role="img", aria_label=title)
    return tag("div", tag("figure", tag("figcaption", title), picture), _legend([own.text for own in readings]))


def _context_section(readings: Sequence[Reading], cosines: dict[str, np.ndarray], word: str) -> Html:
    explanation = remark(
        "Layer 0 is the embedding, which knows only the word and its place. Each layer then mixes in the context. On "
        "the left, 1 means that a word's two vectors point the same way. On the right, they are projected onto the "
        "plane in which they differ most, and the numbers are the layers."
    )
    having = [reading for reading in readings if word in reading.words]
    charts = tag("div", _cosine_chart({word: cosines[word]} | cosines), _path_chart(word, having), class_="charts")
    return tag("section", tag("h2", "A word in its context"), explanation, charts)


def inside_page(model: str, readings: Sequence[Reading], cosines: dict[str, np.ndarray], word: str | None) -> str:
    explanation = remark(
        "Each small square is one head: the layers go down, and the heads across. Click one, or use the arrow keys, to "
        "see it large. A row is a token, and shows which tokens it draws on. The stronger the colour, the more it does."
    )
    grids = (
        joined(tag("pre", reading.text), *(attention_grid(own, f"a{at}-{n}") for n, own in enumerate(reading.maps)))
        for at, reading in enumerate(readings)
    )
    sections = [_context_section(readings, cosines, word)] if word else []
    sections.append(tag("section", tag("h2", "Attention"), explanation, *grids))
    return document(f"Inside {model}", sections, attention.STYLE)
