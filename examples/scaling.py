"""Boston house prices: a fixed learning rate needs scaled columns, and "auto" does not."""

from pathlib import Path

import numpy as np
from plotting import plot_losses

import dgd

table = np.loadtxt(Path(__file__).parents[1] / "data/boston.csv", delimiter=",", skiprows=1)
table = table[table[:, -1] < 50]  # prices were capped at 50
table = table[np.random.RandomState(666).permutation(len(table))]
raw = [dgd.Dataset(rows[:, :-1], rows[:, -1]) for rows in (table[98:], table[:98])]
scaler = dgd.StandardScaler().fit(raw[0])
scaled = [scaler.transform(part) for part in raw]

runs = {
    "normal equation": (raw, {"solver": "normal"}),
    "raw, rate 0.02": (raw, {"learning_rate": 0.02}),
    "raw, rate 2e-6": (raw, {"learning_rate": 2e-6, "max_iter": 10_000, "tol": 0}),
    "raw, rate 2e-6, longer": (raw, {"learning_rate": 2e-6, "max_iter": 1_000_000, "tol": 0}),
    "scaled, rate 0.02": (scaled, {"learning_rate": 0.02, "max_iter": 10_000, "tol": 0}),
    'raw, "auto"': (raw, {"solver": "gd"}),
}
models = {}
print(f"{'fit':<24} {'iterations':>10} {'test R²':>13}")
for name, ((train, test), settings) in runs.items():
    try:
        model = models[name] = dgd.LinearRegression(**settings).fit(train)
        print(f"{name:<24} {model.n_iter_:>10,} {model.score(test):>13.10f}")
    except dgd.DivergenceError as error:
        print(f"{name:<24} diverges; a rate of {error.learning_rate:g} would work")

plot_losses(models, "Boston house prices", "scaling.png", x_scale="log")
