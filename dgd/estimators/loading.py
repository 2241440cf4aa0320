"""`dgd.load`."""

from dgd.estimators.base import LinearModel
from dgd.estimators.cross_validation import ElasticNetCV, LassoCV, RidgeCV
from dgd.estimators.least_squares import ElasticNet, Lasso, LinearRegression, Ridge
from dgd.estimators.logistic import LogisticRegression
from dgd.estimators.poisson import PoissonRegressor
from dgd.fitting import model_file
from dgd.storage.location import Location, PathLike, StorageOptions

_ALL = (
    *(LinearRegression, Ridge, Lasso, ElasticNet, RidgeCV, LassoCV, ElasticNetCV),
    *(LogisticRegression, PoissonRegressor),
)
ESTIMATORS = {estimator.__name__: estimator for estimator in _ALL}


def load(path: PathLike, *, storage_options: StorageOptions = None) -> LinearModel:
    """Read a model that `save` wrote. No code in the file is ever run."""
    return model_file.read(Location.of(path, storage_options), ESTIMATORS)
