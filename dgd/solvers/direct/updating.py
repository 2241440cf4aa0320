"""The Cholesky factor of some columns of a matrix, which is updated as they come and go."""

import numpy as np
from scipy.linalg import cholesky

from dgd.jit import kernel
from dgd.rows import Floats, Indices

_ANCHOR = 1e-12  # a proximal term, which makes dependent columns solvable
_COLUMNS_PER_CHANGE = 12  # with fewer, a new factor costs less than the changes


class UpdatedCholesky:
    """RᵀR = H + diag(ridge) on `columns`, in that order. H has a diagonal of about 1."""

    def __init__(self, H: Floats) -> None:
        self._H, self.columns = H, np.empty(0, np.intp)
        self._R, self._ridge, self._anchor = np.empty((0, 0)), np.empty(0), 0.0

    def has(self, ridge: Floats) -> bool:
        """Tell whether there is a factor with this ridge."""
        return np.array_equal(ridge, self._ridge)

    def solve(self, wanted: Indices, ridge: Floats, right_side: Floats) -> Floats:
        """Return the solution on the `wanted` columns, with zeros for the others."""
        is_wanted = np.zeros(len(ridge), bool)
        is_wanted[wanted] = True
        going = np.flatnonzero(~is_wanted[self.columns])
        is_wanted[self.columns] = False
        coming = np.flatnonzero(is_wanted)
        few = (len(going) + len(coming)) * _COLUMNS_PER_CHANGE <= len(wanted)
        if few and self.has(ridge):
            self._change(going, coming)
        else:
            self._renew(wanted, ridge)
        result, own = np.zeros(len(ridge)), right_side[self.columns]
        _forward(self._R, own)
        _backward(self._R, own)
        result[self.columns] = own
        return result

    def _renew(self, columns: Indices, ridge: Floats) -> None:
        self._R = self._H[np.ix_(columns, columns)]
        self.columns, self._ridge, self._anchor = columns, ridge, _ANCHOR * len(columns)
        self._R[np.diag_indices(len(columns))] += ridge[columns] + self._anchor
        self._R = cholesky(self._R.T, lower=True, overwrite_a=True, check_finite=False).T

    def _change(self, going: Indices, coming: Indices) -> None:
        for at in going[::-1]:
            _remove(self._R, len(self.columns), at)
            self.columns = np.delete(self.columns, at)
        if (size := len(self.columns) + len(coming)) > len(self._R):
            self._R = np.pad(self._R, (0, min(size + size // 4, len(self._H)) - len(self._R)))
        for j in coming:
            _forward(self._R, own := self._H[j, self.columns])
            left = max(self._H[j, j] + self._ridge[j] - own @ own, 0.0) + self._anchor
            self._R[: len(own) + 1, len(own)] = np.append(own, np.sqrt(left))
            self.columns = np.append(self.columns, j)


@kernel
def _forward(R: Floats, x: Floats) -> None:
    """Overwrite x by R⁻ᵀ·x, for the leading part of R."""
    for i in range(len(x)):
        x[i] /= R[i, i]
        own, row, rest = x[i], R[i, i + 1 :], x[i + 1 :]
        for j in range(len(rest)):
            rest[j] -= own * row[j]


@kernel
def _backward(R: Floats, x: Floats) -> None:
    """Overwrite x by R⁻¹·x, likewise."""
    for i in range(len(x) - 1, -1, -1):
        own, row, rest = x[i], R[i, i + 1 :], x[i + 1 :]
        for j in range(len(rest)):
            own -= row[j] * rest[j]
        x[i] = own / R[i, i]


@kernel
def _remove(R: Floats, size: int, at: int) -> None:
    """Take out one column, and make the rest triangular again by Givens rotations."""
    spare = R[at, at + 1 : size].copy()
    for i in range(at):
        row = R[i, at:size]
        for j in range(len(row) - 1):
            row[j] = row[j + 1]
    for i in range(at, size - 1):
        new, old, rest = R[i, i : size - 1], R[i + 1, i + 1 : size], spare[i - at :]
        length = np.hypot(old[0], rest[0])
        cos, sin = old[0] / length, rest[0] / length
        for j in range(len(new)):
            new[j], rest[j] = cos * old[j] + sin * rest[j], cos * rest[j] - sin * old[j]
