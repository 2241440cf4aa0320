"""How a dataset prints."""

from dgd.display import Panel
from dgd.errors import format_bytes, listing
from dgd.rows import Source
from dgd.rows.views import parts_of

_MOST_NAMES = 30


def describe(source: Source, read: bool = False) -> Panel:
    """Return the facts that a dataset prints. With `read`, make its index to count its rows."""
    base = parts_of(source)[0]
    storage: dict[str, object] = {}
    if text := base.undeclared_text():
        storage["text"] = f"{listing(text, _MOST_NAMES)}: name each in categorical or keep"
    schema, rows = source.schema, ""
    if not text and (read or not hasattr(base, "table")):
        source = source.indexed()
        schema, layout = source.schema, source.layout()
        rows = f"{'' if layout.unfiltered else 'a view of '}{layout.n_rows:,} rows × "
        about = "about " if schema.n_sparse else ""
        size = format_bytes(layout.n_rows * schema.row_bytes)
        storage["size"] = f"{about}{size} as {schema.dtype}"
        storage["chunks"] = f"{len(layout.chunks):,} of up to {layout.chunks.longest:,} rows"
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
        "kept": listing(schema.kept, _MOST_NAMES),
        "through": str(schema.transforms),
        **storage,
    }
    title = f"Dataset: {rows}{schema.n_features:,} features"
    return Panel(title, {name: fact for name, fact in facts.items() if fact})
