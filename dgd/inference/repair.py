"""Make a covariance positive semi-definite, as Cameron, Gelbach and Miller (2011) do."""

import numpy as np
from scipy.linalg import eigh, svd

from dgd.inference.hessian import Basis, row_squares
from dgd.rows import Floats
from dgd.stats.moments import reciprocal

_ROUNDING = 1e-10  # of a whitened meat, as a share of its largest eigenvalue
_MOST_FOR_QR = 500  # terms, beyond which the QR algorithm takes too long


def repaired(K: Floats, basis: Basis) -> Floats | None:
    """Return the K whose B·K·Bᵀ has zero for each negative eigenvalue, or None if it has none.

    The result depends on the units of the coefficients, whose variances may be 1e20 apart. So with
    B = U·S·Wᵀ, the eigenvalues are found from S·Wᵀ·K·W·S, whose entries fall from top left to
    bottom right. In that order the QR algorithm finds the small ones too.
    """
    size = np.ones(len(K)) if basis.whole else np.sqrt(np.maximum(basis.plain_variances, 0))
    K, B = K * np.outer(reciprocal(size), reciprocal(size)), basis.B * size
    sizes = eigh(K, eigvals_only=True, check_finite=False)
    if sizes[0] >= -_ROUNDING * sizes[-1]:
        return None
    used = B.any(axis=0)
    _, S, Wt = svd(B[np.argsort(-row_squares(B))][:, used], full_matrices=False)
    graded = Wt @ K[np.ix_(used, used)] @ Wt.T * np.outer(S, S)
    sizes, vectors = eigh(graded, driver="ev" if len(S) <= _MOST_FOR_QR else "evd")
    root = np.zeros((len(K), len(S)))
    root[used] = Wt.T @ (reciprocal(S)[:, None] * vectors * np.sqrt(np.maximum(sizes, 0)))
    root *= size[:, None]
    return root @ root.T
