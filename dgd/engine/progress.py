"""A bar for work that reads or writes the rows once."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from dgd import config

_QUIET_SECONDS = 1.0


@contextmanager
def progress(title: str | None, of_rows: bool = False) -> Iterator[Callable[[float], None]]:
    """Yield a function to tell which share is done or, with `of_rows`, how many rows are."""
    if not (title and config.progress_enabled()):
        yield lambda done: None
        return
    from tqdm import tqdm

    layout = "{n:,.0f} rows, {elapsed}" if of_rows else "{percentage:3.0f}%|{bar}| {remaining} left"
    options = {"desc": title, "bar_format": "{desc}: " + layout, "delay": _QUIET_SECONDS}
    with tqdm(total=None if of_rows else 1, leave=False, miniters=0, **options) as bar:
        yield lambda done: bar.update((done if of_rows else min(done, 1)) - bar.n)
