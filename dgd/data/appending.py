"""Match new rows to a store: its columns, their types, and the formats of its dates."""

from contextlib import suppress
from dataclasses import replace

from dgd.data.named import Named, locate
from dgd.data.steps import Map, Renumber, Reorder
from dgd.errors import DataError, listing
from dgd.formats.tables.uses import date_format_of
from dgd.formats.zarr.kept import BITS, Kept
from dgd.formats.zarr.transaction import Transaction
from dgd.rows import Schema, Source, Step, View
from dgd.rows.schema import plain_name
from dgd.rows.views import parts_of
from dgd.values.fields import TIMES, Kind
from dgd.values.times import ISO


def aligned(source: Source, stored: Schema) -> Source:
    """Return rows with the store's order of columns and its names for levels, or raise."""
    base, views = parts_of(source)
    if base.roles and not any(isinstance(view, Map) for view in views):
        roles = replace(base.roles, other=stored, untyped=stored.types is None)
        source = View.of(base.with_roles(roles), *views)
    given = source.schema
    stored.require_same_units(given)
    stored.transforms.require_in(given.transforms, "The store holds")
    steps: list[Step] = []
    if given.names and stored.names and given.names != stored.names:
        known = set(map(plain_name, stored.names))
        if extra := [name for name in given.names if plain_name(name) not in known]:
            raise DataError(f"The store has no column {listing(extra)}. Leave it out to append.")
        steps.append(Reorder(given.positions(stored.names), stored.names))
    elif given.first_index is not None and stored.first_index is not None:
        start, stop = stored.first_index, stored.first_index + stored.n_features
        first, last = given.first_index, given.first_index + given.n_features - 1
        if first < start or last >= stop:
            raise DataError(
                f"The store has the columns {start} to {stop - 1}, but the new rows have {first} "
                f"to {last}. Write the store again, with the read options zero_based and "
                "n_features set to hold both."
            )
        steps.append(Renumber(start, stored.n_features))
    given = steps[0].schema_after(given) if steps else given
    for (what, old), new in zip(
        _must_match(stored).items(), _must_match(given).values(), strict=True
    ):
        if old != new:
            raise DataError(
                f"The store has {old} as its {what}, but the new rows have {new}. Open them "
                "with like= the store, or with the options that made it."
            )
    theirs, ours = given.target_names, stored.target_names
    if theirs and ours and list(map(plain_name, theirs)) != list(map(plain_name, ours)):
        raise DataError(
            f"The store's target is {listing(ours)}, but that of the new rows is {listing(theirs)}."
        )
    return View.of(source, *steps)


def _must_match(schema: Schema) -> dict[str, str]:
    """Describe what appended rows must have in common with the store."""
    weights = "weights" if schema.weighted else "no weights"
    features = f"{schema.n_features} {'sparse ' if schema.n_sparse else ''}features"
    times = (schema.name(j) for j, type in sorted((schema.types or {}).items()) if type in TIMES)
    return {
        "shape": f"{features}, {schema.n_targets} targets and {weights}",
        "categorical columns": listing(map(schema.name, sorted(schema.levels)), 100) or "none",
        "times": listing(times) or "none",
        "kept columns": listing(sorted(schema.kept), 100) or "none",
        "offset": plain_name(schema.offset or "none"),
        "target": "numbers" if schema.target_levels is None else "labels",
    }


def extended(stored: Schema, added: Schema) -> Schema:
    """Return a store's schema after an append."""
    own, theirs = stored.types, added.types or {}
    # A condition must know of long integers, even if only some rows had them.
    wide = {j: type for j, type in {**theirs, **(own or {})}.items() if type == Kind.INTEGER}
    return stored.changed(
        levels=added.levels,
        target_levels=added.target_levels,
        every_level_occurs=stored.every_level_occurs and added.every_level_occurs,
        label_type=stored.label_type if stored.label_type == added.label_type else None,
        types=None if own is None else wide | {j: t for j, t in own.items() if theirs.get(j) == t},
    )


def kept_columns(
    source: Source, transaction: Transaction
) -> tuple[dict[str, Kept], dict[str, str]]:
    """Return how the store holds each kept column, and the format of the new rows' dates."""
    kept = transaction.manifest.kept_columns() if transaction.manifest else {}
    formats = {}
    for name, named in locate(source, source.schema.kept)[1].items():
        stored = kept.get(name)
        dated = named.kind is Kind.TIMESTAMP
        timed = stored and stored.holds_times and not str(stored.type).startswith("duration")
        if named.is_text and (timed or dated) and (found := _date_format(source, named, stored)):
            formats[name] = found
        if stored is None:
            kept[name] = Kept.of(source.schema.kept[name], formats.get(name))
            if name == source.schema.offset and not (kept[name].ticks or transaction.existing):
                kept[name] = replace(kept[name], ticks=BITS)
        elif dated and not stored.holds_times and transaction.existing:
            _require_same_dates(
                transaction.existing, named, formats.pop(name, None if named.is_text else ISO)
            )
    return kept, formats


def _date_format(source: Source, named: Named, stored: Kept | None) -> str | None:
    """Return the format of the new dates. If they leave it open, it is that of the store's."""
    try:
        return date_format_of(named.name, named.spelling, named.pieces(source))
    except DataError:
        earlier = stored and stored.spelling and stored.spelling.date_format
        if stored and stored.holds_times and earlier in (None, ISO):
            raise
        return earlier or None


def _require_same_dates(store: Source, new: Named, date_format: str | None) -> None:
    """Raise if dates that are held only as text would then be in two formats."""
    earlier, old = None, locate(store, [new.name])[1][new.name]
    with suppress(DataError):
        earlier = date_format_of(old.name, old.spelling, old.pieces(store))
    given = new.spelling and new.spelling.date_format
    if date_format and date_format != earlier and (earlier or given) and old.kind is Kind.TIMESTAMP:
        raise DataError(
            f"The new dates in {new.name!r} have the format {date_format!r}, and those in the "
            f"store {repr(earlier) if earlier else 'may have another'}. Write the store again, "
            "with the read option date_format."
        )
