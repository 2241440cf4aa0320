"""How a dataset prints."""

from dgd.data.census import in_sequence
from dgd.display import Panel
from dgd.errors import format_bytes, listing
from dgd.formats.files.stream import NamedColumns, Stream
from dgd.rows import Source
from dgd.rows.views import parts_of
from dgd.stats.counts import Gaps

_MOST_NAMES = 30


def describe(source: Source, read: bool = False) -> Panel:
    """Return the facts that a dataset prints. With `read`, parse files to count rows and gaps."""
    base = parts_of(source)[0]
    storage: dict[str, object] = {}
    if isinstance(base, Stream):
        storage["files"] = f"{listing(map(str, base.files), 3)}: {format_bytes(base.size)}"
    if isinstance(base, NamedColumns) and (text := base.text_columns):
        storage["text"] = f"{listing(text, _MOST_NAMES)}: name each in categorical or keep"
        if read and source is base:
            source = base.without_text(base.roles.keep) or source
    if not isinstance(base, Stream) or (base.parsed and not read):
        source = source.refreshed() if isinstance(base, Stream) else source
        schema, layout = source.schema, source.layout()
        rows = f"{'' if layout.unfiltered else 'a view of '}{layout.n_rows:,} rows × "
        about = "about " if schema.n_sparse else ""
        size = format_bytes(layout.n_rows * schema.row_bytes)
        storage["size"] = f"{about}{size} as {schema.dtype}"
        storage["chunks"] = f"{len(layout.chunks):,} of up to {layout.chunks.longest:,} rows"
    elif read:
        schema, gaps = source.schema, Gaps()
        for tile in in_sequence(source):
            gaps.add(tile)
            schema = tile.schema
        rows, storage["gaps"] = f"{gaps.n_rows:,} rows × ", gaps
    else:
        schema, rows = source.schema, ""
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
