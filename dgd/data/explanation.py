"""What `dgd info` and `Dataset.describe` say: each column of a table, and how to fit it."""

from collections.abc import Sequence
from dataclasses import replace
from textwrap import shorten

import numpy as np
import pyarrow as pa

from dgd.data import description
from dgd.data.profile import MOST_LEVELS, ColumnProfile, Profile, profile_of
from dgd.data.suggestion import (
    FILLER,
    Role,
    Suggestion,
    has_classes,
    is_category,
    roles_as_given,
    suggest,
)
from dgd.data.survey import Survey, SvmlightLabels, Tiles, other_columns, outcomes, survey_files
from dgd.display import MOST_ROWS, Panel
from dgd.formats.files.csv_options import ReadOptions
from dgd.formats.files.file import File
from dgd.formats.files.file_table import FileTable
from dgd.formats.files.svmlight import Svmlight
from dgd.formats.synthetic import Synthetic
from dgd.formats.tables.rows import TableRows
from dgd.rows import Schema, Source, View
from dgd.rows.roles import Roles
from dgd.rows.views import parts_of
from dgd.stats.counts import Gaps
from dgd.values import times
from dgd.values.fields import TIMES, Kind

_HEADINGS = "column", "type", "missing", "levels", "role", "values"
_WORDS = 0, 1, 4, 5
_EXAMPLES, _EXAMPLE_LENGTH = 4, 24


def explain(source: Source) -> Panel:
    """Read a dataset's rows, and describe its columns in the roles that they have there."""
    base, steps = parts_of(source)
    if isinstance(source, Synthetic):  # it has no gaps, and may be endless
        return description.describe(source)
    if not isinstance(base, TableRows):
        return explain_rows(source)[0]
    table, roles = base.table, base.roles
    if isinstance(table, FileTable):
        survey = survey_files(
            table.files, table.options, table.named, roles.categorical, is_category
        )
    else:
        survey = Survey(table, profile_of(table, roles.categorical))
    suggestion = suggest(survey, roles)
    if any(step.reads_values or step.drops_rows for step in steps):
        if all(step.any_columns for step in steps):
            source = View.of(_readable(base, survey, suggestion), *steps)
        return explain_rows(source)[0]
    if isinstance(table, FileTable):
        given = vars(table.options).items() - vars(ReadOptions()).items()
        suggestion.read_options |= dict(sorted(given))
    now = _roles_now(survey, roles)
    shown = [a if a is b else f"{a} → {b}" for a, b in zip(now, suggestion.by_column, strict=True)]
    panel = _table_panel(survey, shown, suggestion.notes)
    call = ["", "To fit it:", f"  {suggestion.python()}"] if suggestion.can_fit else []
    title = _title(survey.profile.n_rows, source.schema)
    return replace(panel, title=title, notes=[*panel.notes, *call])


def explain_files(
    files: list[File], options: ReadOptions, roles: Roles
) -> tuple[Panel, Suggestion]:
    """Read CSV or Parquet files, and describe their columns in the roles that are suggested."""
    survey = survey_files(files, options, roles.named, roles.categorical, is_category)
    suggestion = suggest(survey, roles)
    return _table_panel(survey, suggestion.by_column, suggestion.notes), suggestion


def explain_rows(source: Source) -> tuple[Panel, Suggestion]:
    """Read a store, arrays, svmlight or a view: rows whose columns have their roles already."""
    base, facts = parts_of(source)[0], dict[str, object]()
    table: Tiles | SvmlightLabels
    if isinstance(source, Svmlight):
        table = SvmlightLabels(source)
        profile, schema = profile_of(table), table.schema
    else:
        is_stored = not isinstance(base, TableRows)
        table = Tiles(source, other_columns(source) if is_stored else ())
        profile, schema = profile_of(table), source.schema
        facts = description.storage_of(schema, source.layout()) if is_stored else {}
    gaps, known = table.gaps, description.columns_of(schema)
    wide = bool(schema.n_sparse) or schema.n_features > MOST_ROWS
    shown = ["features"] * wide + ["sparse", "through"] + ["targets"] * (not outcomes(schema))
    facts = (
        {name: known[name] for name in shown if name in known} | description.files_of(base) | facts
    )
    facts |= {"gaps": gaps} if gaps.n_incomplete else {}
    roles = _roles_in(schema, table.names)
    notes = [f"The first {MOST_ROWS} features are shown."] if schema.n_dense > MOST_ROWS else []
    suggestion = _for_rows(profile, roles, schema, gaps)
    rows = list(map(_row, profile.columns, roles))
    title = _title(profile.n_rows, schema)
    return Panel(title, facts, _HEADINGS, rows, _bullets(notes), _WORDS), suggestion


def _for_rows(profile: Profile, roles: Sequence[Role], schema: Schema, gaps: Gaps) -> Suggestion:
    targets = [c for c, role in zip(profile.columns, roles, strict=True) if role is Role.TARGET]
    classifies = len(targets) == 1 and has_classes(targets[0])
    result = Suggestion(classifies=classifies, dropna=bool(gaps.n_incomplete))
    result.can_fit = bool(schema.n_targets and profile.n_rows) and (
        classifies or schema.target_levels is None
    )
    if 2 * gaps.n_incomplete > gaps.n_rows:
        labelled = map(schema.name, schema.levels)
        result.fill_labels = {name: FILLER for name in labelled if gaps.by_column[name]}
        result.fill_means = True
        result.can_fit &= max(gaps.by_column.values(), default=0) < gaps.n_rows
    return result


def _roles_in(schema: Schema, names: Sequence[str]) -> list[Role]:
    features = map(schema.name, range(min(schema.n_dense, MOST_ROWS)))
    roles = dict.fromkeys(schema.kept, Role.KEPT) | dict.fromkeys(features, Role.FEATURE)
    roles |= dict.fromkeys(map(schema.name, schema.levels), Role.CATEGORICAL)
    roles |= dict.fromkeys(outcomes(schema), Role.TARGET)
    roles |= dict.fromkeys(outcomes(schema)[-1:] if schema.weighted else (), Role.WEIGHT)
    return [roles.get(name, Role.UNUSED) for name in names]


def _roles_now(survey: Survey, given: Roles) -> list[Role]:
    """Return the role of each column as the dataset was opened, defaults included."""
    roles = []
    for role, name, column in zip(
        roles_as_given(survey, given), survey.own_names, survey.profile.columns, strict=True
    ):
        own = role or (Role.FEATURE if name and not column.field.is_index else Role.UNUSED)
        roles.append(Role.CATEGORICAL if own is Role.FEATURE and column.labelled else own)
    return roles


def _readable(base: TableRows, survey: Survey, suggestion: Suggestion) -> Source:
    """Return the table with other roles for the features that cannot be read as numbers."""
    roles, names = base.roles, survey.own_names
    moved: dict[Role, list[str]] = {role: [] for role in Role}
    for name, now, then, column in zip(
        names, _roles_now(survey, roles), suggestion.by_column, survey.profile.columns, strict=True
    ):
        unfit = column.kind in (Kind.TEXT, Kind.OTHER) or column.date_doubt or column.misfit
        if now is Role.FEATURE and unfit:
            moved[Role.CATEGORICAL if then is Role.CATEGORICAL else Role.KEPT].append(name)
        elif now in (Role.FEATURE, Role.CATEGORICAL):
            moved[Role.FEATURE].append(name)
    if not (moved[Role.CATEGORICAL] or moved[Role.KEPT] or survey.doubts):
        return base
    roles = replace(
        roles,
        features=roles.features and moved[Role.FEATURE],
        categorical=[*roles.categorical, *moved[Role.CATEGORICAL]],
        keep=[*roles.keep, *moved[Role.KEPT]],
    )
    table = base.table
    if isinstance(table, FileTable):
        table = FileTable(table.files, replace(table.options, **survey.options), table.named)
    return type(base)(table, roles)


def _title(n_rows: int, schema: Schema) -> str:
    return f"Dataset: {n_rows:,} rows × {schema.n_features:,} features"


def _table_panel(survey: Survey, roles: Sequence[str], notes: Sequence[str]) -> Panel:
    profile, facts = survey.profile, description.files_of(survey.table)
    if profile.n_incomplete:
        gaps = Gaps(profile.n_rows, profile.n_incomplete)
        facts["gaps"] = f"{'' if profile.exact else 'up to '}{gaps}"
    title = f"Table: {profile.n_rows:,} rows × {len(profile.columns):,} columns"
    rows = list(map(_row, profile.columns, roles))
    return Panel(title, facts, _HEADINGS, rows, _bullets(notes), _WORDS)


def _bullets(notes: Sequence[str]) -> list[str]:
    return ["", *(f"- {note}" for note in notes)] if notes else []


def _row(column: ColumnProfile, role: str) -> list[str]:
    name, counts, levels = column.name or "(no name)", column.counts, column.levels
    if not column.counted:
        return [name, column.kind, "", "", role, "not read"]
    many = f">{MOST_LEVELS:,}" if column.read_as is Kind.TEXT else ""
    n_levels = many if levels is None else f"{len(levels):,}"
    return [name, column.kind, f"{counts.n_missing:,}", n_levels, role, _values(column)]


def _values(column: ColumnProfile) -> str:
    """Return a few of a column's values, or their range."""
    counts, kind, levels = column.counts, column.read_as, column.levels
    if kind is Kind.OTHER:
        is_bytes = column.field.kind is Kind.TEXT
        return "bytes" if is_bytes else shorten(str(column.field.type), 3 * _EXAMPLE_LENGTH)
    if not counts.n_present:
        return ""
    if kind is Kind.VECTOR:
        return f"{column.field.width:,} {'sparse ' if column.field.sparse else ''}numbers each"
    if kind is Kind.TEXT or column.date_doubt:
        shown = (levels or [counts.example or ""])[:_EXAMPLES]
        cut = (t if len(t) <= _EXAMPLE_LENGTH else f"{t[:_EXAMPLE_LENGTH]}…" for t in shown)
        quote = repr if column.kind is Kind.TEXT else str
        return ", ".join([*map(quote, cut), *["..."] * (len(levels or shown * 2) > len(shown))])
    if kind in TIMES:
        unit = pa.timestamp if kind is Kind.TIMESTAMP else pa.duration
        ends = times.from_days(np.array([counts.low, counts.high]), unit)
        return " to ".join(times.time_labels(ends).to_pylist())
    if levels and len(levels) <= _EXAMPLES:
        return ", ".join(levels)
    form = ".0f" if column.kind is Kind.INTEGER else ".6g"
    return f"{counts.low:{form}} to {counts.high:{form}}"
