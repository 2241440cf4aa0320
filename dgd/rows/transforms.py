"""The maps and scalers that rows have been through, which a model or a store asks of new rows."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal, Self

import numpy as np

from dgd.errors import DataError
from dgd.rows.arrays import Floats

_ROUNDING = 1e-10  # by which the signatures of two scalers may differ, if fitted on the same rows
_GOLDEN = (5**0.5 - 1) / 2


@dataclass(frozen=True)
class Transform:
    """A map or a scaler. All maps count as the same, since a function cannot be stored."""

    kind: Literal["map", "scaler"]
    signature: Sequence[float] = ()

    @classmethod
    def scaling(cls, centre: Floats, scale: Floats) -> Self:
        """Sum a scaler up in two numbers which, unlike a digest, survive rounding."""
        factors = 1 + np.arange(len(scale)) * _GOLDEN % 1  # no two columns have the same
        parts = np.arcsinh(centre / scale), np.log(scale)
        return cls("scaler", tuple(float(np.nansum(factors * part)) for part in parts))

    def matches(self, other: Self) -> bool:
        same = self.kind == other.kind
        return same and np.allclose(self.signature, other.signature, 1e-14, _ROUNDING)


@dataclass(frozen=True)
class Transforms:
    """Transforms in their order, and what is known of the rows before the first.

    They were "raw"; or "unknown", as those of an old file are; or "given" by the caller as right.
    """

    steps: tuple[Transform, ...] = ()
    origin: Literal["raw", "unknown", "given"] = "raw"

    def __str__(self) -> str:
        return ", then ".join(f"a {step.kind}" for step in self.steps)

    def then(self, step: Transform) -> Self:
        return replace(self, steps=(*self.steps, step))

    def require_in(self, rows: Self, holder: str) -> None:
        """Raise unless `rows` have been through these transforms, and through no other scaler.

        They may have been through further maps, which may only repair them. `holder` starts
        the message, as in "The model was fitted on".
        """
        if rows.origin == "given" or self.are_in(rows):
            return
        wanted, found = (str(each) or "no map or scaler" for each in (self, rows))
        found = "a scaler that was fitted on other rows" if found == wanted else found
        raise DataError(
            f"{holder} rows that went through {wanted}, but these went through {found}. Use the "
            "same view of them. If they are in the right form already, say so with "
            "data.as_given(), which is --as-given on the command line."
        )

    def are_in(self, rows: Self) -> bool:
        """Tell whether `rows` have these transforms in order, and no further scaler."""
        theirs = iter(rows.steps)
        if not all(any(map(step.matches, theirs)) for step in self.steps):
            return False
        own, other = (sum(step.kind == "scaler" for step in each.steps) for each in (self, rows))
        return own == other or self.origin != "raw"

    def merged(self, other: Self) -> Self:
        """Return the transforms of a fit on the rows of two models, or raise if they disagree."""
        for less, more in (other, self), (self, other):
            if less.are_in(more) and (more.are_in(less) or less.origin != "raw"):
                return more
        raise DataError(
            "The two models were fitted through different maps or scalers. Fit both through the "
            "same view. If one's rows were in the right form already, fit it on data.as_given()."
        )

    def as_json(self) -> dict[str, Any]:
        """Return what a file keeps. The caller's word for some rows does not outlast the call."""
        return {"steps": list(map(asdict, self.steps)), "from_raw": self.origin == "raw"}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any] | None) -> Self:
        """Undo `as_json`. None is for a file that has no record."""
        if stored is None:
            return cls(origin="unknown")
        steps = (Transform(s["kind"], tuple(map(float, s["signature"]))) for s in stored["steps"])
        return cls(tuple(steps), "raw" if stored["from_raw"] else "unknown")


RAW, GIVEN, MAP = Transforms(), Transforms(origin="given"), Transform("map")
