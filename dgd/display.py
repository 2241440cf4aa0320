"""Numbers and tables for a terminal or a page. Text from the data stays text in both."""

import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from html import escape

MOST_ROWS = 200


@dataclass(frozen=True)
class Panel:
    """A title, some facts, a table whose first column is names, and notes below."""

    title: str
    facts: Mapping[str, object] = field(default_factory=dict)
    headings: Sequence[str] = ()
    rows: Sequence[Sequence[str]] = ()
    notes: Sequence[str] = ()
    words: Collection[int] = (0,)  # the columns that are set to the left, unlike numbers

    def text(self) -> str:
        width = max(map(len, self.facts), default=0)
        lines = [
            self.title,
            *(f"  {k:<{width}}  {printable(str(v))}" for k, v in self.facts.items()),
        ]
        if self.rows:
            table = [list(map(printable, row)) for row in (self.headings, *self.rows)]
            widths = [max(map(len, column)) for column in zip(*table, strict=True)]
            pads = [str.ljust if j in self.words else str.rjust for j in range(len(widths))]
            lines.append("")
            for row in table:
                line = "  ".join(["", *map(operator.call, pads, row, widths)])
                lines.append(line.rstrip() if len(row) - 1 in self.words else line)
        return "\n".join([*lines, *map(printable, self.notes)])

    def html(self) -> str:
        def row(cells: Sequence[object], tag: str, words: Collection[int]) -> str:
            sides = ("left" if j in words else "right" for j in range(len(cells)))
            return "<tr>{}</tr>".format(
                "".join(
                    f'<{tag} style="text-align:{side}">{escape(str(cell))}</{tag}>'
                    for cell, side in zip(cells, sides, strict=True)
                )
            )

        facts = "".join(row(fact, "td", (0, 1)) for fact in self.facts.items())
        parts = [f"<p><strong>{escape(self.title)}</strong></p>", f"<table>{facts}</table>"]
        if self.rows:
            body = "".join(row(cells, "td", self.words) for cells in self.rows)
            parts.append(f"<table>{row(self.headings, 'th', self.words)}{body}</table>")
        return "".join(
            ["<div>", *parts, *(f"<p>{escape(note)}</p>" for note in self.notes), "</div>"]
        )


class Shown(ABC):
    """A result that prints as its panel, in a terminal and in a notebook."""

    @abstractmethod
    def panel(self) -> Panel:
        """Return what is printed. For dgd's own use."""

    def __repr__(self) -> str:
        return self.panel().text()

    def _repr_html_(self) -> str:
        return self.panel().html()


def printable(text: str) -> str:
    """Escape control characters, so that a name from the data cannot act on the terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def number(value: float) -> str:
    """Return four significant digits."""
    if not math.isfinite(value):
        return "n/a" if math.isnan(value) else "∞" if value > 0 else "−∞"
    rounded = float(text := f"{value:.3e}")
    if 1e-4 <= abs(rounded) < 1e9:
        text = f"{rounded:,.{max(3 - int(text.partition('e')[2]), 0)}f}"
    return "0" if value == 0 else "−" + text[1:] if value < 0 else text


def p_value(value: float) -> str:
    """Return four significant digits, or a bound for a p that is too small to matter."""
    return "<0.001" if value < 0.001 else number(value)


def score_name(key: str) -> str:
    """Return a key of `evaluate` as people write it."""
    names = {"r2": "R²", "d2": "D²", "rmse": "RMSE", "mae": "MAE", "roc_auc": "ROC AUC"}
    return (names | {"n_samples": "rows"}).get(key, key.replace("_", " "))
