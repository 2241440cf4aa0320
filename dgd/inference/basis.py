"""The directions along which scores are measured, for all terms or for a few."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import eigh

from dgd.fitting.model import FittedModel
from dgd.inference.hessian import Factored, Hessian
from dgd.rows import Floats, Indices
from dgd.stats.moments import reciprocal


@dataclass(frozen=True)
class Basis:
    """The coefficients have the covariance B·K·Bᵀ, where K is that of the scores on `directions`.

    For all terms the directions whiten the Hessian. For a few they are columns of its inverse, and
    B is the identity.
    """

    shown: Indices  # places in `coef_`
    places: Indices  # in θ, of the intercept and then of those terms. So are the rows of B
    directions: Floats
    B: Floats
    aliased: NDArray[np.bool_]
    inverse: Floats | None  # the Hessian's, at `places`, if the directions do not whiten it

    @classmethod
    def of(cls, model: FittedModel, hessian: Hessian, asked: Indices | None) -> Self:
        p = model.terms.count
        shown = np.arange(p) if asked is None else asked
        terms = np.arange(p)[model.terms.order][shown]
        places = np.append(p, terms)
        if asked is None:
            assert isinstance(hessian, Factored)
            root = hessian.root()
            B = np.vstack([np.append(-hessian.centre, 1.0) @ root, root[terms]])
            return cls(shown, places, root, B, hessian.aliased(terms), None)
        columns, L = hessian.inverse_for(terms)
        aliased, columns = np.isnan(columns.sum(axis=0)), np.nan_to_num(columns)
        inverse = L @ columns * ~aliased[:, None]
        return cls(shown, places, columns, np.eye(len(L)), aliased, (inverse + inverse.T) / 2)

    @property
    def whole(self) -> bool:
        return self.inverse is None

    @property
    def plain_variances(self) -> Floats:
        """The diagonal of the inverse Hessian."""
        return row_squares(self.B) if self.inverse is None else self.inverse.diagonal()

    def plain_root(self, dispersion: float) -> Floats | float:
        """Return a root of the K that the model implies."""
        return dispersion**0.5 * (1.0 if self.inverse is None else square_root(self.inverse))


def row_squares(rows: Floats) -> Floats:
    return np.einsum("ij,ij->i", rows, rows)


def square_root(K: Floats) -> Floats:
    """Return A with A·Aᵀ = K, whatever the scales of its rows."""
    size = np.sqrt(np.maximum(K.diagonal(), 0))
    unit = reciprocal(size)
    sizes, vectors = eigh(K * unit * unit[:, None], check_finite=False)
    return size[:, None] * vectors * np.sqrt(np.maximum(sizes, 0))
