"""Small panels, and their fits by dummy variables."""

import numpy as np
import pandas as pd
from hypothesis import strategies as st


def panel(seed=0, n_people=60, n_firms=12, n_years=5, moving=0.3, kept=0.8, n_regions=2):
    """People who move among the firms of a region. Some are seen once, so they are singletons."""
    random = np.random.default_rng(seed)
    person, year = np.divmod(np.arange(n := n_people * n_years), n_years)
    moves = random.integers(n_firms, size=n) * ((random.random(n) < moving) | (year == 0))
    region = person % n_regions
    firm = moves.reshape(n_people, -1).cumsum(axis=1).ravel() % n_firms * n_regions + region
    effect = random.normal(size=n_people)[person] + np.sin(firm) + year / 5
    z, shock = random.normal(size=(2, n))
    rows = pd.DataFrame({"person": person, "firm": firm, "year": 2000 + year, "region": region})
    rows["x"], rows["z"], rows["z2"] = random.normal(size=n) + effect / 2, z, random.normal(size=n)
    rows["d"], rows["w"] = z + shock + effect, random.uniform(0.5, 2, n)
    margin = rows.x / 2 - rows.d / 4 + effect / 2
    rows["y"], rows["o"] = margin + shock + random.normal(size=n), random.normal(0, 0.3, n)
    rows["count"], rows["sold"] = (
        random.poisson(np.exp(margin)),
        margin + random.logistic(size=n) > 0,
    )
    rows["kind"] = random.choice(list("abc"), n)
    return rows[random.random(n) < kept].sample(frac=1, random_state=seed).reset_index(drop=True)


def dummies(rows, effects):
    levels = (rows.groupby(effect.split(":")).ngroup() for effect in effects)
    return np.hstack([pd.get_dummies(each, dtype=float) for each in levels])


def remaining(rows, effects, signs=None):
    """Drop singletons, and levels whose rows have one sign other than 0, until none is left."""
    signs = pd.Series(0 if signs is None else signs, rows.index)
    while True:
        before = len(rows)
        for effect in effects:
            own = signs[rows.index].groupby([rows[name] for name in effect.split(":")])
            size = own.transform("size")
            rows = rows[(size > 1) & (own.transform("sum").abs() < size)]
        if len(rows) == before:
            return rows


def partialled(rows, effects, columns, w):
    """Return what weighted least squares on the dummies leaves of some columns."""
    D, Z, root = dummies(rows, effects), np.asarray(columns, float), np.sqrt(np.asarray(w))[:, None]
    return Z - D @ np.linalg.lstsq(root * D, root * Z, rcond=1e-10)[0]


def fixest_errors(rows, effects, X, w, residuals, cov_type, groups=(), dispersion=True):
    """Return standard errors by fixest's rules, for columns X that are partialled already."""
    n, sizes = len(rows), [rows.groupby(effect.split(":")).ngroups for effect in effects]
    K, bread = X.shape[1] + sum(sizes) - len(sizes) + bool(sizes), np.linalg.inv((X.T * w) @ X)
    scores = pd.DataFrame((w * residuals)[:, None] * X @ bread, rows.index)
    if cov_type == "nonrobust":
        return np.sqrt(bread.diagonal() * (w @ residuals**2 / (n - K) if dispersion else 1))
    if cov_type == "HC1":
        return np.sqrt((scores**2).sum().to_numpy() * n / (n - K))
    for effect, size in zip(effects, sizes, strict=True):
        K -= (size - 1) * any(
            rows.groupby(effect.split(":"))[g].nunique().max() == 1 for g in groups
        )
    G, V = min(rows[g].nunique() for g in groups), 0
    for sign, names in [(1, [g]) for g in groups] + [(-1, list(groups))] * (len(groups) - 1):
        sums = scores.groupby([rows[name] for name in names]).sum().to_numpy()
        V = V + sign * sums.T @ sums
    values, vectors = np.linalg.eigh(V)
    return np.sqrt(vectors**2 @ np.maximum(values, 0) * (n - 1) / (n - K) * G / (G - 1))


def drawn_panels(fewest_people):
    """Regions are the components, few movers make more, and few rows leave singletons."""
    return st.builds(
        panel,
        st.integers(0, 10**6),
        n_people=st.integers(fewest_people, 150),
        n_firms=st.integers(4, 50),
        moving=st.sampled_from([0.0, 0.05, 0.5]),
        kept=st.sampled_from([0.5, 1]),
        n_regions=st.integers(1, 3),
    )
