"""Ordinary least squares."""

from dgd.core.randomness import RandomState
from dgd.models.base import LearningRate
from dgd.models.regressor import SquaredLossModel


class LinearRegression(SquaredLossModel):
    """Minimise ½·mean((Xθ − y)²) over data of any size.

    Args:
        fit_intercept: Whether to fit an intercept.
        solver: "normal" (XᵀX in one pass), "gd", "minibatch" or "sgd". "auto" is "normal" where
            XᵀX fits in `dgd.memory`, else "gd".
        learning_rate: "auto" needs no tuning and no scaling. A number, or a function of the
            update count, gives the textbook update θ ← θ − rate·Xᵀ(Xθ − y)/m.
        max_iter: Iterations of "gd" (default 1,000), or epochs (default 100).
        tol: How small the gradient must get, in any units. 0 runs exactly `max_iter` iterations.
        batch_size: Rows per update of "minibatch". By default, one chunk.
        shuffle: Whether "sgd" and "minibatch" take rows in a new order each epoch.
        random_state: The seed of that order.

    Attributes:
        coef_, intercept_: Shaped as in scikit-learn.
        solver_: The solver that ran.
        n_iter_, n_passes_, converged_: Iterations, reads of the rows, and whether `tol` was met.
        history_: "loss", "gradient_norm" and "seconds" after each iteration.
    """

    def __init__(
        self,
        *,
        fit_intercept: bool = True,
        solver: str = "auto",
        learning_rate: LearningRate = "auto",
        max_iter: int | None = None,
        tol: float | None = None,
        batch_size: int | None = None,
        shuffle: bool = True,
        random_state: RandomState = None,
    ) -> None:
        self.fit_intercept = fit_intercept
        self.solver = solver
        self.learning_rate = learning_rate
        self.max_iter = max_iter
        self.tol = tol
        self.batch_size = batch_size
        self.shuffle = shuffle
        self.random_state = random_state
