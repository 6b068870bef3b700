"""Plots as SVG that needs no style sheet or script, so that one text serves a page and a paper."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import count
from typing import NamedTuple

from markupsafe import Markup

from ragen_tasks.report.pages import render
from ragen_tasks.report.typesetting import printable

WIDTH, LEFT, RIGHT, TOP, BOTTOM = 340, 58, 328, 16, 196  # the last four bound the area of the data
_LINE, _CHARACTER, _LONGEST_LABEL = 14, 7, 44
_MOST_MARKED = 30  # a longer series is a line alone

#: Okabe and Ito's colours, for colour-blind readers, with grey for black and yellow. The shapes are for print.
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#d55e00", "#cc79a7", "#56b4e9", "#888888")
_SHAPES = (
    "m-3.6 0a3.6 3.6 0 1 0 7.2 0a3.6 3.6 0 1 0-7.2 0",
    "m-3.2-3.2h6.4v6.4h-6.4z",
    "m0-4.5l4.3 7.5h-8.6z",
    "m0-4.7l4.2 4.7-4.2 4.7-4.2-4.7z",
    "m0 4.5l4.3-7.5h-8.6z",
    "m-1.4-4.3h2.8v2.9h2.9v2.8h-2.9v2.9h-2.8v-2.9h-2.9v-2.8h2.9z",
    "m4.5 0l-7.5 4.3v-8.6z",
    "m-4.5 0l7.5 4.3v-8.6z",
)

Interval = tuple[float, float]
Scale = Callable[[float], float]


class Point(NamedTuple):
    """`link` is the address in the report that a click opens."""

    x: float
    y: float
    y_interval: Interval | None = None
    x_interval: Interval | None = None
    link: str | None = None


class Series(NamedTuple):
    """`style` chooses the colour and the shape."""

    label: str
    style: int
    points: Sequence[Point]


class Axis(NamedTuple):
    """It is linear, and spans the data and the values to `include`."""

    label: str
    include: Sequence[float] = (0,)
    is_log: bool = False
    is_ordinal: bool = False  # each value gets a tick, at equal distances
    is_whole: bool = False  # no tick lies between whole numbers


class Plot(NamedTuple):
    """Single points are labelled in place, and lines in a legend."""

    name: str  # of its file
    x: Axis
    y: Axis
    series: Sequence[Series]
    note: str = ""  # how to read it, for the page

    def svg(self) -> Markup:
        """An element, which is also a complete file."""
        points = [point for own in self.series for point in own.points]
        x, x_ticks = _scale(self.x, [at for one in points for at in (one.x, *(one.x_interval or ()))], LEFT, RIGHT)
        y, y_ticks = _scale(self.y, [at for one in points for at in (one.y, *(one.y_interval or ()))], BOTTOM, TOP)
        drawn = []
        for place, own in enumerate(self.series):
            shift = 4 * (place - (len(self.series) - 1) / 2) * self.x.is_ordinal  # so that intervals lie side by side
            drawn.append(_drawn(own, x, y, shift))
        is_scatter = len(points) == len(self.series) and not (self.x.is_ordinal or self.x.is_whole)
        labels = list(_beside_points(drawn) if is_scatter else _in_legend(drawn))
        height = max(BOTTOM + 36, *(label.y + 6 for label in labels))
        frame = {"width": WIDTH, "height": height, "left": LEFT, "right": RIGHT, "top": TOP, "bottom": BOTTOM}
        parts = {"x_ticks": x_ticks, "y_ticks": y_ticks, "series": drawn, "labels": labels, "is_scatter": is_scatter}
        return Markup("".join(render("plot.svg", plot=self, **parts, **frame)))


class Card(NamedTuple):
    """Plots that the report shows together, under the tabs of some tasks."""

    title: str
    tasks: Sequence[str] | None  # None stands for all
    plots: Sequence[Plot]
    findings: Sequence[str] = ()
    rows: Sequence[Sequence[str]] = ()  # the plotted figures, below their headings
    is_open: bool = True


class _Drawn(NamedTuple):
    """A series in pixels."""

    label: str
    colour: str
    shape: str
    line: str
    bars: str
    marks: Sequence[tuple[float, float, Point]]


class _Label(NamedTuple):
    of: _Drawn
    x: float
    y: float
    anchor: str = "start"
    leader: str = ""  # a line to a point that is further away


def _scale(axis: Axis, values: Sequence[float], start: float, end: float) -> tuple[Scale, list[tuple[float, str]]]:
    """From values to pixels, and the place and the text of each tick."""
    measure: Scale
    if axis.is_ordinal:
        ticks = sorted(set(values))
        measure, low, high = ticks.index, -0.5, len(ticks) - 0.5
    elif axis.is_log:
        measure, low, high = math.log10, math.floor(math.log10(min(values))), math.floor(math.log10(max(values))) + 1
        ticks = [10.0**power for power in range(int(low), int(high) + 1, math.ceil((high - low) / 5))]
    else:
        ticks = _round_ticks(min(spanned := [*values, *axis.include]), max(spanned), axis.is_whole)
        measure, low, high = float, ticks[0], ticks[-1]

    def place(value: float) -> float:
        return round(start + (end - start) * (measure(value) - low) / (high - low), 1)

    unit, suffix = (1000, "k") if ticks[-1] >= 10_000 else (1, "")
    texts = (f"{tick:.0e}" if axis.is_log else f"{tick / unit:,g}{suffix if tick else ''}" for tick in ticks)
    return place, list(zip(map(place, ticks), texts, strict=True))


def _round_ticks(low: float, high: float, is_whole: bool) -> list[float]:
    """
    >>> _round_ticks(0, 1730, False), _round_ticks(0, 2, True)
    ([0, 500, 1000, 1500, 2000], [0, 1, 2])
    """
    high = high if high - low > 1e-6 * abs(high) else low + max(abs(low), 1)
    rough = max((high - low) / 5, is_whole)
    power = 10 ** math.floor(math.log10(rough))
    gap = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= rough)
    return [number * gap for number in range(math.floor(low / gap), math.ceil(high / gap) + 1)]


def _drawn(series: Series, x: Scale, y: Scale, shift: float) -> _Drawn:
    points, label = series.points, printable(series.label)
    if len(label) > _LONGEST_LABEL:
        label = f"{label[: _LONGEST_LABEL // 2 - 1]}…{label[-_LONGEST_LABEL // 2 :]}"
    places = [(round(x(point.x) + shift, 1), y(point.y), point) for point in points]
    bars = [f"M{at} {y(one.y_interval[0])}V{y(one.y_interval[1])}" for at, _, one in places if one.y_interval]
    bars += [f"M{x(one.x_interval[0])} {at}H{x(one.x_interval[1])}" for _, at, one in places if one.x_interval]
    return _Drawn(
        label=label,
        colour=_COLOURS[series.style % len(_COLOURS)],
        shape=_SHAPES[series.style % len(_SHAPES)],
        line=" ".join(f"{across},{up}" for across, up, _ in places),
        bars="".join(bars),
        marks=[place for place in places if place[2].link or len(points) <= _MOST_MARKED],
    )


def _beside_points(drawn: Sequence[_Drawn]) -> Iterator[_Label]:
    """Each label takes the nearest place that is clear of all points and earlier labels."""
    taken = [(x - 4, y - 4, x + 4, y + 4) for own in drawn for x, y, _ in own.marks]  # left, top, right and bottom

    def is_free(left: float, top: float, right: float, bottom: float) -> bool:
        overlaps = (left < box[2] and box[0] < right and top < box[3] and box[1] < bottom for box in taken)
        return (0 <= top <= BOTTOM - _LINE or top > BOTTOM + 36) and not any(overlaps)

    for own in drawn:
        [(x, y, _)], width = own.marks, _CHARACTER * len(own.label)
        lefts = [left for left in (x + 6, x - 6 - width) if LEFT <= left <= WIDTH - width] or [WIDTH - width]
        tops = (top for step in count() for top in (y - _LINE * (step + 1), y + 2 + _LINE * step))
        boxes = ((left, top, left + width, top + _LINE - 2) for top in tops for left in lefts)
        taken.append(box := next(box for box in boxes if is_free(*box)))
        anchor, end, middle = "start" if box[0] > x else "end", box[0] if box[0] > x else box[2], box[1] + 6
        leader = f"M{x} {y}L{end:.1f} {middle:.1f}" if abs(middle - y) > _LINE else ""
        yield _Label(own, round(end, 1), round(middle + 4, 1), anchor, leader)


def _in_legend(drawn: Sequence[_Drawn]) -> Iterator[_Label]:
    x, y = 24, BOTTOM + 52
    for own in drawn:
        width = round(_CHARACTER * len(own.label))
        if x > 24 and x + width > WIDTH:
            x, y = 24, y + _LINE + 2
        yield _Label(own, x, y)
        x += width + 28
