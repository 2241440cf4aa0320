"""How a dataset prints. Nothing here reads a row."""

from contextlib import suppress

from dgd.display import Panel
from dgd.errors import DataError, format_bytes, listing
from dgd.formats.libraries import is_dask_frame
from dgd.rows import Layout, Schema, Source
from dgd.rows.views import parts_of

_MOST_NAMES = 30


def describe(source: Source) -> Panel:
    """Return the facts that are known of a dataset without reading it."""
    base = parts_of(source)[0]
    facts = files_of(base)
    if not getattr(base, "is_parsed", True):  # svmlight, whose rows alone show its columns
        return Panel("Dataset: sparse features", facts)
    if text := base.undeclared_text():
        facts["text"] = f"{listing(text, _MOST_NAMES)}: name each in categorical or keep"
    schema, rows = source.schema, ""
    if _is_indexed(base):
        with suppress(DataError):  # printing must not fail for what a fit would report
            source = source.indexed()
            schema, layout = source.schema, source.layout()
            rows = f"{'' if layout.unfiltered else 'a view of '}{layout.n_rows:,} rows × "
            facts |= storage_of(schema, layout)
    elif (frame := getattr(base.table, "frame", None)) is not None and not is_dask_frame(frame):  # type: ignore[attr-defined]
        whole = not any(step.drops_rows for step in parts_of(source)[1])
        rows = f"{'' if whole else 'a view of '}{len(frame):,} rows × "
    return Panel(f"Dataset: {rows}{schema.n_features:,} features", columns_of(schema) | facts)


def _is_indexed(base: Source) -> bool:
    if (table := getattr(base, "table", None)) is None:
        return True
    with suppress(OSError):
        return bool(table.size) and base.is_indexed  # type: ignore[attr-defined]
    return False


def files_of(base: object) -> dict[str, object]:
    """Return the fact that names the files of a source or a table, if it has some."""
    if not (files := getattr(getattr(base, "table", base), "files", None)):
        return {}
    size = format_bytes(sum(file.size for file in files))
    return {"files": f"{listing(map(str, files), 3)}: {size}"}


def storage_of(schema: Schema, layout: Layout) -> dict[str, object]:
    size = format_bytes(layout.n_rows * schema.row_bytes)
    return {
        "size": f"{'about ' if schema.n_sparse else ''}{size} as {schema.dtype}",
        "chunks": f"{len(layout.chunks):,} of up to {layout.chunks.longest:,} rows",
    }


def columns_of(schema: Schema) -> dict[str, object]:
    """Return the facts that name the columns in each role."""
    counts = (
        f"{schema.name(j)!r} ({len(own):,} levels)" if own else repr(schema.name(j))
        for j, own in sorted(schema.levels.items())
    )
    names = map(schema.name, range(min(schema.n_features, _MOST_NAMES)))
    facts = {
        "features": listing(names, _MOST_NAMES)
        + (", ..." if schema.n_features > _MOST_NAMES else ""),
        "categorical": ", ".join(counts),
        "sparse": f"about {schema.row_entries:,} values in a row" if schema.n_sparse else "",
        "targets": listing(schema.target_names or ()) or schema.n_targets or "none",
        "labels": listing(schema.target_levels or ()),
        "weights": (schema.weight_name or "yes") if schema.weighted else "no",
        "offset": schema.offset or "",
        "kept": listing(schema.kept, _MOST_NAMES),
        "through": str(schema.transforms),
    }
    return {name: fact for name, fact in facts.items() if fact}
