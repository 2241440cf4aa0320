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
    means = [query.apply(model.family.sql_mean, margin) for margin in margins]
    if classes := model.design.classes:
        labels = (_literal(query, label) for label in classes.labels.tolist())
        likelier = query.apply("CASE WHEN a <= 0 THEN b WHEN a > 0 THEN c END", *margins, *labels)
        return {"prediction": likelier, "probability": means[0]}
    if len(means) == 1:
        return {"prediction": means[0]}
    targets = model.variables.target_names or range(len(means))
    return {f"prediction_{target}": mean for target, mean in zip(targets, means, strict=True)}


def _literal(query: Query, label: Any) -> Sql:
    """Return a class's label in its own type."""
    if isinstance(label, bool):
        return exp.Boolean(this=label)
    if isinstance(label, int):
        return exp.Literal.number(label)
    return query.constant(label if isinstance(label, float | str) else label_of(label))
