"""Numbers, tables and notes as the page shows them. Whatever goes in stays text."""

import math
from collections.abc import Iterable, Mapping, Sequence

from dgd.report.charts import safe


def number(value: float) -> str:
    """Return four significant digits."""
    if not math.isfinite(value):
        return "n/a" if math.isnan(value) else "∞" if value > 0 else "−∞"
    rounded = float(text := f"{value:.3e}")
    if 1e-4 <= abs(rounded) < 1e9:
        text = f"{rounded:,.{max(3 - int(text.partition('e')[2]), 0)}f}"
    return "0" if value == 0 else "−" + text[1:] if value < 0 else text


def p_value(value: float) -> str:
    return "<0.001" if value < 0.001 else number(value)


def facts(found: Mapping[str, object]) -> str:
    """Return a list of the names that have a value."""
    pairs = (f"<dt>{safe(k)}</dt><dd>{safe(v)}</dd>" for k, v in found.items() if v)
    return f"<dl>{''.join(pairs)}</dl>"


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def row(cells: Sequence[str], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{safe(cell)}</{tag}>" for cell in cells) + "</tr>\n"

    body = "".join(row(cells, "td") for cells in rows)
    return f"<div><table><thead>{row(headings, 'th')}</thead><tbody>{body}</tbody></table></div>"


def notes(texts: Iterable[str]) -> str:
    return "".join(f'<p class="note">{safe(text)}</p>' for text in texts if text)


def figures(found: Iterable[str]) -> str:
    return f"<section>{''.join(found)}</section>"
