"""The values of the axis `model`, and the answers that dgd must give, found without dgd."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from types import SimpleNamespace

import numpy as np
import pandas as pd
import statsmodels.api as sm
from formulas import NoFormula
from scipy import optimize, stats
from sklearn import linear_model, metrics
from sklearn.base import clone
from statsmodels.regression.quantile_regression import hall_sheather
from statsmodels.tools.sm_exceptions import SpecificationWarning

import dgd


@dataclass(frozen=True)
class Family:
    target: str  # its column in the table
    scores: Callable  # (fitted, X, y, weight) → what `evaluate` returns
    statsmodels: Callable  # (y, X, weight) → the model there
    offset: str | None = None  # its column, if the family is tried with one


def _error_scores(fitted, X, y, weight):
    given = {"y_true": y, "y_pred": fitted.predict(X), "sample_weight": weight}
    return {
        "r2": metrics.r2_score(**given),
        "rmse": metrics.root_mean_squared_error(**given),
        "mae": metrics.mean_absolute_error(**given),
    }


def _squares_scores(fitted, X, y, weight):
    deviance = metrics.mean_squared_error(y, fitted.predict(X), sample_weight=weight)
    return _error_scores(fitted, X, y, weight) | {"deviance": deviance}


def _binomial_scores(fitted, X, y, weight):
    ranked = {"y_true": y, "y_score": fitted.decision_function(X), "sample_weight": weight}
    return {
        "roc_auc": metrics.roc_auc_score(**ranked),
        "average_precision": metrics.average_precision_score(**ranked),
    } | _class_scores(fitted, X, y, weight)


def _class_scores(fitted, X, y, weight):
    return {
        "accuracy": fitted.score(X, y, sample_weight=weight),
        "log_loss": metrics.log_loss(y, fitted.predict_proba(X), sample_weight=weight),
        "d2": metrics.d2_log_loss_score(y, fitted.predict_proba(X), sample_weight=weight),
    }


def _tweedie_scores(power, fitted, X, y, weight):
    given = {"y_true": y, "y_pred": fitted.predict(X), "sample_weight": weight, "power": power}
    return {
        "d2": metrics.d2_tweedie_score(**given),
        "deviance": metrics.mean_tweedie_deviance(**given),
    }


def _glm(family):
    def model(y, X, weight, offset=None):
        glm = sm.GLM(y, X, family, var_weights=weight, offset=offset)
        glm.hessian = partial(glm.hessian, observed=False)  # as in R's sandwich
        return glm

    return model


class TweedieWithOffset(linear_model.TweedieRegressor):
    """Fits the rate y/exp(offset), which has the same optimum under other weights."""

    offset = None  # of each row of the table, by its label

    def fit(self, X, y, sample_weight):
        exposure = np.exp(self.offset[X.index])
        return super().fit(X, y / exposure, sample_weight * exposure ** (2 - self.power))

    def predict(self, X):
        return super().predict(X) * np.exp(self.offset[X.index].to_numpy())


def _quantile_scores(fitted, X, y, weight):
    given = {"sample_weight": weight, "alpha": fitted.quantile}
    pinball = metrics.mean_pinball_loss(y, fitted.predict(X), **given)
    return _error_scores(fitted, X, y, weight) | {"pinball_loss": pinball}


class _KernelSandwich:
    """Powell's errors of a quantile, in the form of a model of statsmodels."""

    def __init__(self, reference, y, X, weight):
        fitted = clone(reference).set_params(fit_intercept=False).fit(X, y, weight)
        self.tau, self.X, self.weight, self.r = fitted.quantile, X, weight, y - fitted.predict(X)

    def fit(self, cov_type, cov_kwds, tol):
        tau, r, X, (n, k), normal = self.tau, self.r, self.X.to_numpy(), self.X.shape, stats.norm
        h = hall_sheather(n, tau)
        h = (normal.ppf(tau + h) - normal.ppf(tau - h)) * min(r.std(ddof=1), stats.iqr(r) / 1.34)
        bread = np.linalg.inv((X.T * self.weight * normal.pdf(r, scale=h)) @ X)
        scores = pd.DataFrame(self.weight[:, None] * X @ bread)
        variances = tau * (1 - tau) * (scores**2).sum()
        if cov_kwds:
            sums = scores.mul(tau - (r < 1e-9), axis=0).groupby(cov_kwds["groups"]).sum()
            variances = (sums**2).sum() * len(sums) / (len(sums) - 1) * (n - 1) / (n - k)
        return SimpleNamespace(params=self.X.iloc[0], df_resid=n - k, bse=np.sqrt(variances))


class _ConvergedHuber(linear_model.HuberRegressor):
    """scikit-learn stops early whatever its `tol`, so this goes on to a root of its gradient."""

    def fit(self, X, y, sample_weight):
        super().fit(X, y, sample_weight)
        given = np.asarray(X), y, self.epsilon, self.alpha, sample_weight
        gradient = lambda at: linear_model._huber._huber_loss_and_gradient(at, *given)[1]  # noqa: E731
        at = np.r_[self.coef_, self.intercept_, self.scale_]
        for _ in range(8):
            at -= np.linalg.solve(optimize.approx_fprime(at, gradient, 1e-7), gradient(at))
        self.coef_, self.intercept_, self.scale_ = at[:-2], *at[-2:]
        return self


class _BoundedRidge(linear_model.Ridge):
    """Each term that uses x0 has half the penalty, and stays within `_BOUNDS`."""

    def fit(self, X, y, sample_weight):
        own, means = X.columns.str.contains("x0"), np.average(X, 0, sample_weight)
        roots, y_mean = np.sqrt(sample_weight)[:, None], np.average(y, 0, sample_weight)
        A = np.vstack([roots * (X - means), np.diag(np.sqrt(self.alpha / (1 + own)))])
        b = np.pad(roots * (y - y_mean).reshape(len(y), -1), ((0, len(own)), (0, 0)))
        ends = np.where(own, np.c_[_BOUNDS].T, [[-np.inf], [np.inf]])
        coef = [optimize.lsq_linear(A, each, ends, "bvls", 1e-14).x for each in b.T]
        self.coef_ = np.squeeze(coef)
        self.intercept_ = y_mean - self.coef_ @ means
        return self

    def _decision_function(self, X):
        return X.to_numpy() @ self.coef_.T + self.intercept_


_BOUNDS = 0.01, 0.05
_QUANTILE = linear_model.QuantileRegressor(quantile=0.3137, alpha=0)  # no count of rows ties
HUBER, SOFTMAX = Family("amount", _error_scores, None), Family("grade", _class_scores, None)
QUANTILE = Family("amount", _quantile_scores, partial(_KernelSandwich, _QUANTILE))
GAUSSIAN = Family("amount", _squares_scores, sm.WLS)
BINOMIAL = Family("clicked", _binomial_scores, _glm(sm.families.Binomial()))
POISSON = Family("visits", partial(_tweedie_scores, 1), _glm(sm.families.Poisson()))
GAMMA = Family(
    "cost", partial(_tweedie_scores, 2), _glm(sm.families.Gamma(sm.families.links.Log()))
)
TWEEDIE = Family(
    "claims", partial(_tweedie_scores, 1.5), _glm(sm.families.Tweedie(var_power=1.5)), "offset"
)


@dataclass(frozen=True)
class Model:
    """An estimator of dgd, and one of scikit-learn that has the same optimum."""

    estimator: object
    reference: object
    family: Family = GAUSSIAN
    penalised: bool = True
    stochastic: bool = False  # it promises the objective, not the coefficients


def _twins(name, family=GAUSSIAN, **parameters):
    """Return the penalised model that both libraries know by this name and these parameters."""
    reference = getattr(linear_model, name)(**parameters, tol=1e-13, max_iter=100_000)
    return Model(getattr(dgd, name)(**parameters), reference, family)


_OLS, _NEWTON = linear_model.LinearRegression(), {"solver": "newton-cholesky", "tol": 1e-12}
_RIDGES, _PATH = (3.0, 300.0, 30_000.0), {"alphas": [1.0, 0.1, 0.002], "cv": 3}
MODELS = {
    "linear": Model(dgd.LinearRegression(), _OLS, penalised=False),
    "linear_gd": Model(dgd.LinearRegression(solver="gd"), _OLS, penalised=False),
    "linear_sgd": Model(
        dgd.LinearRegression(solver="sgd", random_state=0), _OLS, penalised=False, stochastic=True
    ),
    "ridge": Model(dgd.Ridge(30, solver="normal"), linear_model.Ridge(30)),
    "ridge_minibatch": Model(
        dgd.Ridge(30, solver="minibatch", random_state=0), linear_model.Ridge(30), stochastic=True
    ),
    "ridge_bounded": Model(
        dgd.Ridge(30, penalty_factor={"x0": 0.5}, bounds={"x0": _BOUNDS}), _BoundedRidge(30)
    ),
    "lasso": _twins("Lasso", alpha=0.005),
    "elastic_net": _twins("ElasticNet", alpha=0.01),
    "ridge_cv": Model(dgd.RidgeCV(_RIDGES), linear_model.RidgeCV(_RIDGES)),
    "lasso_cv": _twins("LassoCV", **_PATH),
    "elastic_net_cv": _twins("ElasticNetCV", **_PATH),
    "logistic_newton": Model(
        dgd.LogisticRegression(alpha=0, solver="newton"),
        linear_model.LogisticRegression(C=np.inf, **_NEWTON),
        BINOMIAL,
        penalised=False,
    ),
    "logistic_l1": Model(
        dgd.LogisticRegression(C=0.5, l1_ratio=1),
        linear_model.LogisticRegression(
            C=0.5, l1_ratio=1, solver="saga", tol=1e-11, max_iter=100_000, random_state=0
        ),
        BINOMIAL,
    ),
    "poisson_lbfgs": Model(
        dgd.PoissonRegressor(solver="lbfgs"),
        linear_model.PoissonRegressor(alpha=0, **_NEWTON),
        POISSON,
        penalised=False,
    ),
    "gamma": Model(
        dgd.GammaRegressor(alpha=0.01), linear_model.GammaRegressor(alpha=0.01, **_NEWTON), GAMMA
    ),
    "tweedie_offset": Model(
        dgd.TweedieRegressor(power=1.5),
        TweedieWithOffset(power=1.5, alpha=0, **_NEWTON),
        TWEEDIE,
        penalised=False,
    ),
    "quantile": Model(dgd.QuantileRegressor(quantile=0.3137), _QUANTILE, QUANTILE, penalised=False),
    "huber": Model(dgd.HuberRegressor(alpha=1), _ConvergedHuber(alpha=1, max_iter=1000), HUBER),
    "softmax": Model(dgd.LogisticRegression(), linear_model.LogisticRegression(**_NEWTON), SOFTMAX),
    # Their folds depend on the order of the rows, so they get no choice to make.
    "logistic_cv": Model(
        dgd.LogisticRegressionCV(alphas=[10], cv=3),
        linear_model.LogisticRegression(C=0.1, **_NEWTON),
        BINOMIAL,
    ),
    "tweedie_cv": Model(
        dgd.TweedieRegressorCV(power=1, alphas=[0.01], cv=3),
        linear_model.PoissonRegressor(alpha=0.01, **_NEWTON),
        POISSON,
    ),
}


class Oracle:
    """The right answers for a model on some plain rows."""

    def __init__(self, model, rows, columns, formula=None):
        self.model, self.rows = model, rows
        self.y = rows[columns.targets].to_numpy(float)
        self.weight = rows[columns.weight].to_numpy() if columns.weight else np.ones(len(rows))
        self.separated, self.aside = {}, np.zeros(len(rows), bool)
        if not model.penalised and model.family not in (GAUSSIAN, QUANTILE):
            self._set_aside(columns)
        self.used = (self.weight > 0) & ~self.aside
        formula = formula or NoFormula(columns, in_batches=False)
        self.X = formula.terms(rows, self.weight > 0, lambda name: self._terms(name, columns))

    def _set_aside(self, columns):
        """Find the levels that have only zeros. The table has no other kind of separation."""
        for name in columns.categories:
            for level, y in pd.Series(self.y).groupby(self.rows[name].to_numpy()):
                if not y.any():
                    self.separated[f"{name}[{level}]"] = np.count_nonzero(self.weight[y.index])
                    self.aside[y.index] = True

    def _terms(self, name, columns):
        """Return a number as it is, and a category as indicators named as dgd names them."""
        if name not in columns.categories:
            return self.rows[name].astype(float)
        levels = pd.Categorical(self.rows[name][~self.aside]).categories
        indicators = pd.get_dummies(self.rows[name])[levels[0 if self.model.penalised else 1 :]]
        return indicators.astype(float).rename(columns=lambda level: f"{name}[{level}]")

    @cached_property
    def fitted(self):
        X, y, weight = (each[~self.aside] for each in (self.X, self.y, self.weight))
        reference = clone(self.model.reference)
        if self.model.family.offset:
            reference.offset = self.rows[self.model.family.offset]
        return reference.fit(X, y, sample_weight=weight)

    @cached_property
    def inputs(self):
        """X to predict from: rows that were set aside are moved to where the mean is all but 0."""
        if not self.aside.any():
            return self.X
        return self.X.assign(x0=self.X["x0"].mask(self.aside, -600 / self.fitted.coef_.flat[0]))

    def objective(self, model):
        """Return ridge's objective at a model's coefficients."""
        errors = self.X.to_numpy() @ model.coef_.T + model.intercept_ - self.y
        alpha = getattr(self.model.reference, "alpha", 0)
        return np.sum(self.weight @ errors**2) + alpha * np.sum(model.coef_**2)

    def best_score(self):
        """Return the leave-one-out score. In dgd a row of weight zero takes no part in it."""
        used = self.weight > 0
        fitted = clone(self.model.reference).fit(self.X[used], self.y[used], self.weight[used])
        return fitted.best_score_

    def scores(self):
        return self.model.family.scores(self.fitted, self.inputs, self.y, self.weight)

    def summary(self, cov_type, groups=None):
        """Return statsmodels' results on the rows that are fitted."""
        used = self.used
        X = sm.add_constant(self.X[used]).rename(columns={"const": "intercept"})
        options = {"groups": self.rows[groups][used].factorize()[0]} if groups else None
        family = self.model.family
        offset = {"offset": self.rows[family.offset][used]} if family.offset else {}
        model = family.statsmodels(self.y[used], X, self.weight[used], **offset)
        with warnings.catch_warnings(action="ignore", category=SpecificationWarning):  # of weights
            return model.fit(cov_type=cov_type, cov_kwds=options, tol=1e-13)
