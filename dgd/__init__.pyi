from .data.dataset import Dataset as Dataset
from .data.opening import make_regression as make_regression
from .data.opening import open_dataset as open_dataset
from .errors import ClusterError as ClusterError
from .errors import DataError as DataError
from .errors import DivergenceError as DivergenceError
from .estimators.cross_validation import ElasticNetCV as ElasticNetCV
from .estimators.cross_validation import LassoCV as LassoCV
from .estimators.cross_validation import RidgeCV as RidgeCV
from .estimators.least_squares import ElasticNet as ElasticNet
from .estimators.least_squares import Lasso as Lasso
from .estimators.least_squares import LinearRegression as LinearRegression
from .estimators.least_squares import Ridge as Ridge
from .estimators.likelihood_validation import LogisticRegressionCV as LogisticRegressionCV
from .estimators.likelihood_validation import TweedieRegressorCV as TweedieRegressorCV
from .estimators.loading import load as load
from .estimators.logistic import LogisticRegression as LogisticRegression
from .estimators.per_group import PerGroup as PerGroup
from .estimators.poisson import PoissonRegressor as PoissonRegressor
from .estimators.robust import HuberRegressor as HuberRegressor
from .estimators.robust import QuantileRegressor as QuantileRegressor
from .estimators.scaler import StandardScaler as StandardScaler
from .estimators.tweedie import GammaRegressor as GammaRegressor
from .estimators.tweedie import TweedieRegressor as TweedieRegressor
from .jobs.cluster import local_cluster as local_cluster
from .jobs.job import Job as Job
from .jobs.job import submit as submit

__version__: str
__all__: list[str]
