"""Small charts as inline SVG."""

import math
from dataclasses import dataclass
from html import escape

import numpy as np

from dgd.report.histogram import Histogram
from dgd.rows import Floats

_LEFT, _TOP, _WIDTH, _HEIGHT = 92, 12, 352, 280
_MOST_CELLS, _MOST_POINTS = 80, 400


@dataclass(frozen=True)
class _Scale:
    low: float
    high: float
    start: float
    length: float

    def __call__(self, value: float) -> float:
        return self.start + (value - self.low) / (self.high - self.low) * self.length

    def ticks(self, whole: bool = False) -> list[tuple[float, str]]:
        rough = (self.high - self.low) / 5
        power = 10 ** math.floor(math.log10(rough))
        step = max(next(k * power for k in (1, 2, 5, 10) if k * power >= rough), 1 if whole else 0)
        digits = max(4, math.ceil(math.log10(max(abs(self.low), abs(self.high), step) / step)) + 1)
        numbers = range(math.ceil(self.low / step), math.floor(self.high / step) + 1)
        return [(self(k * step), f"{k * step:,.{digits + 3}g}") for k in numbers]


def _scales(x: tuple[float, float], y: tuple[float, float]) -> tuple[_Scale, _Scale]:
    def padded(low: float, high: float) -> tuple[float, float]:
        margin = 0.03 * (high - low) or 0.1 * abs(high) or 1.0
        return low - margin, high + margin

    return _Scale(*padded(*x), _LEFT, _WIDTH), _Scale(*padded(*y), _TOP + _HEIGHT, -_HEIGHT)


def _figure(
    caption: str,
    labels: tuple[str, str],
    x: _Scale,
    y: _Scale,
    marks: list[str],
    whole: bool = False,
) -> str:
    bottom = _TOP + _HEIGHT
    parts = [f'<path class="grid" d="M{_LEFT} {at:.1f}h{_WIDTH}"/>' for at, _ in y.ticks()]
    frame = f'x="{_LEFT}" y="{_TOP}" width="{_WIDTH}" height="{_HEIGHT}"'
    parts += [
        f'<svg {frame} viewBox="{_LEFT} {_TOP} {_WIDTH} {_HEIGHT}">',
        *marks,
        f'</svg><rect class="frame" {frame}/>',
    ]
    parts += [
        f'<text x="{at:.1f}" y="{bottom + 16}" text-anchor="middle">{text}</text>'
        for at, text in x.ticks(whole)
    ]
    parts += [
        f'<text x="{_LEFT - 6}" y="{at + 4:.1f}" text-anchor="end">{text}</text>'
        for at, text in y.ticks()
    ]
    across, up = map(escape, labels)
    parts.append(
        f'<text x="{_LEFT + _WIDTH / 2}" y="{bottom + 36}" text-anchor="middle">{across}</text>'
    )
    parts.append(
        f'<text transform="translate(11 {_TOP + _HEIGHT / 2}) rotate(-90)" '
        f'text-anchor="middle">{up}</text>'
    )
    return (
        f'<figure><svg viewBox="0 0 {_LEFT + _WIDTH + 24} {bottom + 44}" role="img" '
        f'aria-label="{up} against {across}">{"".join(parts)}</svg>'
        f"<figcaption>{escape(caption)}</figcaption></figure>"
    )


def _line(kind: str, x: _Scale, y: _Scale, across: Floats, up: Floats) -> str:
    points = " ".join(f"{x(a):.1f},{y(b):.1f}" for a, b in zip(across, up, strict=True))
    return f'<polyline class="{kind}" points="{points}"/>'


def loss_curve(losses: Floats) -> str:
    shown = np.unique(np.linspace(0, len(losses) - 1, _MOST_POINTS).astype(int))
    iterations, losses = shown + 1.0, losses[shown]
    x, y = _scales((0, max(iterations[-1], 2)), (losses.min(), losses.max()))
    marks = [_line("mean", x, y, iterations, losses)]
    if len(losses) <= 50:
        marks += [
            f'<circle cx="{x(a):.1f}" cy="{y(b):.1f}" r="3"/>'
            for a, b in zip(iterations, losses, strict=True)
        ]
    caption = "The loss after each iteration."
    caption += " A direct solve has one." if len(losses) == 1 else ""
    return _figure(caption, ("iteration", "loss"), x, y, marks, whole=True)


def density(histogram: Histogram, caption: str, labels: tuple[str, str], slope: float) -> str:
    """Draw a histogram, darker where it has more rows, and the line of a perfect model."""
    middles = [axis.middles for axis in histogram.axes]
    weights = histogram.weights[: len(middles[0]), : len(middles[1])]
    y_sums = histogram.y_sums[: len(middles[0])]
    joins = [-(-len(each) // _MOST_CELLS) for each in middles]
    starts = [np.arange(0, len(each), join) for each, join in zip(middles, joins, strict=True)]
    weights = np.add.reduceat(np.add.reduceat(weights, starts[0], axis=0), starts[1], axis=1)
    sizes = [axis.width * join for axis, join in zip(histogram.axes, joins, strict=True)]
    across, up = (
        m[s] - axis.width / 2 for m, s, axis in zip(middles, starts, histogram.axes, strict=True)
    )
    x, y = _scales((across[0], across[-1] + sizes[0]), (up[0], up[-1] + sizes[1]))
    shades = np.log1p(weights / weights[weights > 0].min())
    size = f'width="{x(sizes[0]) - x(0):.2f}" height="{y(0) - y(sizes[1]):.2f}"'
    marks = [
        f'<rect x="{x(across[i]):.2f}" y="{y(up[j] + sizes[1]):.2f}" {size} '
        f'opacity="{0.1 + 0.9 * shades[i, j] / shades.max():.2f}"/>'
        for i, j in np.argwhere(weights > 0)
    ]
    totals, ends = weights.sum(axis=1), np.array([x.low, x.high])
    enough = totals >= 0.002 * totals.sum()
    means = np.add.reduceat(y_sums, starts[0])[enough] / totals[enough]
    marks += [
        _line("ideal", x, y, ends, slope * ends),
        _line("mean", x, y, across[enough] + sizes[0] / 2, means),
    ]
    return _figure(caption, labels, x, y, marks)
