"""Every head's attention as a small picture, with the chosen one drawn large. Radio buttons stand in for a script."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lmcli.reporting.html.markup import Html, joined, tag
from lmcli.reporting.wording import shortened

_SHADES = 20
_CELL, _MARGIN, _LONGEST_TOKEN = 26, 96, 12  # in the large picture's pixels, and in characters
STYLE = """
.heads { position: relative; display: grid; gap: 3px; align-items: center; align-content: start; margin: 12px 0 28px;
  grid-template-columns: 20px repeat(var(--heads), minmax(0, 56px)); padding-right: 52%; min-height: min(600px, 56vw) }
.heads > span { font-size: 11px; color: var(--muted); text-align: center }
.heads label { cursor: pointer }
.heads input { position: absolute; opacity: 0; pointer-events: none }
.heads input + svg { background: var(--panel); aspect-ratio: 1 }
.heads input:checked + svg { outline: 2px solid #e8710a }
.heads figure { display: none; position: absolute; top: 0; right: 0; width: 50%; height: 100%; cursor: default }
.heads input:checked ~ figure { display: block }
.heads figure div { position: sticky; top: 8px }
.heads figure svg { max-height: min(560px, 50vw) }
.heads figcaption { margin-top: 0 }
.heads svg { fill: var(--link); shape-rendering: crispEdges }
.tokens { fill: var(--ink); font-size: 12px; white-space: pre }
.tokens rect { fill: var(--panel) }
.heads > svg { position: absolute; width: 0; height: 0 }
"""


class AttentionMap(NamedTuple):
    title: str
    queries: Sequence[str]
    keys: Sequence[str]
    weights: np.ndarray  # [layers, heads, queries, keys]


def _cells(weights: np.ndarray, name: str) -> Html:
    """A path for each shade. Shades follow the root of the weight, or only each row's largest would show."""
    shades = np.rint(np.sqrt(weights) * _SHADES).astype(int)
    paths = (
        tag("path", d="".join(f"M{x} {y}h1v1h-1z" for y, x in np.argwhere(shades == shade)), opacity=shade / _SHADES)
        for shade in np.unique(shades[shades > 2])
    )
    return tag("g", *paths, id=name)


def _axes(shown: AttentionMap, name: str) -> Html:
    def label(token: str, **place: object) -> Html:
        return tag("text", shortened(token, _LONGEST_TOKEN) if token.strip() else repr(token), **place)

    middle = _MARGIN + _CELL // 2 + 4
    rows = (label(own, x=_MARGIN - 6, y=middle + _CELL * at, text_anchor="end") for at, own in enumerate(shown.queries))
    columns = (
        label(own, transform=f"translate({middle + _CELL * at} {_MARGIN - 6})rotate(-90)")
        for at, own in enumerate(shown.keys)
    )
    panel = tag("rect", x=_MARGIN, y=_MARGIN, width=_CELL * len(shown.keys), height=_CELL * len(shown.queries))
    return tag("svg", tag("defs", tag("g", panel, *rows, *columns, id=name, class_="tokens")))


def _head(shown: AttentionMap, name: str, layer: int, head: int) -> Html:
    weights, own = shown.weights[layer, head], f"{name}-{layer}-{head}"
    (height, width), title = weights.shape, f"Layer {layer + 1}, head {head + 1}"
    favourite = int(weights.mean(axis=0).argmax())
    most = f"{weights[:, favourite].mean():.0%} of its attention goes to “{shown.keys[favourite].strip()}”"
    large = tag(
        "svg",
        tag("use", href=f"#{name}"),
        tag("use", href=f"#{own}", transform=f"translate({_MARGIN} {_MARGIN})scale({_CELL})"),
        viewBox=f"0 0 {_MARGIN + _CELL * width} {_MARGIN + _CELL * height}",
        role="img",
        aria_label=f"{title}: {most}",
    )
    button = tag("input", type="radio", name=name, aria_label=title, checked="" if layer or head else "checked")
    return tag(
        "label",
        Html(button.removesuffix("</input>")),
        tag("svg", _cells(weights, own), viewBox=f"0 0 {width} {height}", preserveAspectRatio="none"),
        tag("figure", tag("div", tag("figcaption", title, tag("small", most)), large)),
    )


def attention_grid(shown: AttentionMap, name: str) -> Html:
    """`name` is unique in the page."""
    layers, heads = shown.weights.shape[:2]
    cells = [tag("span"), *(tag("span", head + 1) for head in range(heads))]
    for layer in range(layers):
        cells += [tag("span", layer + 1), *(_head(shown, name, layer, head) for head in range(heads))]
    return joined(
        tag("h4", shown.title), tag("div", *cells, _axes(shown, name), class_="heads", style=f"--heads:{heads}")
    )
