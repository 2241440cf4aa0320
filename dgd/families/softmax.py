"""The multinomial family: logistic regression on more than two classes."""

from dataclasses import dataclass

import scipy  # which loads `special` on first use

from dgd.families.binomial import Binomial
from dgd.rows import Floats

MOST_CLASSES = 1000


@dataclass(frozen=True)
class Softmax(Binomial):
    """Each class has a margin m, and a row's loss is log Σ exp(m) less its own class's margin.

    That is no function of one margin, so `stats.softmax` computes it in place of `loss`.
    """

    n_margins: int

    def mean(self, margins: Floats) -> Floats:
        """Return each class's probability."""
        return scipy.special.softmax(margins, axis=-1)


def family_of(n_classes: int) -> Binomial:
    return Binomial() if n_classes == 2 else Softmax(n_classes)
