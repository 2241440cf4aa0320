"""A seeded draw of few cases in which every pair of values meets.

A case is a dict that gives each axis one of its values. A pair is two (axis, value) items, sorted.
"""

import random
from itertools import combinations


def pairs_in(case):
    """Return all pairs of a case, or of a part of one."""
    return set(combinations(sorted(case.items()), 2))


def all_pairs(axes):
    """Return all pairs of values of two different axes."""
    items = sorted((axis, value) for axis in axes for value in axes[axis])
    return {(a, b) for a, b in combinations(items, 2) if a[0] != b[0]}


def draw(axes, meeting, seed, given=(), cost=lambda case: 0):
    """Return the `given` cases, and add cases greedily until all pairs that can meet have met.

    `meeting(case)` returns the pairs that a case, or a part of one, puts to the test.
    `cost(case)` is how many new pairs the draw would give up to avoid it.
    """
    rng, cases = random.Random(seed), list(given)

    def shuffled(items):  # Python promises the same numbers in every version only for random()
        return sorted(sorted(items), key=lambda _: rng.random())

    def can_meet(pair, part):
        """Return whether the pair meets in some case that begins with `part`."""
        if pair not in meeting(part):
            return False
        axis = next((axis for axis in axes if axis not in part), None)
        return axis is None or any(can_meet(pair, part | {axis: value}) for value in axes[axis])

    unmet = {pair for pair in all_pairs(axes) if can_meet(pair, dict(pair))}
    unmet = unmet.difference(*map(meeting, cases))
    while unmet:
        # The longest axes need the most cases, so their pairs go first.
        pair = max(shuffled(unmet), key=lambda pair: sum(len(axes[axis]) for axis, _ in pair))
        case = dict(pair)
        for axis in shuffled(axes.keys() - case):
            longer = (case | {axis: value} for value in shuffled(axes[axis]))
            allowed = (each for each in longer if can_meet(pair, each))
            case = max(allowed, key=lambda each: len(meeting(each) & unmet) - cost(each))
        cases.append({axis: case[axis] for axis in axes})
        unmet -= meeting(case)
    return cases
