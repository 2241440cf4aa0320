"""More columns than rows: descent and dgd's direct solver beside the p × p normal equation."""

import time

import numpy as np
from plotting import plot_losses

import dgd

truth = {"features": "normal", "coef_range": (0, 100), "intercept": 42, "noise": 10}
X, y = (array.compute() for array in dgd.make_regression(1000, 5000, **truth).to_dask())

print(f"{'method':<26} {'seconds':>8} {'training R²':>12} {'‖coef‖':>10}")
started = time.perf_counter()
A = np.c_[X, np.ones(len(X))]
theta = np.linalg.solve(A.T @ A, A.T @ y)  # singular: rounding picks one of the many solutions
seconds, r2 = time.perf_counter() - started, 1 - np.mean((A @ theta - y) ** 2) / y.var()
norm = np.linalg.norm(theta[:-1])
print(f"{'textbook normal equation':<26} {seconds:>8.2f} {r2:>12.9f} {norm:>10.1f}")

models = {}
for solver in "gd", "normal":
    dgd.LinearRegression(solver=solver).fit(X, y)  # the first fit loads the compiled kernels
    model = models[solver] = dgd.LinearRegression(solver=solver).fit(X, y)
    seconds, norm = model.history_["seconds"][-1], np.linalg.norm(model.coef_)
    print(f"{'dgd, ' + solver:<26} {seconds:>8.2f} {model.score(X, y):>12.9f} {norm:>10.1f}")

plot_losses({"gd": models["gd"]}, "Gradient descent on 1,000 × 5,000", "wide.png")
