"""A seeded draw of few cases in which every pair of values meets.

A case is a dict that gives each axis one of its values. `excluded` says of a case, or of a part of
one, that it must not be drawn.
"""

import random
from itertools import combinations


def pairs_in(case):
    """Return the pairs of (axis, value) that meet in a case."""
    return set(combinations(sorted(case.items()), 2))


def possible_pairs(axes, excluded):
    """Return the pairs that meet in some case that is not excluded."""
    values = sorted((axis, value) for axis in axes for value in axes[axis])
    pairs = (pair for pair in combinations(values, 2) if pair[0][0] != pair[1][0])
    return {pair for pair in pairs if _can_complete(dict(pair), axes, excluded)}


def draw(axes, excluded, seed, given=()):
    """Return the `given` cases, and add cases greedily until all possible pairs have met."""
    rng, cases = random.Random(seed), list(given)
    unmet = possible_pairs(axes, excluded).difference(*map(pairs_in, cases))

    def shuffled(items):  # Python promises the same numbers in every version only for random()
        return sorted(sorted(items), key=lambda _: rng.random())

    while unmet:
        # The longest axes need the most cases, so their pairs go first.
        case = dict(max(shuffled(unmet), key=lambda pair: sum(len(axes[a]) for a, _ in pair)))
        for axis in shuffled(axes.keys() - case):
            longer = (case | {axis: value} for value in shuffled(axes[axis]))
            allowed = (each for each in longer if _can_complete(each, axes, excluded))
            case = max(allowed, key=lambda each: len(pairs_in(each) & unmet))
        cases.append({axis: case[axis] for axis in axes})
        unmet -= pairs_in(case)
    return cases


def _can_complete(part, axes, excluded):
    if excluded(part):
        return False
    axis = next((axis for axis in axes if axis not in part), None)
    return axis is None or any(_can_complete(part | {axis: v}, axes, excluded) for v in axes[axis])
