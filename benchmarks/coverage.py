"""How often 95% intervals hold the truth, for each kind of error bar where its assumptions hold."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import pandas as pd
from scipy.special import expit, logit, ndtr

import dgd
from benchmarks.harness import heading, row

SAMPLES, LOWEST, HIGHEST = 2000, 0.93, 0.97
INTERCEPT, SLOPES = -0.5, np.array([0.5, -0.25])
NEW_ROW = np.array([[1.0, -1.0]])
NEW_MARGIN = INTERCEPT + NEW_ROW[0] @ SLOPES

LINEAR = dgd.LinearRegression
LOGISTIC = partial(dgd.LogisticRegression, alpha=0)
POISSON = partial(dgd.PoissonRegressor, alpha=0)


@dataclass(frozen=True)
class Sample:
    data: tuple  # X, y and any weights
    options: dict = field(default_factory=dict)  # of `summary`
    intercept: float = INTERCEPT  # that the fit estimates


@dataclass(frozen=True)
class Case:
    name: str
    model: Callable
    draw: Callable[[np.random.Generator, int], Sample]
    n_rows: int
    options: dict = field(default_factory=dict)

    def summary(self, random):
        sample = self.draw(random, self.n_rows)
        fitted = self.model().fit(*sample.data)
        return fitted.summary(sample.data, **self.options, **sample.options), sample


def features(random, n):
    X = random.normal(size=(n, 2))
    return X, INTERCEPT + X @ SLOPES


def normal(random, n):
    X, margin = features(random, n)
    return Sample((X, random.normal(margin)))


def binary(random, n):
    X, margin = features(random, n)
    return Sample((X, random.random(n) < expit(margin)))


def counts(random, n):
    X, margin = features(random, n)
    return Sample((X, random.poisson(np.exp(margin))))


def means_of_rows(random, n):
    X, margin = features(random, n)
    weight = random.integers(1, 10, n)
    return Sample((X, random.normal(margin, weight**-0.5), weight))


def rates(random, n):
    X, margin = features(random, n)
    exposure = random.uniform(0.5, 5, n)
    return Sample((X, random.poisson(exposure * np.exp(margin)) / exposure, exposure))


def tallied(outcome, random, n):
    """Rows of few distinct values, each kept once with its count."""
    X = random.integers(-1, 2, (n, 2))
    rows = np.c_[X, outcome(random, INTERCEPT + X @ SLOPES)]
    distinct, copies = np.unique(rows, axis=0, return_counts=True)
    return Sample((distinct[:, :2], distinct[:, 2], copies), {"weights": "frequency"})


def unequal_noise(random, n):
    X, margin = features(random, n)
    return Sample((X, random.normal(margin, np.sqrt(1 + X[:, 0] ** 2 / 2))))


def clumped(random, n):
    """Counts whose variance is three times their mean."""
    X, margin = features(random, n)
    return Sample((X, random.negative_binomial(np.exp(margin) / 2, 1 / 3)))


def clustered(outcome, n_groups, random, n):
    """Clusters of one size, which share half of the variance of each feature and of the noise."""
    groups = np.arange(n) % n_groups
    Z = (random.normal(size=(n, 3)) + random.normal(size=(n_groups, 3))[groups]) / np.sqrt(2)
    y = outcome(random, INTERCEPT + Z[:, :2] @ SLOPES, Z[:, 2])
    return Sample((Z[:, :2], y), {"cov_type": "cluster", "groups": groups})


def shared_normal(random, margin, noise):
    return margin + noise


def shared_binary(random, margin, noise):
    return margin > logit(ndtr(noise))


def shared_counts(random, margin, noise):
    return random.poisson(np.exp(margin + noise / 2 - 1 / 8))


def panel(random, n):
    """Three rows for each firm, with an effect for each, clustered by firm."""
    firm, (X, margin) = np.arange(n) // 3, features(random, n)
    frame = pd.DataFrame(X, columns=["x0", "x1"]).assign(firm=pd.Categorical(firm))
    y = random.normal(margin + random.normal(size=n)[firm])
    return Sample((frame, y), {"cov_type": "cluster", "groups": firm}, np.nan)


def rare(odds_factor, random, n):
    """One row in 20 is of the second class. Its weight multiplies the odds that are fitted."""
    X, margin = features(random, n)
    y = random.random(n) < expit(margin - 2.5)
    return Sample((X, y), intercept=INTERCEPT - 2.5 + np.log(odds_factor))


def balancing_factor():
    """The odds against the second class of `rare`, by Gauss–Hermite quadrature."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(60)
    share = np.average(expit(INTERCEPT - 2.5 + np.linalg.norm(SLOPES) * nodes), weights=weights)
    return (1 - share) / share


def robust(name, model, draw, n_rows):
    kinds = "HC0", "HC1", "HC3"
    return [Case(f"{name}, {kind}", model, draw, n_rows, {"cov_type": kind}) for kind in kinds]


def by_frequency(name, model, outcome, n_rows):
    return Case(f"{name}, frequency weights", model, partial(tallied, outcome), n_rows)


def by_cluster(name, model, outcome):
    return [
        Case(f"{name}, {G} clusters", model, partial(clustered, outcome, G), n_rows)
        for G, n_rows in ((15, 300), (50, 1000), (200, 1000))
    ]


CASES = [
    Case("least squares", LINEAR, normal, 12),
    Case("least squares, precision weights", LINEAR, means_of_rows, 30),
    by_frequency("least squares", LINEAR, lambda r, m: m + r.integers(-2, 3, len(m)), 300),
    *robust("least squares", LINEAR, unequal_noise, 500),
    *robust("least squares, few rows", LINEAR, unequal_noise, 25),
    *by_cluster("least squares", LINEAR, shared_normal),
    Case("least squares, effects nested in 100 clusters", LINEAR, panel, 300),
    Case("logistic", LOGISTIC, binary, 500),
    by_frequency("logistic", LOGISTIC, lambda r, m: r.random(len(m)) < expit(m), 500),
    *robust("logistic", LOGISTIC, binary, 500),
    *by_cluster("logistic", LOGISTIC, shared_binary),
    Case(
        "logistic, given class weights",
        partial(LOGISTIC, class_weight={True: 10}),
        partial(rare, 10),
        4000,
    ),
    Case(
        "logistic, balanced classes",
        partial(LOGISTIC, class_weight="balanced"),
        partial(rare, balancing_factor()),
        4000,
    ),
    Case("Poisson", POISSON, counts, 500),
    Case("Poisson, precision weights", POISSON, rates, 500),
    by_frequency("Poisson", POISSON, lambda r, m: r.poisson(np.exp(m)), 500),
    Case("Poisson, X2", POISSON, clumped, 1000, {"scale": "X2"}),
    *robust("Poisson", POISSON, clumped, 1000),
    *by_cluster("Poisson", POISSON, shared_counts),
]


def hits(case, random):
    """Whether one sample's intervals hold the intercept, the slope, a new row's mean and its y."""
    summary, sample = case.summary(random)
    ends, truths = np.full((4, 2), np.nan), np.full(4, np.nan)
    ends[:2], truths[:2] = summary.conf_int()[:2], (sample.intercept, SLOPES[0])
    if not np.isnan(sample.intercept):
        margin = NEW_MARGIN - INTERCEPT + sample.intercept
        ends[2], truths[2] = summary.intervals(NEW_ROW)[0], summary.model.family.mean(margin)
    if case.draw in (normal, means_of_rows):
        ends[3], truths[3] = summary.intervals(NEW_ROW, "prediction")[0], random.normal(NEW_MARGIN)
    return np.where(np.isnan(truths), np.nan, (ends[:, 0] <= truths) & (truths <= ends[:, 1]))


def cell(share):
    if np.isnan(share):
        return ""
    return f"{share:.2%}" if LOWEST <= share <= HIGHEST else f"**{share:.2%}**"


def run(folder, only):
    print(f"Each share is of {SAMPLES:,} samples. Bold is outside {LOWEST:.0%} to {HIGHEST:.0%}.")
    heading("errors", "rows", "intercept", "slope", "mean of a new row", "new y")
    for case in CASES:
        if only in case.name:
            random = np.random.default_rng(list(case.name.encode()))
            shares = np.mean([hits(case, random) for _ in range(SAMPLES)], axis=0)
            row(case.name, f"{case.n_rows:,}", *map(cell, shares))
