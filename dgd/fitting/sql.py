"""A fitted model as a SQL query."""

from collections.abc import Sequence
from typing import Any

from sqlglot import exp

from dgd.data.dataset import listed
from dgd.design.sql import Margins
from dgd.errors import DataError, listing, require
from dgd.expressions.sql.columns import Columns
from dgd.expressions.sql.dialects import DIALECTS
from dgd.expressions.sql.query import Query, Sql
from dgd.fitting.model import FittedModel
from dgd.fitting.predict import allowed_faults
from dgd.values.labels import label_of

MOST_FEATURES = 10_000
_FIRST_IF_AHEAD = "CASE WHEN a >= 0 THEN b WHEN a < 0 THEN c END"


def select(model: FittedModel, table: str, dialect: str, keep: Sequence[str], unknown: str) -> str:
    """Return the query that gives `keep` and the model's outputs, for each row of a table."""
    require(dialect in list(DIALECTS), "dialect", f"one of {', '.join(DIALECTS)}", dialect)
    allowed_faults(unknown)
    _require_statable(model)
    query, formula = Query(table, DIALECTS[dialect]), model.design.formula
    names = listed(keep) or []
    require(all(isinstance(name, str) and name for name in names), "keep", "column names", keep)
    kept = {name: query.column(name) for name in names}
    zones = formula.inputs.zones if formula else {}
    columns = Columns(query, model.columns, zones, model.fill_values)
    outputs = _outputs(model, query, [*map(Margins(model.design, columns, unknown), model.theta)])
    if taken := [name for name in kept if name in outputs]:
        raise DataError(
            f"The output has a column {listing(taken)} of its own, so it cannot be kept."
        )
    return query.select(kept | outputs)


def _require_statable(model: FittedModel) -> None:
    columns = model.columns
    if columns.transforms.steps:
        raise ValueError(
            f"The model was fitted on rows that went through {columns.transforms}, which it has "
            "not saved, so SQL cannot repeat that. Write the transform in a formula instead."
        )
    if columns.n_features > MOST_FEATURES:
        raise ValueError(
            f"The model is too large for SQL: it reads {columns.n_features:,} features, and the "
            f"limit is {MOST_FEATURES:,}. Use write_predictions."
        )


def _outputs(model: FittedModel, query: Query, margins: Sequence[Sql]) -> dict[str, Sql]:
    if model.family.n_margins > 1:
        return _softmax(model, query, margins)
    means = [query.apply(model.family.sql_mean, margin) for margin in margins]
    if classes := model.design.classes:
        labels = (_literal(query, label) for label in classes.labels.tolist())
        likelier = query.apply("CASE WHEN a <= 0 THEN b WHEN a > 0 THEN c END", *margins, *labels)
        return {"prediction": likelier, "probability": means[0]}
    if len(means) == 1:
        return {"prediction": means[0]}
    return {f"prediction_{name}": m for name, m in zip(model.margin_names, means, strict=True)}


def _softmax(model: FittedModel, query: Query, margins: Sequence[Sql]) -> dict[str, Sql]:
    """Return the likeliest class, which is the first of equals, and each class's probability."""
    assert model.design.classes
    labels = (_literal(query, label) for label in model.design.classes.labels.tolist())
    best = list(zip(margins := list(map(query.let, margins)), labels, strict=True))
    while len(best) > 1:  # in rounds, so that the query is not deep
        pairs = zip(best[::2], best[1::2], strict=False)
        best = [*(_likelier(query, *pair) for pair in pairs), *best[len(best) // 2 * 2 :]]
    ((top, label),) = best
    power = "CASE WHEN a - b < -700 THEN 0 ELSE EXP(a - b) END"  # some databases raise below
    powers = [query.let(query.apply(power, margin, top)) for margin in margins]
    total = query.let(query.sum(powers))
    names = (f"probability_{name}" for name in model.margin_names)
    shares = (query.apply("a / b", each, total) for each in powers)
    return {"prediction": label, **dict(zip(names, shares, strict=True))}


def _likelier(query: Query, first: tuple[Sql, Sql], second: tuple[Sql, Sql]) -> tuple[Sql, Sql]:
    """Return the margin and the label of the likelier of two classes."""
    lead, choice = query.apply("a - b", first[0], second[0]), _FIRST_IF_AHEAD
    margin, label = (query.apply(choice, lead, *pair) for pair in zip(first, second, strict=True))
    return query.let(margin), query.let(label)


def _literal(query: Query, label: Any) -> Sql:
    """Return a class's label in its own type."""
    if isinstance(label, bool):
        return exp.Boolean(this=label)
    if isinstance(label, int):
        return exp.Literal.number(label)
    return query.constant(label if isinstance(label, float | str) else label_of(label))
