"""HTML and SVG in which a string is text unless it was made here, so that no caller has to remember to escape."""

import html
from collections.abc import Iterable, Sequence

import numpy as np

from tokenmill.schemas.errors import counted, printable
from tokenmill.schemas.keys import Array


class Markup(str):
    __slots__ = ()


def _safe(value: object) -> str:
    if isinstance(value, Markup):
        return value
    return html.escape(f"{value:,}" if type(value) is int else printable(str(value)))


def tag(name: str, /, *children: object, **attributes: object) -> Markup:
    """An attribute's final underscore is dropped, as in `class_`."""
    written = "".join(f' {key.rstrip("_")}="{_safe(str(value))}"' for key, value in attributes.items())
    return Markup(f"<{name}{written}>{''.join(map(_safe, children))}</{name}>")


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> Markup:
    head = tag("tr", *(tag("th", cell) for cell in header))
    body = (tag("tr", *(tag("td", cell) for cell in row)) for row in rows)
    return tag("div", tag("table", tag("thead", head), tag("tbody", *body)), class_="scrolls")


def histogram(title: str, counts: Array, edges: Array, ticks: dict[int, str]) -> Markup:
    """`ticks` labels some of the edges, by their index."""
    left, top = 52, 10
    width, height = 410, 130
    step = width / len(counts)
    highest = max(int(counts.max()), 1)
    parts = []
    for count in sorted({0, highest // 2, highest}):
        y = round(top + height * (1 - count / highest), 1)
        parts += [
            tag("line", x1=left, x2=left + width, y1=y, y2=y),
            tag("text", count, x=left - 6, y=y + 4, class_="y"),
        ]
    for index in np.flatnonzero(counts).tolist():
        size = max(height * counts[index] / highest, 1)
        box = {"x": left + index * step + 0.5, "y": top + height - size, "width": step - 1, "height": size}
        hint = tag(
            "title", f"{edges[index]:,.6g} to {edges[index + 1]:,.6g}: {counted(int(counts[index]), 'document')}"
        )
        parts.append(tag("rect", hint, **{name: f"{value:.1f}" for name, value in box.items()}))
    parts += [tag("text", label, x=f"{left + at * step:.1f}", y=top + height + 16) for at, label in ticks.items()]
    return tag(
        "figure", tag("figcaption", title), tag("svg", tag("title", title), *parts, viewBox="0 0 480 162", role="img")
    )
