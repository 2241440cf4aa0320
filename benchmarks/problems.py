"""Random problems, with the traits of real data that make solvers go wrong."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.special import expit

import dgd

DESCENTS = ["gd", "gd", "minibatch", "sgd"]


@dataclass
class Problem:
    model: object
    X: object  # as the model gets it
    y: np.ndarray
    weight: np.ndarray | None
    memory: str
    traits: list[str]

    def __str__(self):
        model = " ".join(repr(self.model).split())
        return f"{model} on {self.X.shape}: {', '.join(self.traits)}"


def draw(seed):
    rng, traits = np.random.default_rng(seed), []

    def has(trait, odds):
        if found := rng.random() < odds:
            traits.append(trait)
        return found

    n, p = int(10 ** rng.uniform(1.5, 3.6)), int(10 ** rng.uniform(0, 1.4))
    if has("tall", 0.02):
        n, p = 70_000, min(p, 6)
    elif has("wide", 0.04):
        n, p = int(rng.integers(10, 60)), int(rng.integers(60, 300))
    X, margin = _numbers(rng, has, n, p)
    if has("float32", 0.15):
        X = X.astype(np.float32)
    memory = "1GB"
    if "wide" not in traits and has("levels", 0.25):
        X, effects = _with_levels(rng, has, X)
        margin += effects
        if X.shape[1] - p > 1 and has("no room for XᵀX", 0.5):
            memory = "100kB"
    elif has("sparse", 0.15):
        X = sparse.csr_array(X * (rng.random(X.shape) < rng.choice([0.2, 1.0], p)))

    weight = None
    if has("weights", 0.3):
        weight = rng.lognormal(0, rng.choice([0.5, 2]), n) * 10 ** rng.uniform(-3, 3)
        weight *= rng.random(n) > (0.3 if has("zero weights", 0.5) else 0)
    model, y = _model(rng, margin)
    model.set_params(fit_intercept=not has("no intercept", 0.15), random_state=0)
    if memory != "1GB" and model.solver in ("normal", "newton"):
        model.set_params(solver="auto")
    return Problem(model, X, y, weight, memory, traits)


def _numbers(rng, has, n, p):
    """Columns, and margins that also follow their small differences."""
    X = rng.normal(size=(n, p))
    if has("correlated", 0.3):
        X += rng.uniform(1, 10) * rng.normal(size=(n, 2)) @ rng.normal(size=(2, p))
    margin = X @ (rng.normal(size=p) * (rng.random(p) < 0.7))
    margin *= rng.uniform(0.2, 2) / (margin.std() or 1)
    if has("heavy tails", 0.2):
        X *= rng.lognormal(0, rng.uniform(1, 3), (n, 1 if rng.random() < 0.5 else p))
    if has("rare values", 0.15):
        X[:, rng.integers(p)] = rng.random(n) < 10 / n
    if p > 1 and has("near-collinear", 0.3):
        for _ in range(rng.integers(1, 3)):
            j, *others = rng.permutation(p)[: rng.integers(2, 5)]
            rest = rng.normal(size=n)
            X[:, j] = X[:, others].sum(axis=1)
            X[:, j] += 10 ** rng.uniform(-10, -2) * X[:, j].std() * rest
            margin += rng.choice([0, 0.7]) * rest
    if p > 2 and has("dependent", 0.1):
        X[:, 0] = X[:, 1] + rng.choice([0, 1]) * X[:, 2]
    if has("outlier", 0.1):
        X[rng.integers(n), rng.integers(p, size=2)] = 10 ** rng.uniform(3, 10)
    if has("offsets", 0.3):
        X += 10 ** rng.uniform(0, 9, p) * (rng.random(p) < 0.5)
    if has("units", 0.5):
        X *= 10 ** rng.uniform(-12, 12, 1 if rng.random() < 0.3 else p)
    return X, margin


def _with_levels(rng, has, X):
    frame, effects, n = pd.DataFrame(X).add_prefix("x"), 0.0, len(X)
    for name in "ab"[: rng.integers(1, 3)]:
        count = int(rng.integers(2, min(n // 10, 120) + 1))
        shares = np.arange(1.0, count + 1) ** -(1.5 if has("rare levels", 0.4) else 0)
        codes = rng.choice(count, n, p=shares / shares.sum())
        if name == "b" and has("nested", 0.2):
            codes = frame.a.cat.codes.to_numpy() // 2
        frame[name] = pd.Categorical(codes)
        effects += 0.4 * rng.normal(size=n)[codes]
    if has("set by a level", 0.2):
        rest, column = rng.normal(size=n), rng.normal(size=n)[frame.a.cat.codes]
        frame["x0"] = column + rng.choice([0, 10 ** rng.uniform(-8, -2)]) * rest
        effects += 0.5 * rest
    return frame, effects


def _model(rng, margin):
    alpha, ratio = float(10 ** rng.uniform(-5, 0)), float(rng.choice([0.5, 1]))
    standardize, family = bool(rng.random() < 0.3), rng.choice(["squares", "logistic", "poisson"])
    penalty = rng.choice(["none", "none", "l2", "l2", "l1"])
    if family == "squares":
        y = margin + rng.choice([1, 1, 1e-3, 0]) * rng.normal(size=len(margin))
        unit = 10 ** rng.uniform(-12, 12) if rng.random() < 0.3 else 1.0
        y, solvers = unit * (y + rng.choice([0, 0, 1e6])), ["auto", "normal", *DESCENTS]
        if penalty == "l1":
            kinds = [
                dgd.Lasso(alpha * unit, standardize=standardize),
                dgd.ElasticNet(alpha, standardize=standardize),
                dgd.LinearRegression(positive=True),
            ]
            return kinds[rng.integers(3)], y
        model = dgd.Ridge(100 * alpha, standardize=standardize)
        model = model if penalty == "l2" else dgd.LinearRegression()
        return model.set_params(solver=str(rng.choice(solvers))), y
    if family == "logistic":
        kind, alpha = dgd.LogisticRegression, 10 * alpha
        y = (rng.random(len(margin)) < expit(margin + rng.choice([0, -2]))).astype(float)
    else:
        kind = dgd.PoissonRegressor
        y = rng.poisson(np.exp(np.minimum(margin, 6) + rng.choice([-1, 1, 6]))).astype(float)
    if penalty == "l1":
        return kind(alpha=alpha, l1_ratio=ratio, standardize=standardize), y
    solver = str(rng.choice(["auto", "auto", "newton", "lbfgs", *DESCENTS]))
    return kind(alpha=alpha * (penalty == "l2"), standardize=standardize, solver=solver), y
