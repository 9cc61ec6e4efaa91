"""Line charts as inline SVG. pygal lays them out, and style.css colours them, so they follow light and dark."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal
from xml.etree import ElementTree

from markupsafe import Markup

from lmcore.report.words import short_number

WIDTH, HEIGHT = 340, 160  # a phone's width, so that its labels are never shrunk
MAX_DOTS = 40
COLOURS = 8  # that style.css has

Point = tuple[float, float]


@dataclass(frozen=True)
class Line:
    name: str
    points: Sequence[Point]
    style: Literal["line", "line and dots", "warning dots"] = "line"


@dataclass(frozen=True)
class Chart:
    title: str
    unit: str
    lines: Sequence[Line]
    x_title: str = ""
    x_label: Callable[[float], str] = short_number
    x_ticks: Sequence[float] = ()  # by default, round numbers
    y_range: tuple[float, float] | None = None

    @property
    def svg(self) -> Markup:
        """The drawing, which holds only numbers and dates. Names go in a legend that the template escapes."""
        import pygal  # which takes 40 ms, and many reports have no chart
        from pygal.etree import etree

        etree.to_etree()  # and not lxml, if that is installed
        xs, ys = zip(*(point for line in self.lines for point in line.points), strict=True)
        low, high = self.y_range or (min(ys), max(ys))
        y_ticks = _round_ticks(low, high, covering=True)
        chart = pygal.XY(
            width=WIDTH,
            height=HEIGHT,
            margin=2,
            margin_top=8,
            margin_right=14,
            spacing=6,
            show_legend=False,
            truncate_label=-1,
            css=[],
            js=[],
            style=pygal.style.Style(label_font_size=11, major_label_font_size=11),
            range=(y_ticks[0], y_ticks[-1]),
            xrange=(min(xs), max(xs)) if min(xs) < max(xs) else (xs[0] - 1, xs[0] + 1),
        )
        x_ticks = self.x_ticks or _round_ticks(min(xs), max(xs), covering=False, least_step=1)
        chart.x_labels = [{"value": x, "label": self.x_label(x)} for x in x_ticks]
        labels = [short_number(y) for y in y_ticks]
        if len(set(labels)) < len(labels):
            labels = [f"{y:,.10g}" for y in y_ticks]
        chart.y_labels = [{"value": y, "label": label} for y, label in zip(y_ticks, labels, strict=True)]
        for line in self.lines:
            has_dots = line.style == "warning dots" or len(line.points) == 1
            has_dots |= line.style == "line and dots" and len(line.points) <= MAX_DOTS
            points = [(x, min(y, y_ticks[-1])) for x, y in line.points]
            chart.add("", points, show_dots=has_dots, stroke=line.style != "warning dots")
        return Markup(self._tidied(chart.render_tree()))

    def colour(self, number: int) -> str:
        """Return the CSS class of a line."""
        return "warning" if self.lines[number].style == "warning dots" else f"colour-{number % COLOURS}"

    def _tidied(self, svg: ElementTree.Element) -> str:
        """Drop pygal's script, styles and tooltips, and give each line its class."""
        for parent in list(svg.iter()):
            for child in list(parent):
                is_drawn = child.tag in ("g", "path", "text", "circle")
                if not is_drawn or "tooltip-overlay" in child.get("class", ""):
                    parent.remove(child)
            if (classes := parent.get("class", "").split())[:1] == ["series"]:
                number = int(classes[1].removeprefix("serie-"))
                # So that a validation line stands out from the steps' loss.
                is_noisy = self.lines[number].style == "line" and any(
                    line.style != "line" for line in self.lines
                )
                parent.set("class", f"series {self.colour(number)}{' noisy' if is_noisy else ''}")
        svg.attrib = {"viewBox": svg.attrib["viewBox"], "aria-hidden": "true"}
        return ElementTree.tostring(svg, "unicode")


def _round_ticks(low: float, high: float, covering: bool, least_step: float = 0) -> list[float]:
    """Return about four round numbers, within the range or just covering it."""
    if high - low <= abs(high) * 1e-9:
        if not covering:
            return [low]
        low, high = (0, 2 * high or 1) if high >= 0 else (2 * low, 0)
    power = 10 ** math.floor(math.log10((high - low) / 4))
    step = max(least_step, next(n * power for n in (1, 2, 5, 10) if (high - low) / (n * power) <= 4.5))
    first, last = (math.floor, math.ceil) if covering else (math.ceil, math.floor)
    return [round(n * step, 12) for n in range(first(low / step), last(high / step) + 1)]
