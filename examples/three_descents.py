"""Batch, stochastic and mini-batch descent from the same start, at the same rate."""

import numpy as np
from plotting import plot_losses

import dgd

data = dgd.make_regression(2000, 5, noise=0.1, random_state=0)
start = np.random.default_rng(0).normal(0, 0.1, 5)
textbook = {"learning_rate": 0.1, "max_iter": 100, "tol": 0, "shuffle": False}
runs = {
    "batch": {"solver": "gd"},
    "row by row": {"solver": "sgd"},
    "batches of 20": {"solver": "minibatch", "batch_size": 20},
}
models = {}
print(f"{'descent':<14} {'seconds':>8} {'loss':>9}  largest error in a weight")
for name, settings in runs.items():
    model = dgd.LinearRegression(fit_intercept=False, **textbook, **settings)
    model.fit(data, coef_init=start)  # the first fit loads the compiled kernels
    models[name] = model.fit(data, coef_init=start)
    seconds, loss = model.history_["seconds"][-1], model.history_["loss"][-1]
    print(f"{name:<14} {seconds:>8.4f} {loss:>9.6f}  {abs(model.coef_ - data.coef).max():.4f}")

plot_losses(models, "Three descents on 2,000 × 5", "three_descents.png")
