"""Results as text."""


def scores_line(scores: dict[str, float]) -> str:
    names = {"r2": "R²", "d2": "D²", "rmse": "RMSE", "mae": "MAE", "log_loss": "log loss"}
    return ", ".join(f"{names.get(name, name)} {value:.10g}" for name, value in scores.items())


def printable(text: str) -> str:
    """A name from the data must not act on the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)
