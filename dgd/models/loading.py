"""`dgd.load`."""

from dgd.data import access
from dgd.models import model_file
from dgd.models.base import LinearModel
from dgd.models.cross_validation import ElasticNetCV, LassoCV, RidgeCV
from dgd.models.least_squares import ElasticNet, Lasso, LinearRegression, Ridge
from dgd.models.logistic import LogisticRegression
from dgd.models.poisson import PoissonRegressor

_ALL = (
    *(LinearRegression, Ridge, Lasso, ElasticNet, RidgeCV, LassoCV, ElasticNetCV),
    *(LogisticRegression, PoissonRegressor),
)
ESTIMATORS = {estimator.__name__: estimator for estimator in _ALL}


def load(path: access.PathLike, *, storage_options: access.StorageOptions = None) -> LinearModel:
    """Read a model that `save` wrote. No code in the file is ever run."""
    return model_file.read(access.Location.of(path, storage_options), ESTIMATORS)
