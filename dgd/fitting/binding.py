"""Bind a formula to a dataset: find its columns, and tell which of its variables have levels."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from dgd.data import matching, picking
from dgd.data.arguments import as_dataset
from dgd.data.clocks import with_clocks, zone_of
from dgd.data.dataset import Dataset, listed
from dgd.data.named import Named, locate, names_in
from dgd.data.opening import open_dataset
from dgd.design.bases import Polynomial, Spline
from dgd.design.factors import Factor, label_filled
from dgd.design.frame import Inputs, ModelFrame
from dgd.design.variables import FUNCTIONS, Number, Variable, is_call
from dgd.errors import DataError
from dgd.expressions.formula import Formula, fault, parse_formula, pointing
from dgd.expressions.functions import FILL, OF_TIMES
from dgd.expressions.tree import (
    Column,
    Comparison,
    IsNull,
    Literal,
    Node,
    children,
    columns_in,
    spelt,
    walk,
)
from dgd.fitting.model import Specification
from dgd.formats.libraries import column_names, is_frame, is_query
from dgd.formats.tables.queries import collected
from dgd.rows import Schema
from dgd.rows.schema import plain_name, positions
from dgd.rows.views import parts_of
from dgd.values.fields import TIMES, Kind


def table_for(text: str, X: Any, y: Any, sample_weight: Any) -> Dataset:
    """Do what `as_dataset` does, but leave it to a formula which of a frame's columns are used."""
    if not (is_query(X) or (is_frame(X) and column_names(X))):
        return as_dataset(X, y, sample_weight)
    if isinstance(y, str | None) and isinstance(sample_weight, str | None):
        return open_dataset(X, target=y, weight=sample_weight).as_given()
    X = collected(X) if is_query(X) else X
    columns = _Columns(text, open_dataset(X), has_y=y is not None and not isinstance(y, str))
    if isinstance(y, str | None) and (names := columns.targets or listed(y)):
        y = X[names if len(names) > 1 else names[0]]
    weight = X[sample_weight] if isinstance(sample_weight, str) else sample_weight
    return as_dataset(X, y, weight, like=columns.wanted())


def bind(text: str, specification: Specification, data: Dataset) -> tuple[Specification, Dataset]:
    """Return the specification with its formula, and the view that has the formula's columns."""
    columns = _Columns(text, data)
    columns.penalised = specification.keeps_every_level
    formula, wanted = columns.formula, columns.wanted()
    variables = {node: columns.variable(node) for term in formula.terms for node in term}
    number = dict(zip(variables, range(len(variables)), strict=True))
    response = [columns.checked(Number(spelt(node))) for node in formula.response]
    plain = all(isinstance(node, Column) for node in formula.response)
    frame = ModelFrame(
        text,
        inputs := columns.inputs(variables.values()),
        [] if plain else response,
        list(variables.values()),
        [[number[node] for node in term] for term in formula.terms],
        formula.intercept and specification.fit_intercept,
        specification.keeps_every_level,
    )
    frame.require_few_terms()
    data = picking.reopened(data, wanted, inputs)
    data = matching.reordered(picking.picked(data, wanted), wanted, specification.name)
    specification = replace(specification, formula=frame, fit_intercept=frame.intercept)
    return specification, with_clocks(
        data, inputs.clocks, {n: inputs.zones[n] for n in inputs.clocks if n in inputs.zones}
    )


class _Columns:
    """A formula, and the columns that it names."""

    penalised = False

    def __init__(self, text: str, data: Dataset, has_y: bool = False) -> None:
        """`has_y` says that the response comes from elsewhere."""
        self._text, self._source = text, data.unread
        self._known, self._fields = names_in(self._source), parts_of(self._source)[0].fields()
        self._plain_names = set(map(plain_name, self._known))
        self.formula = formula = parse_formula(text, FUNCTIONS, self._others, self._entries)
        _require_fittable(formula)
        self._right = [node for term in formula.terms for node in term]
        right, left = columns_in(*self._right), columns_in(*formula.response)
        schema = data.schema
        # A y that was given beside X has whatever name the formula calls it by.
        nameless = schema.n_targets and not (
            schema.target_names and parts_of(self._source)[0].roles
        )
        given = [n for n in left if has_y or (nameless and plain_name(n) not in self._plain_names)]
        given = [name for name in given if name not in right]
        self._named = self._located([name for name in (*right, *left) if name not in given])
        self.features = list(dict.fromkeys(self._named[name].name for name in right))
        own = dict.fromkeys(self._named[n].name if n in self._named else n for n in left)
        self.targets = [name for name in own if name not in self.features]
        bare = (node.name for node in formula.response if isinstance(node, Column))
        again = [
            name for name in bare if name in self._named and self._named[name].name in self.features
        ]
        if again or (left and not self.targets):
            raise fault(text, (again or left)[0], "the response cannot stand on the right as well")
        if not left and schema.target_names and set(schema.target_names) & set(self.features):
            raise fault(text, schema.target_names[0], "the target cannot stand on the right")
        calls = (n for node in (*self._right, *formula.response) for n in walk(node))
        self._times = {(self._time(call), call.name) for call in calls if is_call(call, *OF_TIMES)}  # type: ignore[union-attr]

    def wanted(self) -> Schema:
        """Return the columns as a model of this formula would have them."""
        labelled = {self._name(n) for n, named in self._named.items() if self._holds_labels(named)}
        for node in self._right:
            inner = node.arguments[0] if is_call(node, "C") else node  # type: ignore[union-attr]
            column = inner.arguments[0] if label_filled(inner) else inner  # type: ignore[union-attr]
            if isinstance(column, Column) and (column is not node or self._has_levels(column)):
                labelled.add(self._name(column.name))
        timed, features = {name for name, _ in self._times}, self.features
        kinds = {named.name: named.kind for named in self._named.values()}
        types = {
            j: kinds[name].value if kinds[name] in TIMES else Kind.TIMESTAMP.value
            for j, name in enumerate(features)
            if name in timed or kinds[name] in TIMES
        }
        text = {name for name in timed if kinds[name] is Kind.TEXT}
        levels = {j: () for j, name in enumerate(features) if name in labelled - text}
        targets = tuple(self.targets) or None
        n_targets = len(self.targets) or self._source.schema.n_targets
        return Schema(
            len(features),
            tuple(features),
            n_targets=n_targets,
            target_names=targets,
            levels=levels,
            types=types,
        )

    def inputs(self, variables: Iterable[Variable]) -> Inputs:
        required = set[str]()
        for each in variables:
            gaps_are_a_level = isinstance(each, Factor) and each.keeps_gaps
            required.update(() if gaps_are_a_level else _required(each.argument))
        required.update(name for node in self.formula.response for name in _required(node))
        required = {self._name(name) for name in required}
        optional = [name for name in (*self.features, *self.targets) if name not in required]
        wanted = self.wanted()
        stamps = [
            wanted.name(j) for j, type in (wanted.types or {}).items() if type == Kind.TIMESTAMP
        ]
        clocks = [name for name in stamps if any(n == name and f != "days" for n, f in self._times)]
        zones = {name: zone for name in stamps if (zone := zone_of(self._source, name))}
        return Inputs(self.features, self.targets, optional, clocks, zones)

    def variable(self, node: Node) -> Variable:
        source = spelt(node)
        if is_call(node, "bs"):
            return self.checked(Spline(source))
        if is_call(node, "poly"):
            return self.checked(Polynomial(source, self.penalised))
        levelled = is_call(node, "C", "cut") or label_filled(node) or self._has_levels(node)
        return self.checked(Factor(source) if levelled else Number(source))

    def checked(self, variable: Any) -> Any:
        """Return the variable, or raise what is wrong with it."""
        try:
            variable.check()
            for node in walk(variable.argument):
                self._require_numbers(node)
        except ValueError as error:
            raise fault(self._text, variable.source, str(error)) from None
        return variable

    def _require_numbers(self, node: Node) -> None:
        if label_filled(node):
            raise ValueError(f"{spelt(node)} is no number, so it must be a term of its own")
        if isinstance(node, Comparison):
            for column, text in (node.left, node.right), (node.right, node.left):
                is_text = isinstance(text, Literal) and isinstance(text.value, str)
                if is_text and not self._holds_labels(self._named.get(column.name)):  # type: ignore[union-attr]
                    raise ValueError(f"{spelt(column)} holds no text to compare with {spelt(text)}")

    def _time(self, call: Any) -> str:
        """Return the column of a function of times, or raise if it has none."""
        name = call.arguments[0].name
        named, kinds = self._named.get(name), TIMES if call.name == "days" else [Kind.TIMESTAMP]
        if named is None or named.name not in self.features:
            raise fault(self._text, spelt(call), f"{call.name} can stand only on the right")
        if not (named.kind in kinds or (named.is_text and named.carried)):
            found = "labels" if named.categorical else f"{named.kind} values"
            message = f"{spelt(call)} needs timestamps, but {name!r} holds {found}."
            raise DataError(pointing(self._text, spelt(call), message))
        return named.name

    def _name(self, name: str) -> str:
        return self._named[name].name if name in self._named else name

    def _holds_labels(self, named: Named | None) -> bool:
        """Tell whether a column is declared or is text. Numbers with faults, such as $12, are not."""
        if named is None or named.categorical:
            return True
        field = self._fields[named.name] if named.carried else None
        return named.kind is Kind.TEXT and not (
            field and field.kind is Kind.TEXT and not field.holds_labels
        )

    def _has_levels(self, node: Node) -> bool:
        if not isinstance(node, Column):
            return False
        named = self._named[node.name]
        is_time = any(name == named.name for name, _ in self._times) and not named.categorical
        return (self._holds_labels(named) and not is_time) or named.kind is Kind.BOOLEAN

    def _located(self, names: Sequence[str]) -> dict[str, Named]:
        for name in (each for each in names if plain_name(each) not in self._plain_names):
            try:
                positions([name], self._known, "the data")
            except DataError as error:
                raise DataError(pointing(self._text, name, str(error))) from None
        return locate(self._source, names)[1]

    def _others(self, response: list[str]) -> list[str]:
        taken = set(map(plain_name, response))
        return [name for name in self._source.schema.feature_names if plain_name(name) not in taken]

    def _entries(self, name: str) -> list[str]:
        """Return the features that a column of vectors has, or else the name."""
        features = (
            self._source.schema.feature_names
            if f"{name}[0]".casefold() in self._plain_names
            else []
        )
        return [each for each in features if each.casefold().startswith(f"{name}[".casefold())] or [
            name
        ]


def _required(node: Node) -> Iterator[str]:
    """Yield the columns in which a gap leaves an expression without a value."""
    if isinstance(node, Column):
        yield node.name
    elif not isinstance(node, IsNull):
        for child in children(node)[is_call(node, FILL) :]:
            yield from _required(child)


def _require_fittable(formula: Formula) -> None:
    unfitted = [
        (formula.offsets, "offset", "an offset"),
        (formula.absorbed, "|", "absorbed effects. Write them as terms, as in + C(firm)"),
        (formula.instruments or formula.endogenous, "[", "instruments"),
    ]
    for part, mark, what in unfitted:
        if part:
            raise ValueError(
                pointing(formula.text, mark, f"This version of dgd cannot fit {what}.")
            )
    if not formula.terms:
        raise fault(formula.text, len(formula.text), "it needs a term besides the intercept")
