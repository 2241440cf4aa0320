"""Bind a formula to a dataset: find its columns, and tell which of its variables have levels."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

from dgd.data import matching, picking
from dgd.data.arguments import as_dataset, as_frame
from dgd.data.clocks import zone_of
from dgd.data.dataset import Dataset
from dgd.data.named import Named, locate, names_in
from dgd.data.opening import open_dataset
from dgd.design.bases import Polynomial, Spline
from dgd.design.factors import Factor, label_filled
from dgd.design.frame import Inputs, ModelFrame
from dgd.design.variables import FUNCTIONS, Learned, Number, Variable
from dgd.errors import DataError
from dgd.expressions.formula import Formula, fault, parse_formula, pointing
from dgd.expressions.functions import FILL, OF_TIMES
from dgd.expressions.tree import (
    Call,
    Column,
    Comparison,
    IsNull,
    Node,
    children,
    columns_in,
    inside,
    is_call,
    spelt,
    text_of,
    walk,
)
from dgd.fitting.arguments import are_names, names_resolved
from dgd.fitting.id_columns import with_effect_ids
from dgd.fitting.model import Specification
from dgd.formats.libraries import column_names, is_frame, is_query
from dgd.formats.tables.queries import collected
from dgd.rows import Schema
from dgd.rows.schema import plain_name, positions
from dgd.rows.views import parts_of
from dgd.values.fields import NUMBERS, TIMES, Kind


def table_for(text: str, X: Any, y: Any, sample_weight: Any, offset: Any) -> Dataset:
    """Do what `as_dataset` does, but leave it to a formula which of a frame's columns are used."""
    X = as_frame(X)
    if not (is_query(X) or (is_frame(X) and column_names(X))):
        return as_dataset(X, y, sample_weight, offset=offset)
    if are_names(y, sample_weight, offset):
        return open_dataset(X, target=y, weight=sample_weight, offset=offset).as_given()
    X, has_y = collected(X) if is_query(X) else X, not isinstance(y, str | None)
    columns = _Columns(text, open_dataset(X), has_y)
    wanted = columns.wanted()
    y = None if columns.targets and not has_y else y  # the formula's response comes first
    X, y, weight = names_resolved(X, y, sample_weight, offset, wanted)
    return as_dataset(X, y, weight, wanted, offset, columns.ids)


def bind(text: str, specification: Specification, data: Dataset) -> tuple[Specification, Dataset]:
    """Return the specification with its formula, and the view that has the formula's columns."""
    columns, penalised = _Columns(text, data), specification.keeps_every_level
    formula, wanted = columns.formula, columns.wanted()
    variables = {node: columns.variable(node, penalised) for node in columns.variables}
    number = dict(zip(variables, range(len(variables)), strict=True))
    response = [columns.checked(Number(spelt(node))) for node in formula.response]
    offsets = [columns.checked(Number(spelt(node))) for node in formula.offsets]
    absorbed = [list(map(columns.effect, each)) for each in columns.absorbed]
    computed = [v for each in absorbed for v in each if not isinstance(v.argument, Column)]
    frame = ModelFrame(
        text,
        inputs := columns.inputs(wanted, [*variables.values(), *response, *offsets, *computed]),
        [] if all(isinstance(node, Column) for node in formula.response) else response,
        offsets,
        list(variables.values()),
        [[number[node] for node in term] for term in columns.products],
        bool(absorbed) or (formula.intercept and specification.fit_intercept),
        penalised,
        absorbed=absorbed,
        n_endogenous=len(formula.endogenous),
        n_instruments=len(formula.instruments),
    )
    frame.require_few_terms()
    data = with_effect_ids(picking.reopened(data, wanted, inputs), inputs.ids)
    data = picking.picked(data, wanted)
    data = picking.with_clocks(matching.reordered(data, wanted, specification.name), inputs)
    return replace(specification, formula=frame, fit_intercept=frame.fits_intercept), data


class _Columns:
    """A formula, and the columns that it names."""

    def __init__(self, text: str, data: Dataset, has_y: bool = False) -> None:
        """`has_y` says that the response is not among the data's columns."""
        self._text, self._source, schema = text, data.unread, data.schema
        base, self._known = parts_of(self._source)[0], names_in(self._source)
        self._fields, self._plain_names = base.fields(), set(map(plain_name, self._known))
        self._exact = set(self._known)
        self.formula = formula = parse_formula(text, FUNCTIONS, self._others, self._entries)
        _require_fittable(formula)
        self.products = [*formula.terms, *formula.endogenous, *formula.instruments]
        self.variables = list(dict.fromkeys(node for term in self.products for node in term))
        self.absorbed = [list(map(_without_c, each)) for each in formula.absorbed]
        effects = list(dict.fromkeys(node for each in self.absorbed for node in each))
        computed = [node for node in effects if not isinstance(node, Column)]
        self.ids = [self._spelling(node.name) for node in effects if isinstance(node, Column)]
        right = _columns_of([*self.variables, *formula.offsets, *computed])
        # Tiles need a feature. Without any term an id stands in, which nothing computes with.
        self._stand_ins = [] if right else [self._cheapest_id()]
        right, left = [*right, *self._stand_ins], _columns_of(formula.response)
        # A y that was given beside X has whatever name the formula calls it by.
        nameless = schema.n_targets and not (schema.target_names and base.roles)
        given = {n for n in left if has_y or (nameless and plain_name(n) not in self._plain_names)}
        names = [*right, *(name for name in left if name not in given)]
        found = locate(self._source, list(map(self._spelling, names)))[1]
        if text_columns := [name for name in base.undeclared_text() if name in found]:
            found |= locate(base, text_columns)[1]  # which a view of numbers would not show
        self._named = {name: found[self._spelling(name)] for name in names}
        self.features = list(dict.fromkeys(map(self._name, right)))
        on_the_right = set(self.features)
        self.targets = list(
            dict.fromkeys(n for n in map(self._name, left) if n not in on_the_right)
        )
        whole = [node.name for node in formula.response if isinstance(node, Column)]
        whole = whole if self.targets else left or list(schema.target_names or ())
        if again := [name for name in whole if self._name(name) in on_the_right]:
            raise fault(text, again[0], f"the response {again[0]!r} cannot stand on the right too")
        trees = *self.variables, *formula.offsets, *formula.response, *computed
        nodes = (each for node in trees for each in walk(node))
        calls = [each for each in nodes if is_call(each, *OF_TIMES)]
        self._timed = set(map(self._time, calls))
        self._clocks = {self._time(call) for call in calls if call.name != "days"}

    def wanted(self) -> Schema:
        """Return the columns as a model of this formula would have them."""
        labelled = {named.name for named in self._named.values() if self._holds_labels(named)}
        for node in self.variables:
            inner = inside(node, "C")
            column = inner if label_filled(inner) is None else inside(inner, FILL)
            if isinstance(column, Column) and (column is not node or self._has_levels(column)):
                labelled.add(self._name(column.name))
        kinds = {named.name: named.kind for named in self._named.values()}
        labelled |= {name for name in self._stand_ins if kinds[name] is Kind.TEXT}
        dates = {name for name in self._timed if kinds[name] is Kind.TEXT}
        kinds |= dict.fromkeys(dates, Kind.TIMESTAMP)
        features = list(enumerate(self.features))
        return Schema(
            len(features),
            tuple(self.features),
            n_targets=len(self.targets) or self._source.schema.n_targets,
            target_names=tuple(self.targets) or None,
            levels={j: () for j, name in features if name in labelled and name not in dates},
            types={j: kinds[name].value for j, name in features if kinds[name] in TIMES},
        )

    def inputs(self, wanted: Schema, variables: Iterable[Variable]) -> Inputs:
        strict = (v for v in variables if not (isinstance(v, Factor) and v.keeps_gaps))
        required = {self._name(name) for each in strict for name in _required(each.argument)}
        optional = [name for name in (*self.features, *self.targets) if name not in required]
        stamps = [n for j, n in enumerate(self.features) if wanted.type_of(j) == Kind.TIMESTAMP]
        zones = {name: zone for name in stamps if (zone := zone_of(self._source, name))}
        clocks = [name for name in stamps if name in self._clocks]
        return Inputs(self.features, self.targets, optional, clocks, zones, self.ids)

    def variable(self, node: Node, penalised: bool) -> Variable:
        source = spelt(node)
        if is_call(node, Spline.function):
            return self.checked(Spline(source))
        if is_call(node, Polynomial.function):
            return self.checked(Polynomial(source, unit_variance=penalised))
        declared = is_call(node, "C", "cut") or label_filled(node) is not None
        return self.checked(
            Factor(source) if declared or self._has_levels(node) else Number(source)
        )

    def effect(self, node: Node) -> Number:
        if any(is_call(each, FILL) for each in walk(node)):
            raise fault(self._text, spelt(node), "fill cannot stand in an absorbed effect")
        return self.checked(Number(spelt(node)))

    def checked(self, variable: Learned) -> Learned:
        """Return the variable, or raise what is wrong with it."""
        assert isinstance(variable, Variable)
        try:
            variable.check()
            for node in walk(variable.argument):
                self._require_numbers(node)
        except ValueError as error:
            raise fault(self._text, variable.source, str(error)) from None
        return variable

    def _cheapest_id(self) -> str:
        """Return a column of ids that can be read as numbers, which have no limit on levels."""
        found = locate(self._source, self.ids)[1]
        numbers = (n for n, each in found.items() if each.kind in NUMBERS and not each.categorical)
        return next(numbers, self.ids[-1])

    def _require_numbers(self, node: Node) -> None:
        if label_filled(node) is not None:
            raise ValueError(f"{spelt(node)} is no number, so it must be a term of its own")
        if isinstance(node, Comparison) and {text_of(node.left), text_of(node.right)} != {None}:
            (name,) = columns_in(node)
            if name in self._named and not self._holds_labels(self._named[name]):
                raise ValueError(f"in {spelt(node)}, {name!r} holds no text to compare")

    def _time(self, call: Call) -> str:
        """Return the column of a function of times, or raise if it has none."""
        (name,), counts_days = columns_in(call), call.name == "days"
        named = self._named.get(name)
        if named is None or not (counts_days or named.name in self.features):
            raise fault(self._text, spelt(call), f"{call.name} can stand only on the right")
        kinds = TIMES if counts_days else [Kind.TIMESTAMP]
        if not (named.kind in kinds or (named.kind is Kind.TEXT and named.carried)):
            found = "labels" if named.categorical else f"{named.kind} values"
            message = f"{spelt(call)} needs timestamps, but {name!r} holds {found}."
            raise DataError(pointing(self._text, spelt(call), message))
        return named.name

    def _name(self, name: str) -> str:
        return self._named[name].name if name in self._named else name

    def _holds_labels(self, named: Named) -> bool:
        """Tell whether a column is declared or is text, and not numbers with faults such as $12."""
        field = self._fields[named.name] if named.carried else None
        faulty = field and field.kind is Kind.TEXT and not field.holds_labels
        return named.categorical or (named.kind is Kind.TEXT and not faulty)

    def _has_levels(self, node: Node) -> bool:
        if not isinstance(node, Column):
            return False
        named = self._named[node.name]
        if named.name in self._timed and named.kind is Kind.TEXT:
            return False
        return self._holds_labels(named) or named.kind is Kind.BOOLEAN

    def _spelling(self, name: str) -> str:
        """Return a name as the data has it, or raise with the nearest."""
        try:
            return (
                name
                if name in self._exact
                else self._known[positions([name], self._known, "the data")[0]]
            )
        except DataError as error:
            raise DataError(pointing(self._text, name, str(error))) from None

    def _others(self, response: list[str]) -> list[str]:
        """Return what `.` stands for: the features that the formula gives no other role."""
        formula = parse_formula(self._text, FUNCTIONS)
        others = (*formula.absorbed, *formula.endogenous, *formula.instruments)
        taken = set(map(plain_name, [*response, *columns_in(*chain.from_iterable(others))]))
        return [name for name in self._source.schema.feature_names if plain_name(name) not in taken]

    def _entries(self, name: str) -> Sequence[str]:
        """Return the features that a column of vectors has, or else the column."""
        if (start := f"{plain_name(name)}[") + "0]" not in self._plain_names:
            return [self._spelling(name)]
        return [each for each in self._known if plain_name(each).startswith(start)]


def _columns_of(variables: Iterable[Node]) -> list[str]:
    """Return the names of the columns, without any that stand among a function's options."""
    return columns_in(*(inside(inside(node, *FUNCTIONS), "cut") for node in variables))


def _required(node: Node) -> Iterator[str]:
    """Yield the columns in which a gap leaves an expression without a value."""
    if isinstance(node, Column):
        yield node.name
    elif not isinstance(node, IsNull):
        for child in children(node)[is_call(node, FILL) :]:
            yield from _required(child)


def _without_c(node: Node) -> Node:
    """Return what a plain `C` holds, as an absorbed effect has levels anyway."""
    return node.arguments[0] if is_call(node, "C") and len(children(node)) == 1 else node


def _require_fittable(formula: Formula) -> None:
    text, others = formula.text, set(map(frozenset, (*formula.terms, *formula.instruments)))
    if bool(formula.endogenous) != bool(formula.instruments):
        raise fault(text, "[", "there are too few instruments. Write [endogenous ~ instruments]")
    for term in formula.endogenous:
        if frozenset(term) in others:
            raise fault(text, spelt(term[0]), "an endogenous term can stand only left in [d ~ z]")
    if not (formula.terms or formula.endogenous or formula.absorbed):
        raise fault(text, len(text), "it needs a term besides the intercept")
