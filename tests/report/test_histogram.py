"""The histogram behind the report's charts."""

import numpy as np

from dgd.report.histogram import Histogram


def test_the_report_bins_every_row():
    x, y = np.random.default_rng(0).standard_cauchy((2, 3000)) + 1e6
    whole, parts = Histogram(), [Histogram() for _ in range(3)]
    whole.add(x, y, np.ones(3000))
    for part, rows in zip(parts, np.split(np.argsort(x), 3), strict=True):
        part.add(x[rows], y[rows], np.ones(1000))
    parts[0].merge(parts[2])
    parts[0].merge(parts[1])
    assert parts[0].axes == whole.axes
    assert (parts[0].weights == whole.weights).all()
    assert whole.weights.sum() == 3000
