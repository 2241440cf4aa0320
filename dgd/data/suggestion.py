"""The roles and options with which a profiled table can be fitted, and the reasons for them."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any

from dgd.data.profile import ColumnProfile
from dgd.data.survey import Survey
from dgd.errors import listing
from dgd.formats.tables.table import find_columns
from dgd.formats.tables.uses import MOST_DENSE
from dgd.rows.roles import Roles
from dgd.rows.schema import plain_name, whole_columns
from dgd.values.fields import NUMBERS, TIMES, Kind

_TARGETS = "target", "y", "label", "class"
_ID = re.compile(r"(?i:(.*[\W_])?id|id[\W_].*|unnamed: \d+|row_?names?)|.*[a-z](Id|ID)", re.DOTALL)
FILLER = "missing"


class Role(StrEnum):
    FEATURE = "feature"
    CATEGORICAL = "categorical"
    TARGET = "target"
    WEIGHT = "weight"
    KEPT = "kept"
    UNUSED = "unused"


@dataclass
class Suggestion:
    """How to open and fit a table. Unless it `can_fit`, its `notes` say why there is no way."""

    roles: Roles = field(default_factory=Roles)
    by_column: list[Role] = field(default_factory=list)
    read_options: dict[str, Any] = field(default_factory=dict)  # besides those that were given
    dropna: bool = False
    fill_means: bool = False
    fill_labels: dict[str, str] = field(default_factory=dict)
    classifies: bool = False
    can_fit: bool = True
    notes: list[str] = field(default_factory=list)

    def python(self) -> str:
        """Return the call that opens the table so."""
        roles, target = self.roles, self.roles.target or ()
        arguments = {
            "target": target[0] if len(target) == 1 else list(target),
            "features": list(roles.features or ()),
            "categorical": list(roles.categorical),
            "weight": roles.weight,
            "keep": list(roles.keep),
            "read_options": self.read_options,
        }
        given = "".join(f", {name}={value!r}" for name, value in arguments.items() if value)
        views = [f".fillna({self.fill_labels!r})"] * bool(self.fill_labels)
        views += [".fillna('mean')"] * self.fill_means + [".dropna()"] * self.dropna
        return f"dgd.open_dataset(source{given}){''.join(views)}"


def is_category(column: ColumnProfile) -> bool:
    """Tell whether a column is declared to hold labels, or is text that has few for its rows."""
    if column.read_as is not Kind.TEXT or column.has_long_integers:
        return False
    n_levels, n_rows = len(column.levels or ()), column.counts.n_present
    return column.labelled or (1 < n_levels < n_rows and n_levels**2 <= 4 * n_rows)


def roles_as_given(survey: Survey, given: Roles) -> list[Role | None]:
    """Return the role that the user named for each column, and None where that is left open."""
    names = survey.own_names
    roles: list[Role | None] = [None if given.features is None else Role.UNUSED] * len(names)
    named = (
        (Role.KEPT, given.keep),
        (Role.FEATURE, whole_columns(given.features or (), names)),
        (Role.WEIGHT, [given.weight] if given.weight else []),
        (Role.CATEGORICAL, given.categorical),
        (Role.TARGET, given.target or ()),
    )
    for role, own in named:
        for j in find_columns(own, names, survey.table):
            roles[j] = role
    return roles


def suggest(survey: Survey, given: Roles) -> Suggestion:
    """Complete the roles that were `given`, so that a fit runs on as many columns as make sense."""
    return _Advice(survey, given).suggestion()


class _Advice:
    def __init__(self, survey: Survey, given: Roles) -> None:
        self._survey, self._given = survey, given
        self._columns, self._n_rows = survey.profile.columns, survey.profile.n_rows
        self._names, self._counts = survey.own_names, Counter(map(str.strip, survey.own_names))
        self._uneven = getattr(survey.table, "uneven", {})
        self._wide = any(c.field.sparse and c.field.width > MOST_DENSE for c in self._columns)
        self._result = Suggestion(read_options=survey.options)
        self._reasons: dict[str, list[str]] = {}
        self._fixed = roles_as_given(survey, given)
        self._roles = self._result.by_column = list(map(self._role, range(len(self._columns))))

    def suggestion(self) -> Suggestion:
        result = self._result
        if self._given.target is None and len(self._columns) > 1:
            self._choose_target()
        if not (fault := self._obstacle()):
            self._treat_gaps()
            fault = self._obstacle()
        result.can_fit, result.roles = not fault, self._arguments()
        reasons = (
            f"{listing(dict.fromkeys(names))}: {reason}" for reason, names in self._reasons.items()
        )
        result.notes[:0] = [*self._about_reading(), *reasons]
        result.notes += [fault] if fault else []
        return result

    def _with(self, *roles: Role) -> list[int]:
        return [j for j, role in enumerate(self._roles) if role in roles]

    def _because(self, j: int, role: Role, reason: str) -> Role:
        self._reasons.setdefault(reason, []).append(self._columns[j].name or f"(column {j})")
        return role

    def _role(self, j: int) -> Role:
        column, name, fixed = self._columns[j], self._names[j], self._fixed[j]
        if fixed not in (None, Role.FEATURE):
            return fixed
        if not name:
            return self._because(j, Role.UNUSED, "left out for having no name, as a row index.")
        if self._counts[name.strip()] > 1 or not name.strip() or "\0" in name:
            reason = "left out by features, as a name must tell a column from the others."
            return self._because(j, Role.UNUSED, reason)
        if name in self._uneven:
            reason = f"left out by features, for not being in {self._uneven[name]}."
            return self._because(j, Role.UNUSED, reason)
        if column.field.is_index and not fixed:
            return self._because(j, Role.UNUSED, "an index, unless it is named in features.")
        if column.kind is Kind.OTHER or (column.kind is Kind.VECTOR and column.counts.n_infinite):
            reason = "left out by features. Only values and lists of one length can be fitted."
            return self._because(j, Role.UNUSED, reason)
        if column.kind is Kind.VECTOR:
            return Role.FEATURE
        if to_keep := self._reason_to_keep(column, bool(fixed)):
            return self._because(j, Role.KEPT, to_keep)
        return Role.CATEGORICAL if is_category(column) else Role.FEATURE

    def _reason_to_keep(self, column: ColumnProfile, asked_for: bool) -> str | None:
        counts, kind, sampled = column.counts, column.kind, column.field.kind
        if not counts.n_present:
            return "kept, for having no values." if self._n_rows else None
        if column.date_doubt:
            return "kept, until the read option date_format settles the dates."
        if kind in TIMES and sampled is not kind:
            return "kept, as a fit knows times only if there are some in the first rows."
        if kind is Kind.TEXT or column.labelled:
            if self._wide:
                return "kept, as categories cannot stand beside a wide sparse vector."
            if column.levels is not None and len(column.levels) == 1:
                return "kept, for having only one value."
            if not is_category(column) or column.levels is None:
                return "kept, for having many levels for the rows. To fit them, use categorical."
        if asked_for:
            return None
        if 2 * counts.n_missing > self._n_rows:
            return "kept, as dropna would lose most rows. To fit them, use fillna."
        if column.levels is not None and len(column.levels) == 1:
            return "kept, for having only one value."
        is_id = kind is Kind.INTEGER and not column.labelled and _ID.fullmatch(column.name)
        return "kept, as they look like ids." if is_id or column.has_long_integers else None

    def _choose_target(self) -> None:
        """Take a column with a target's usual name, or else the last that could be one."""
        columns = self._columns
        usable = [
            j
            for j in self._with(Role.FEATURE, Role.CATEGORICAL)
            if (self._roles[j] is Role.FEATURE and columns[j].kind in NUMBERS)
            or len(columns[j].levels or ()) == 2
        ]
        if self._given.features is not None:
            others = (j for j in self._with(Role.UNUSED) if self._counts[self._names[j]] == 1)
            usable = [j for j in others if columns[j].kind in NUMBERS and self._names[j]]
        usable = [j for j in usable if not self._fixed[j] or self._fixed[j] is Role.UNUSED]
        usable = [j for j in usable if columns[j].counts.n_present]
        usual = [j for j in usable if plain_name(self._names[j]) in _TARGETS]
        for j in (usual or usable)[-1:]:
            self._roles[j] = Role.TARGET
            self._result.notes.append(f"The target {self._names[j]!r} is a guess.")

    def _obstacle(self) -> str | None:
        """Say why nothing can be fitted, if that is so."""
        if not self._n_rows:
            return "There are no rows. If the header is one, give the read option header=False."
        if len(self._columns) == 1:
            return "A fit needs a second column. If there is one, give the read option delimiter."
        if not (targets := [self._columns[j] for j in self._with(Role.TARGET)]):
            return "No column makes a target, which holds numbers or two classes."
        for target in targets:
            if not target.counts.n_present:
                return f"The target {target.name!r} has no values."
            labelled = target.labelled or target.kind is Kind.TEXT
            if target.kind is Kind.OTHER or (labelled and len(target.levels or ()) != 2):
                return f"The target {target.name!r} holds neither numbers nor two classes."
        if not self._with(Role.FEATURE, Role.CATEGORICAL):
            return "No column is left to be a feature."
        return None

    def _treat_gaps(self) -> None:
        """Drop the rows with gaps if that surely leaves half of them, or else fill features."""
        result, profile = self._result, self._survey.profile
        features = self._with(Role.FEATURE, Role.CATEGORICAL)
        used = [*features, *self._with(Role.TARGET, Role.WEIGHT)]
        counts = [column.counts for column in self._columns]
        lost = sum(counts[j].n_missing + counts[j].n_infinite for j in used)
        result.dropna = lost > 0
        gappy = [j for j in features if counts[j].n_missing]
        targets = (self._columns[j] for j in self._with(Role.TARGET))
        few = 2 * min(lost, profile.n_incomplete) <= self._n_rows
        keeps_classes = all(len(c.counts.classes) > 1 for c in targets if has_classes(c))
        if not gappy or (few and keeps_classes):
            return
        for j in features:
            if counts[j].n_infinite:
                self._roles[j] = self._because(j, Role.KEPT, "kept, as infinity has no mean.")
        result.fill_means = any(self._roles[j] is Role.FEATURE for j in gappy)
        labelled = (j for j in gappy if self._roles[j] is Role.CATEGORICAL)
        result.fill_labels = {self._names[j]: FILLER for j in labelled}
        outcomes = self._with(Role.TARGET, Role.WEIGHT)
        result.dropna = any(counts[j].n_missing + counts[j].n_infinite for j in outcomes)
        loss = "a class" if few else "most rows"
        result.notes.append(f"The gaps in features are filled, as dropna may lose {loss}.")

    def _arguments(self) -> Roles:
        """Return the fewest arguments that give each column its role."""
        columns, given = self._columns, self._given

        def names(positions: Sequence[int]) -> list[str]:
            return [self._names[j] for j in positions]

        targets = self._with(Role.TARGET)
        self._result.classifies = len(targets) == 1 and has_classes(columns[targets[0]])
        declared = [j for j in self._with(Role.CATEGORICAL) if not columns[j].field.categorical]
        declared += [
            j for j in targets if columns[j].kind is Kind.TEXT and not columns[j].field.holds_labels
        ]
        left_out = [
            j for j in self._with(Role.UNUSED) if self._names[j] and not columns[j].field.is_index
        ]
        features = None
        if left_out or self._uneven or given.features is not None:
            features = names(self._with(Role.FEATURE, Role.CATEGORICAL))
        return replace(
            given,
            target=names(targets) or None,
            features=features,
            categorical=_union(given.categorical, names(declared)),
            keep=_union(given.keep, names(self._with(Role.KEPT))),
        )

    def _about_reading(self) -> list[str]:
        """Say what the files left open, and where a column changes its kind."""
        notes = []
        for doubt in self._survey.doubts:
            spelt = {k: "".join(v) if k == "na_values" else v for k, v in doubt.options.items()}
            chosen = ", ".join(f"{name}={value!r}" for name, value in spelt.items())
            notes.append(f"{doubt} It is read here with {chosen}.")
        for column in self._columns:
            notes += [column.date_doubt] if column.date_doubt else []
            notes += filter(None, [_about_mixture(column)])
        if extra := [name for name in self._uneven if name not in self._survey.table.names]:
            notes.append(
                f"{listing(extra)}: left out by features, for not being in the first file."
            )
        if n_empty := self._survey.profile.n_empty:
            notes.append(f"{n_empty:,} rows of empty cells are not counted, and fits skip them.")
        return notes


def _about_mixture(column: ColumnProfile) -> str | None:
    """Say where a column has a value of another kind than its others."""
    misfit, number = column.misfit, column.counts.number
    if column.stray and (number or (misfit and misfit.kind in TIMES)):
        place = f" at {misfit.place}" if misfit else ""
        others = f"numbers such as {number!r:.80}" if number else "times"
        return (
            f"Column {column.name!r} has {column.stray!r:.80}{place}, among {others}. If that is "
            "a missing value, name it in the read option na_values."
        )
    if misfit and not column.field.spelling and misfit.kind is not Kind.TEXT:
        return misfit.cell.message(column.name, misfit.place, "Correct it, or leave the column out")
    return None


def has_classes(column: ColumnProfile) -> bool:
    """Tell whether a target is one for logistic regression."""
    levels = column.levels or ()
    is_label = column.read_as is Kind.TEXT or column.kind is Kind.BOOLEAN
    return len(levels) == 2 and (is_label or set(levels) <= {"-1", "0", "1"})


def _union(given: Sequence[str], more: Sequence[str]) -> list[str]:
    known = set(map(plain_name, given))
    return [*given, *(name for name in more if plain_name(name) not in known)]
