"""A table with a column of each kind that a formula tells apart, and an oracle for fits on it."""

import numpy as np
import pandas as pd

ZONE = "Europe/Oslo"


def trips(n=600, seed=0, zone=None):
    rng = np.random.default_rng(seed)
    start = pd.Timestamp("2026-03-20", tz=zone)
    frame = pd.DataFrame(
        {
            "id": np.arange(n) + 2**60,
            "price": rng.lognormal(2, 0.7, n),
            "x": rng.normal(size=n),
            "z": rng.uniform(-1, 3, n),
            "size": rng.integers(1, 5, n),
            "country": rng.choice(["DE", "FR", "NO", "it's"], n),
            "device": rng.choice(["app", "tv", "web"], n),
            "member": rng.random(n) < 0.4,
            "ts": start + pd.to_timedelta(rng.integers(0, 40 * 86_400, n), unit="s"),
        }
    )
    margin = np.log(frame.price) - 2 + frame.x * (frame.country == "FR") + (frame.device == "tv")
    frame["y"] = np.exp(0.3 * margin + rng.normal(0, 0.2, n))
    frame["clicked"] = (rng.random(n) < 1 / (1 + np.exp(-margin))).astype(int)
    frame["count"] = rng.poisson(np.exp(0.3 * margin))
    return frame


def matrices(formula, frame, **options):
    """Return y and X as formulaic makes them, with dgd's functions as pandas has them."""
    import formulaic

    parts = {"weekday": "dayofweek"} | {n: n for n in ("year", "month", "day", "hour", "dayofyear")}
    context = {name: lambda ts, part=part: getattr(ts.dt, part) for name, part in parts.items()}
    context |= {name: getattr(np, name) for name in ("log1p", "sqrt", "clip", "abs")}
    context |= {
        "cut": lambda x, breaks: pd.cut(
            x, [-np.inf, *breaks, np.inf]
        ).cat.remove_unused_categories(),
        "fill": lambda x, value: x.fillna(x.mean() if value == "mean" else value),
        "isna": lambda x: x.isna() * 1.0,
    }
    typed = frame.astype(dict.fromkeys(frame.select_dtypes([bool, object]), "category"))
    y, X = formulaic.model_matrix(formula, typed, context=context, **options)
    return y.iloc[:, 0].to_numpy(float), X.astype(float)
