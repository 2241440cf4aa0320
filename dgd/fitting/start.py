"""An earlier model as the start of a fit whose terms may differ."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from dgd.design.learning import Design
from dgd.design.terms import Category
from dgd.errors import listing
from dgd.fitting.model import FittedModel, Specification
from dgd.rows import Floats
from dgd.storage import texts
from dgd.storage.archive import read_archive, write_archive
from dgd.storage.location import Location
from dgd.storage.records import Arrays, decode, encode, record
from dgd.values.labels import label_of

FORMAT_VERSION = 1


@record("Start", "terms coef intercept classes targets")
@dataclass(frozen=True, eq=False, repr=False)
class Start:
    """A model's coefficients by term name. A reference level is among the terms, with a 0."""

    terms: Sequence[str]
    coef: Floats  # one row for each target
    intercept: Floats
    classes: Sequence[str] | None
    targets: Sequence[str] | None

    @classmethod
    def of(cls, model: FittedModel, specification: Specification) -> Self:
        """Take the coefficients of `model`, for a fit of `specification`."""
        if model.family.link(0.25) != specification.family.link(0.25):
            raise ValueError(
                f"coef_init is a {model.specification.name}, whose coefficients mean something "
                f"else than those of a {specification.name}. Start from a model of the same link."
            )
        design, targets = model.design, model.variables.target_names
        references = [_reference(design, c) for c in model.terms.categories if c.has_reference]
        return cls(
            [*model.term_names, *references],
            np.pad(model.coef, ((0, 0), (0, len(references)))),
            model.theta[:, -1].copy(),
            _classes(design),
            list(targets) if targets else None,
        )

    def matched(self, design: Design, fit_intercept: bool) -> tuple[Floats, Floats]:
        """Return the `coef_` and `intercept_` with which `design` predicts as the model did."""
        terms, old = design.terms, self._for_targets(design)
        position = {name: j for j, name in enumerate(self.terms)}
        names = design.term_names
        at = np.array([position.get(name, -1) for name in names], np.intp)
        known, columns = at >= 0, terms.columns[terms.order]
        coef, constant = np.where(known, old[:, at], 0.0), old[:, -1].copy()
        for category in terms.categories:
            # The effect of the reference moves from the other levels to the constant.
            if category.has_reference and (name := _reference(design, category)) in position:
                effect = old[:, position[name]]
                coef[:, known & (columns == category.position)] -= effect[:, None]
                constant += effect
        if fit_intercept:
            return coef, constant
        if whole := [c.position for c in terms.categories if c.is_whole]:
            coef[:, columns == min(whole)] += constant[:, None]  # each row has one of these terms
        return coef, np.zeros_like(constant)

    def _for_targets(self, design: Design) -> Floats:
        """Return the coefficients and then the intercept, for each of the design's targets."""
        theta = np.column_stack([self.coef, self.intercept])
        if self.classes and (classes := _classes(design)):
            if max(len(classes), len(self.classes)) > 2:
                own = np.vstack([0 * theta, theta]) if len(theta) == 1 else theta
                theta = _matched(self.classes, own, classes)
                return theta if len(classes) > 2 else theta[1:] - theta[:1]
            swapped = classes[0] == self.classes[1] or classes[1] == self.classes[0]
            return -theta if swapped else theta
        names, count = design.variables.target_names, design.variables.n_targets
        if names and self.targets and max(count, len(theta)) > 1:
            return _matched(self.targets, theta, names)
        if count != len(theta):
            raise ValueError(
                f"coef_init predicts {listing(self.targets or ()) or len(theta)}, but y has "
                f"{count} column(s). Name the targets of both fits, or give them the same ones."
            )
        return theta

    def write(self, location: Location) -> None:
        arrays: Arrays = {}
        names: list[str] = []
        header = {"content": texts.extract(encode(self, arrays), names)}
        write_archive(location, "start", FORMAT_VERSION, header, arrays | texts.as_arrays(names))

    @classmethod
    def read(cls, location: Location) -> Self:
        with read_archive(location, "start", FORMAT_VERSION) as (header, arrays):
            return decode(texts.restore(header["content"], texts.from_arrays(arrays)), arrays)

    def __repr__(self) -> str:
        """Return the text by which a checkpoint tells one start from another."""
        digest = hashlib.sha256(json.dumps([self.terms, self.classes, self.targets]).encode())
        digest.update(self.coef.tobytes() + self.intercept.tobytes())
        return f"a model with checksum {digest.hexdigest()[:32]}"


def _matched(known: Sequence[str], theta: Floats, names: Sequence[str]) -> Floats:
    """Return the row of θ for each name, and zeros for one that is not known."""
    rows = dict(zip(known, theta, strict=True))
    return np.array([rows.get(name, np.zeros(theta.shape[1])) for name in names])


def _reference(design: Design, category: Category) -> str:
    """Return the name that a category's first level would have as a term."""
    return design.level_name(category.position, category.levels[0])


def _classes(design: Design) -> list[str] | None:
    return list(map(label_of, design.classes.labels.tolist())) if design.classes else None
