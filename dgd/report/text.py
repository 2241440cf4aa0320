"""Tables and notes as the page shows them. Whatever goes in stays text."""

from collections.abc import Iterable, Mapping, Sequence

from dgd.report.charts import safe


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
