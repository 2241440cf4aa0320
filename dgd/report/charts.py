"""Small charts as inline SVG: axes, and the marks that go on them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from typing import Any, Self

import numpy as np

from dgd.display import printable
from dgd.rows import Floats

N_COLOURS = 6  # that the page's style has
_TOP, _RIGHT, _BELOW = 10, 24, 44
_LETTER, _LINE = 7.5, 20  # the room that text takes
_MOST_LETTERS = 36

Ticks = list[tuple[float, str]]


@dataclass(frozen=True)
class Axis:
    """A range of values, with its title and its ticks."""

    title: str
    low: float
    high: float
    ticks: Ticks

    @classmethod
    def around(cls, title: str, values: Any, whole: bool = False) -> Self:
        """Return the axis for some values, with ticks at round numbers."""
        finite = np.ravel(values)[np.isfinite(np.ravel(values))].tolist() or [0.0]
        low, high = min(finite), max(finite)
        margin = max(0.03 * (high - low), 1e-13 * abs(high)) if high > low else 0.1 * abs(high)
        low, high = low - (margin or 1.0), high + (margin or 1.0)
        rough = (high - low) / 6
        power = 10.0 ** math.floor(math.log10(rough))
        step = max(next(k * power for k in (1, 2, 5, 10, 20) if k * power >= rough), whole)
        digits = max(7, math.ceil(math.log10(max(abs(low), abs(high), step) / step)) + 1)
        numbers = range(math.ceil(low / step), math.floor(high / step) + 1)
        return cls(title, low, high, [(k * step, f"{k * step:,.{digits}g}") for k in numbers])

    @classmethod
    def of_logs(cls, title: str, logs: Floats) -> Self:
        """Return the axis for logarithms to base 10, whose ticks show the numbers themselves."""
        axis = cls.around(title, logs, whole=bool(np.ptp(logs) >= 2))
        return cls(title, axis.low, axis.high, [(at, f"{10**at:.3g}") for at, _ in axis.ticks])

    @classmethod
    def of_names(cls, names: Sequence[str]) -> Self:
        """Return the axis that has these names at 0, −1 and so on."""
        return cls("", 0.3 - len(names), 0.7, [(-at, _short(n)) for at, n in enumerate(names)])

    def shares(self, values: Any) -> Floats:
        """Return how far along the axis values are. Those far outside are brought nearer."""
        return np.clip((np.asarray(values, float) - self.low) / (self.high - self.low), -99, 99)


class Chart:
    """Two axes. Marks are drawn in the order in which they are added."""

    def __init__(self, x: Axis, y: Axis, width: int = 470, height: int = 270) -> None:
        letters = max((len(text) for _, text in y.ticks), default=0)
        self.x, self.y, self._marks = x, y, list[str]()
        self._left = round(12 + _LINE * bool(y.title) + _LETTER * letters)
        self._width, self._height = width - self._left - _RIGHT, height

    def line(self, x: Any, y: Any, kind: str = "line") -> None:
        self._marks.append(f'<polyline class="{kind}" points="{self._points(x, y)}"/>')

    def guide(self, slope: float = 0.0) -> None:
        """Draw the dashed line through the origin."""
        ends = np.array([self.x.low, self.x.high])
        self.line(ends, slope * ends, "guide")

    def upright(self, x: float) -> None:
        self.line([x, x], [self.y.low, self.y.high], "guide")

    def band(self, x: Floats, low: Floats, high: Floats, colour: int = 0) -> None:
        if np.isfinite([low, high]).all():
            points = self._points(np.r_[x, x[::-1]], np.r_[low, high[::-1]])
            self._marks.append(f'<polygon class="c{colour}" points="{points}"/>')

    def dots(self, x: Any, y: Any) -> None:
        pairs = self._pixels(x, y)
        self._marks += [f'<circle cx="{a:.1f}" cy="{b:.1f}" r="3.5"/>' for a, b in pairs]

    def cells(self, x: Floats, y: Floats, size: Sequence[float], shades: Floats) -> None:
        """Draw rectangles of one size, from their lower left corners."""
        width = size[0] / (self.x.high - self.x.low) * self._width
        height = size[1] / (self.y.high - self.y.low) * self._height
        sides = f'width="{width:.2f}" height="{height:.2f}"'
        self._marks += [
            f'<rect x="{a:.2f}" y="{b - height:.2f}" {sides} opacity="{shade:.2f}"/>'
            for (a, b), shade in zip(self._pixels(x, y), shades, strict=True)
        ]

    def figure(self, title: str, caption: str, legend: Sequence[str] = ()) -> str:
        """Return the HTML. `legend` names the colours."""
        left, width, height, bottom = self._left, self._width, self._height, _TOP + self._height
        frame = f'x="{left}" y="{_TOP}" width="{width}" height="{height}"'
        ups = [(bottom - self.y.shares(at) * height, text) for at, text in self.y.ticks]
        longest = max((len(text) for _, text in self.x.ticks), default=0)
        acrosses = self.x.ticks[:: int((longest + 1) * _LETTER * len(self.x.ticks) // width) + 1]
        parts = [
            *(f'<path class="grid" d="M{left} {at:.1f}h{width}"/>' for at, _ in ups),
            f'<svg {frame} viewBox="{left} {_TOP} {width} {height}">',
            *self._marks,
            f'</svg><rect class="frame" {frame}/>',
            *(_text(left - 6, at + 4, text, "end") for at, text in ups),
            *(_text(left + self.x.shares(at) * width, bottom + 16, text) for at, text in acrosses),
            _text(left + width / 2, bottom + 36, _short(self.x.title)),
            f'<g transform="rotate(-90)">{_text(-_TOP - height / 2, 12, _short(self.y.title))}</g>',
        ]
        keys = (f' <b class="c{at}">―</b>&nbsp;{safe(name)}' for at, name in enumerate(legend))
        return (
            f'<figure><h3>{safe(title)}</h3><svg viewBox="0 0 {left + width + _RIGHT} '
            f'{bottom + _BELOW}" role="img" aria-label="{safe(title)}">{"".join(parts)}</svg>'
            f"<figcaption>{safe(caption)}{''.join(keys)}</figcaption></figure>"
        )

    def _pixels(self, x: Any, y: Any) -> list[list[float]]:
        across, up = self.x.shares(x) * self._width, (1 - self.y.shares(y)) * self._height
        pairs = np.column_stack([self._left + across, _TOP + up])
        return pairs[~np.isnan(pairs).any(axis=1)].tolist()

    def _points(self, x: Any, y: Any) -> str:
        return " ".join(f"{a:.1f},{b:.1f}" for a, b in self._pixels(x, y))


def safe(text: object) -> str:
    """Return text as HTML that shows it, control characters included."""
    return escape(printable(str(text)))


def _text(x: Any, y: Any, text: str, anchor: str = "middle") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{safe(text)}</text>'


def _short(text: str) -> str:
    half = _MOST_LETTERS // 2
    return text if len(text) <= _MOST_LETTERS else f"{text[:half]}…{text[1 - half :]}"
