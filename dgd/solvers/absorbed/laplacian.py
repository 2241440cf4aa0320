"""The graph in which a larger effect links the levels of another, and a solver for its Laplacian.

People who move link firms. Weak links make the Laplacian ill-conditioned, and a few far ones make
its exact factor dense. So elimination replaces each clique by a random tree that has its mean, as
in Kyng and Sachdeva's approximate Cholesky factorisation.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np

from dgd.jit import add_four_doubles, inlined_kernel, kernel
from dgd.rows import Array, Floats
from dgd.rows.randomness import scramble
from dgd.solvers.absorbed.pairs import Numbers, Part, compressed

LANES = 4  # right sides that are solved side by side
NEGLIGIBLE = 1e-10  # the share of a level's weight that may be rounding error, once that is weighed
_WHOLE_CLIQUE = 4  # up to which the graph has all of its edges
_NONE = 2**32 - 1


def edges_of(part: Part, levels: range, diagonal: Floats) -> Part:
    """Return the edges that eliminating a part's levels leaves among `levels`, numbered from 0."""
    ends, weights = _edges(part, levels.start, levels.stop, diagonal)
    return compressed(range(len(levels)), 0, [(ends, weights)], [], len(levels))


def joined(parts: Iterable[Part], n_levels: int) -> Part:
    return compressed(range(n_levels), 0, [], list(parts), n_levels)


@dataclass(frozen=True)
class Laplacian:
    """A graph, and its factor: each level in turn, with its shares for those that are left."""

    edges: Part
    order: Numbers
    inverse_pivots: Floats
    factor: Part

    @classmethod
    def of(cls, edges: Part, diagonal: Floats) -> Self:
        n = len(diagonal)
        degrees = np.diff(edges.starts).astype(np.int64) + np.bincount(edges.columns, minlength=n)
        order = np.lexsort([np.random.default_rng(0).random(n), degrees]).astype(np.uint32)
        return cls(edges, order, *_factorise(edges, order, NEGLIGIBLE * diagonal))

    def times(self, values: Floats) -> Floats:
        return _times(self.edges, values)

    def approximate(self, right_sides: Floats) -> Floats:
        """Return about the solution for each of `LANES` columns."""
        return _solve(self.order, self.inverse_pivots, self.factor, right_sides)


@inlined_kernel
def row_times(part: Part, row: int, values: Floats, first: int) -> tuple[float, ...]:
    """Return a row's product with `LANES` columns, which begin at the level `first`."""
    a = b = c = d = 0.0
    for at in range(part.starts[row], part.starts[row + 1]):
        j, w = np.uint64(np.int64(part.columns[at]) - first), part.weights[at]
        a, b = a + w * values[j, 0], b + w * values[j, 1]
        c, d = c + w * values[j, 2], d + w * values[j, 3]
    return a, b, c, d


@inlined_kernel
def add_row(part: Part, row: int, factors: Floats, own: int, total: Floats, first: int) -> None:
    """Add a row's weights times the row `own` of `factors` to the rows of its columns."""
    for at in range(part.starts[row], part.starts[row + 1]):
        j = np.uint64(LANES * (np.int64(part.columns[at]) - first))
        add_four_doubles(total, j, factors, np.uint64(LANES * own), part.weights[at])


@kernel
def _add_tree(
    nodes: Array, weights: Floats, total: float, seed: int, ends: Array, sampled: Floats
) -> None:
    """Write one edge for each node but the heaviest, to a heavier one. Sorts both by weight."""
    n = len(nodes)
    if n > 32:
        order = np.argsort(weights, kind="mergesort")
        nodes[:], weights[:] = nodes[order], weights[order]
    for i in range(1, n):
        node, weight, at = nodes[i], weights[i], i
        while at and weights[at - 1] > weight:
            nodes[at], weights[at], at = nodes[at - 1], weights[at - 1], at - 1
        nodes[at], weights[at] = node, weight
    heavier = 0.0
    for i in range(n - 1, 0, -1):  # `sampled` first has the weight of all that are heavier
        heavier += weights[i]
        sampled[i - 1] = heavier
    for i in range(n - 1):
        point, low, high = scramble(seed, i) * 2.0**-62 * sampled[i], i + 1, n - 1
        while low < high:
            middle = (low + high) // 2
            low, high = (middle + 1, high) if sampled[middle] > point else (low, middle)
        ends[i, 0], ends[i, 1] = min(nodes[i], nodes[low]), max(nodes[i], nodes[low])
        sampled[i] *= weights[i] / total


@kernel
def _edges(part: Part, first: int, stop: int, diagonal: Floats) -> tuple[Numbers, Floats]:
    longest = int(np.diff(part.starts).max())
    nodes, weights = np.empty(longest, np.uint32), np.empty(longest)
    size, count = 2 * len(part.columns), 0  # only what is used gets memory
    ends, sampled = np.empty((size, 2), np.uint32), np.empty(size)
    for row in range(len(part.starts) - 1):
        n, total = 0, diagonal[part.first + row]
        for at in range(part.starts[row], part.starts[row + 1]):
            if first <= part.columns[at] < stop:
                nodes[n], weights[n], n = part.columns[at] - first, part.weights[at], n + 1
        if n > _WHOLE_CLIQUE:
            seed = scramble(0, part.first + row)
            _add_tree(nodes[:n], weights[:n], total, seed, ends[count:], sampled[count:])
            count += n - 1
            continue
        for i in range(n):
            for j in range(i):
                ends[count, 0], ends[count, 1] = min(nodes[i], nodes[j]), max(nodes[i], nodes[j])
                sampled[count], count = weights[i] * weights[j] / total, count + 1
    return ends[:count], sampled[:count]


@kernel
def _factorise(edges: Part, order: Numbers, ridge: Floats) -> tuple[Floats, Part]:
    """Eliminate the levels in `order`. Each edge is listed under the end that goes first.

    The factor's rows and columns are places in that order.
    """
    n, place = len(order), np.argsort(order).astype(np.uint32)
    heads, others = np.full(n, _NONE, np.uint32), np.empty(len(edges.columns), np.uint32)
    links, held = np.empty_like(others), edges.weights.copy()
    for row in range(n):
        for at in range(edges.starts[row], edges.starts[row + 1]):
            a, b = place[row], place[edges.columns[at]]
            others[at], links[at], heads[min(a, b)] = max(a, b), heads[min(a, b)], at
    starts, inverse_pivots = np.zeros(n + 1, np.uint64), np.zeros(n)
    columns, shares = np.empty(4 * len(held) + n, np.uint32), np.empty(4 * len(held) + n)
    after, count = np.zeros(n, np.int64), 0
    free, ends, sampled = np.empty(n, np.uint32), np.empty((n, 2), np.uint32), np.empty(n)
    for own in range(n):
        if count + n > len(shares):
            columns, shares = np.concatenate((columns, columns)), np.concatenate((shares, shares))
        first, at, total = count, heads[own], 0.0
        while at != _NONE:
            if after[others[at]] <= first:
                columns[count], shares[count], free[count - first] = others[at], 0.0, at
                count += 1
                after[others[at]] = count
            shares[after[others[at]] - 1] += held[at]
            total, at = total + held[at], links[at]
        starts[own + 1] = count
        if not total > 0:  # the last level of a component keeps the value 0
            continue
        _add_tree(columns[first:count], shares[first:count], total, own, ends, sampled)
        for i in range(count - first - 1):
            at, (a, b) = free[i], ends[i]
            others[at], held[at], links[at], heads[a] = b, sampled[i], heads[a], at
        inverse_pivots[own] = 1 / (total + ridge[order[own]])
        shares[first:count] /= total
    return inverse_pivots, Part(0, starts, columns[:count], shares[:count])


@kernel
def _solve(order: Numbers, inverse_pivots: Floats, factor: Part, right_sides: Floats) -> Floats:
    values, result = np.empty_like(right_sides), np.empty_like(right_sides)
    for own in range(len(order)):
        for lane in range(LANES):
            values[own, lane] = right_sides[order[own], lane]
    for own in range(len(order)):
        add_row(factor, own, values, own, values, 0)
    for own in range(len(order) - 1, -1, -1):
        later = row_times(factor, own, values, 0)
        for lane in range(LANES):
            values[own, lane] = values[own, lane] * inverse_pivots[own] + later[lane]
            result[order[own], lane] = values[own, lane]
    return result


@kernel
def _times(edges: Part, values: Floats) -> Floats:
    """Sum differences, which unlike a diagonal less its row leave no rounding of a constant."""
    result, flow = np.zeros_like(values), np.empty((1, LANES))
    for row in range(len(values)):
        for at in range(edges.starts[row], edges.starts[row + 1]):
            other = edges.columns[at]
            for lane in range(LANES):
                flow[0, lane] = values[row, lane] - values[other, lane]
            add_four_doubles(result, np.uint64(LANES * row), flow, np.uint64(0), edges.weights[at])
            add_four_doubles(
                result, np.uint64(LANES * other), flow, np.uint64(0), -edges.weights[at]
            )
    return result
