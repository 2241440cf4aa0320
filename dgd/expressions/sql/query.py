"""A query over one table, built from row-wise values.

SQL cannot name a value and use it twice in one SELECT. So a query is a chain of steps, and a named
value is a column of the first step that has all that it needs. No expression is repeated or deep.
"""

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, reduce
from itertools import groupby, islice
from typing import Any

import sqlglot
from sqlglot import exp

from dgd.errors import require
from dgd.expressions.sql.dialects import Dialect

Sql = exp.Expression
Constant = float | str | None

MOST_COLUMNS = 1600  # of a step. PostgreSQL takes 1,664
MOST_CONSTANTS = 500_000  # in all lookups
_MOST_ARMS = 32  # of a CASE, beyond which a join is faster
_MOST_JOINS = 16  # of a step. SQLite takes 63
_MOST_NODES = 64  # of an argument that is not named, and the most terms of one sum
_MOST_NODES_OF_CELL = 10
_ROW = "t"  # what each step calls the one before
_PART = r'"((?:[^"]|"")+)"|`((?:[^`]|``)+)`|([^."`][^.]*)'


@dataclass(frozen=True, eq=False)
class _Join:
    name: str
    rows: Sql
    key: Sql


@dataclass(frozen=True)
class _Value:
    step: int  # 0 for a column of the table
    sql: Sql
    join: _Join | None = None


class Query:
    """Collects values. Only those that the result needs are in its text."""

    def __init__(self, table: str, dialect: Dialect) -> None:
        self.dialect = dialect
        self._table = self._qualified(table)
        # A step must not hide the table.
        self._prefix = "dgd" + "_" * (table.count("_") + 1) if "dgd_" in table.lower() else "dgd_"
        self._values: dict[str, _Value] = {}
        self._names: dict[object, str] = {}
        self._n_joins, self._n_constants = Counter[int](), 0

    def column(self, name: str) -> Sql:
        """Return a column of the table."""
        return self._named(("column", name), _Value(0, exp.column(self._quoted(name), _ROW)))

    def constant(self, value: Constant) -> Sql:
        """Return text, NULL, or a double with all of its digits."""
        if value is None:
            return exp.null()
        if isinstance(value, str):
            return self._text(value)
        if math.isinf(value):
            infinity = _parsed(self.dialect.infinity, self.dialect.name)[0].copy()
            return infinity if value > 0 else exp.Neg(this=infinity)
        digits = repr(float(value)).removesuffix(".0")
        number = exp.Literal(this=digits if "e" in digits else f"{digits}e0", is_string=False)
        if self.dialect.has_decimal_literals:
            return exp.Cast(this=number, to=exp.DataType(this=exp.DataType.Type.DOUBLE))
        return number

    def let(self, sql: Sql) -> Sql:
        """Name a value, so that it is computed once however often it is used."""
        if isinstance(sql, exp.Column) or not self._needs(sql):
            return sql
        return self._named(sql.sql(self.dialect.name), _Value(self._step(sql) + 1, sql))

    def apply(self, template: str, *arguments: Sql | Constant) -> Sql:
        """Fill in a template, which calls its arguments a, b and c, and may use `inf`.

        It may first name values of its own, as in "a + 1 AS n; n * n".
        """
        *definitions, result = _parsed(template, self.dialect.name)
        uses = Counter(c.name for each in (*definitions, result) for c in each.find_all(exp.Column))
        known = {"inf": self.constant(math.inf)} if "inf" in uses else {}
        for name, argument in zip("abc", arguments, strict=False):
            sql = argument if isinstance(argument, Sql) else self.constant(argument)
            known[name] = sql if self._may_repeat(sql, uses[name]) else self.let(sql)

        def filled(node: Sql) -> Sql:
            if not isinstance(node, exp.Column):
                return node
            sql = known[node.name].copy()
            is_operand = isinstance(node.parent, exp.Binary | exp.Unary | exp.Predicate)
            return _operand(sql) if is_operand else sql

        for definition in definitions:
            known[definition.alias] = self.let(definition.this.transform(filled))
        return result.transform(filled)

    def sum(self, terms: Iterable[Sql]) -> Sql:
        """Add up any number of terms. Those of a long sum are added as soon as they are known."""
        terms = sorted(terms, key=self._step) or [self.constant(0)]
        if len(terms) <= _MOST_NODES:
            return reduce(lambda a, b: exp.Add(this=a, expression=b), map(_operand, terms))
        groups = (list(group) for _, group in groupby(terms, self._step))
        parts = [g[at : at + _MOST_NODES] for g in groups for at in range(0, len(g), _MOST_NODES)]
        if len(parts) == len(terms):
            parts = [terms[:_MOST_NODES], terms[_MOST_NODES:]]
        return self.sum([self.let(self.sum(part)) for part in parts])

    def piecewise(self, x: Sql, breaks: Sequence[float], pieces: Sequence[Sql], sign: str) -> Sql:
        """Return by bisection the piece before the first break with `x sign break`, or the last."""
        x = self.let(x)

        def between(low: int, high: int) -> Sql:
            if low == high:
                return pieces[low]
            middle = (low + high) // 2
            test = exp.If(this=self.apply(f"a {sign} b", x, breaks[middle]))
            test.set("true", between(low, middle))
            return exp.Case(ifs=[test], default=between(middle + 1, high))

        is_known = exp.If(this=self.apply("a IS NOT NULL", x), true=between(0, len(breaks)))
        return self.let(exp.Case(ifs=[is_known]))

    def lookup(
        self, key: Sql, rows: Mapping[Constant, Sequence[float]], default: Sequence[Constant]
    ) -> list[Sql]:
        """Return the numbers in the row of each key. `default` is for any other, and for NULL."""
        self.require_room(len(rows) * (len(default) + 1))
        self._n_constants += len(rows) * (len(default) + 1)
        if not rows:
            return list(map(self.constant, default))
        key = self.let(key)
        if len(rows) <= _MOST_ARMS:
            return [self._case(key, rows, j, other) for j, other in enumerate(default)]
        step = self._step(key) + 1
        while self._n_joins[step] == _MOST_JOINS:
            step += 1
        self._n_joins[step] += 1
        name = f"{self._prefix}lookup{self._n_joins.total()}"
        join = _Join(name, self._listed(rows, len(default)), key)
        found = (
            exp.Coalesce(
                this=exp.column(f"column{j + 2}", name), expressions=[self.constant(other)]
            )
            for j, other in enumerate(default)
        )
        return [self._named((join, j), _Value(step, sql, join)) for j, sql in enumerate(found)]

    def require_room(self, n_constants: int) -> None:
        """Raise unless the query has room for so many more constants."""
        if self._n_constants + n_constants > MOST_CONSTANTS:
            raise _too_large(f"list over {MOST_CONSTANTS:,} levels and coefficients")

    def select(self, outputs: Mapping[str, Sql]) -> str:
        """Return the text of the query that gives these columns, with a line for each step."""
        columns = [exp.Alias(this=sql.copy(), alias=self._quoted(n)) for n, sql in outputs.items()]
        result = exp.Select(expressions=columns)
        if self._n_joins and self.dialect.has_row_order:
            number = _Value(1, _parsed("ROW_NUMBER() OVER ()", self.dialect.name)[0])
            # It must come before any join, and none is in the first step.
            result.order_by(self._named("row", number), dialect=self.dialect.name, copy=False)
        selects, lookups = [result], list[tuple[str, Sql]]()
        for step in range(last := max(self._step(result), 1), 0, -1):
            select, joins = self._select(step, self._needs(selects[-1]))
            selects[-1].from_(self._as_row(exp.table_(f"{self._prefix}step{step}")), copy=False)
            selects.append(select)
            lookups += [(join.name, join.rows) for join in joins]
        selects[-1].from_(self._as_row(self._table), copy=False)
        steps = [(f"{self._prefix}step{last - at}", each) for at, each in enumerate(selects[1:])]
        ctes = (
            exp.CTE(this=select, alias=exp.TableAlias(this=exp.to_identifier(name)))
            for name, select in reversed([*steps, *lookups])
        )
        # sqlglot's own layout would indent the line breaks inside of names.
        *lines, end = (each.sql(self.dialect.name, copy=False) for each in (*ctes, result))
        text = "WITH {}\n{}".format(",\n".join(lines), end)
        if (longest := self.dialect.longest) and len(text) > longest:
            raise _too_large(f"have over {longest:,} characters, in {self.dialect.name}")
        return text

    def _select(self, step: int, names: Sequence[str]) -> tuple[exp.Select, list[_Join]]:
        """Return the step that computes or passes on these values, and its joins."""
        if len(names) > MOST_COLUMNS:
            raise _too_large(f"hold over {MOST_COLUMNS:,} values of a row at once")

        def in_table(node: Sql) -> Sql:
            is_value = isinstance(node, exp.Column) and node.table == _ROW
            return self._values[node.name].sql.copy() if is_value else node

        columns, joins = list[Sql](), dict[_Join, None]()
        for name in names:
            value, sql = self._values[name], exp.column(name, _ROW)
            if value.step == step:
                sql = value.sql.copy()  # type: ignore[assignment]
                joins |= {value.join: None} if value.join else {}
            own = sql.transform(in_table) if step == 1 else sql
            columns.append(exp.Alias(this=own, alias=exp.to_identifier(name)))
        select = self._fenced(columns)
        for join in joins:
            match = exp.EQ(this=join.key.copy(), expression=exp.column("column1", join.name))
            select.append("joins", exp.Join(this=exp.table_(join.name), on=match, side="LEFT"))
        return select, list(joins)

    def _fenced(self, columns: list[Any]) -> exp.Select:
        select = _parsed(f"SELECT 1 {self.dialect.fence}", self.dialect.name)[0].copy()
        assert isinstance(select, exp.Select)
        select.set("expressions", columns or select.expressions)
        return select

    def _case(
        self, key: Sql, rows: Mapping[Constant, Sequence[float]], j: int, default: Constant
    ) -> Sql:
        arms = [exp.If(this=self.constant(k), true=self.constant(r[j])) for k, r in rows.items()]
        return exp.Case(this=key.copy(), ifs=arms, default=self.constant(default))

    def _listed(self, rows: Mapping[Constant, Sequence[float]], width: int) -> Sql:
        """Return the SELECT of a lookup's rows. Its columns have the names that SQLite gives."""
        key, *others = names = [f"column{j + 1}" for j in range(width + 1)]
        tuples = [exp.Tuple(expressions=[*map(self.constant, (k, *r))]) for k, r in rows.items()]
        alias = exp.TableAlias(this=exp.to_identifier(_ROW))
        if self.dialect.name != "sqlite":
            alias.set("columns", list(map(exp.to_identifier, names)))
        # SQLite indexes a key only if it has a type, and is a column behind a fence.
        type = "TEXT" if isinstance(next(iter(rows)), str) else "DOUBLE"
        select = self._fenced([exp.cast(exp.column(key), type).as_(key), *map(exp.column, others)])
        return select.from_(exp.Values(expressions=tuples, alias=alias), copy=False)

    def _named(self, identity: object, value: _Value) -> Sql:
        name = self._names.setdefault(identity, f"v{len(self._names) + 1}")
        self._values.setdefault(name, value)
        return exp.column(name, _ROW)

    def _needs(self, sql: Sql) -> list[str]:
        """Return the names of the values in an expression, in the order of their making."""
        names = {each.name for each in sql.find_all(exp.Column) if each.table == _ROW}
        return sorted(names, key=lambda name: int(name[1:]))

    def _step(self, sql: Sql) -> int:
        return max((self._values[name].step for name in self._needs(sql)), default=0)

    def _may_repeat(self, sql: Sql, times: int) -> bool:
        """Tell whether an argument needs no name: if it is small, or merely reads a cell."""
        most = _MOST_NODES if times <= 1 else _MOST_NODES_OF_CELL
        is_small = next(islice(sql.walk(), most, None), None) is None
        return is_small and (times <= 1 or not self._step(sql))

    def _as_row(self, table: exp.Table) -> exp.Table:
        table.set("alias", exp.TableAlias(this=exp.to_identifier(_ROW)))
        return table

    def _text(self, text: str) -> Sql:
        if "\0" in text:
            raise ValueError(f"SQL cannot hold the character NUL, which is in {text!r}.")
        if (mark := self.dialect.variable) and (at := text.find(mark) + 1):
            return exp.Anonymous(
                this="CONCAT", expressions=[self._text(text[:at]), self._text(text[at:])]
            )
        return exp.Literal.string(text)

    def _quoted(self, name: str) -> exp.Identifier:
        for mark in "\0", *self.dialect.not_in_names:
            if mark in name:
                raise ValueError(
                    f"A name in {self.dialect.name} cannot hold {mark!r}, as {name!r} does. "
                    "Rename it."
                )
        return exp.Identifier(this=name, quoted=True)

    def _qualified(self, table: str) -> exp.Table:
        pattern = rf"(?:{_PART})(?:\.(?:{_PART})){{0,2}}"
        wanted = 'a name such as trips, sales.trips or sales."trips.2026"'
        require(isinstance(table, str) and re.fullmatch(pattern, table), "table", wanted, table)
        names = (
            double.replace('""', '"') or back.replace("``", "`") or bare
            for double, back, bare in re.findall(rf"(?:{_PART})(?:\.|\Z)", table)
        )
        parts = [*map(self._quoted, names)][::-1]
        return exp.Table(**dict(zip(("this", "db", "catalog"), parts, strict=False)))


@lru_cache(256)
def _parsed(template: str, dialect: str) -> list[Sql]:
    return [each for each in sqlglot.parse(template, dialect) if isinstance(each, Sql)]


def _operand(sql: Sql) -> Sql:
    return exp.Paren(this=sql) if isinstance(sql, exp.Binary | exp.Neg | exp.Not) else sql


def _too_large(need: str) -> ValueError:
    return ValueError(
        f"The model is too large for SQL: its query would {need}. Use fewer terms, pool rare "
        "levels with C(column, min_count=), or use write_predictions."
    )
