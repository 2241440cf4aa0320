"""The graph in which a larger effect links the levels of another, and a solver for its Laplacian.

People who move link firms. Weak links make the Laplacian ill-conditioned, and a few far ones make
its exact factor dense. So elimination replaces each clique by a random tree that has its mean, as
in Kyng and Sachdeva's approximate Cholesky factorisation.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain
from typing import Self

import numpy as np

from dgd.jit import LANES, add_lanes, inlined_kernel, kernel, lanes_at, put_lanes, zero_lanes
from dgd.rows import Array, Floats
from dgd.rows.randomness import scramble
from dgd.solvers.absorbed.pairs import Numbers, Part, compressed

NEGLIGIBLE = 1e-10  # the share of a level's weight that may be rounding error, once that is weighed
_WHOLE_CLIQUE = 4  # up to which the graph has all of its edges
_THINNED = 0.7  # the share of its room that a graph keeps
_NONE = 2**32 - 1


def edges_of(part: Part, levels: range, diagonal: Floats) -> Part:
    """Return the edges that eliminating a part's levels leaves among `levels`, numbered from 0."""
    ends, weights = _edges(part, levels.start, levels.stop, diagonal)
    return compressed(range(len(levels)), 0, [(ends, weights)], [], len(levels))


def joined(parts: Iterable[Part], n_levels: int, room: int) -> Part:
    """Return the sum of some graphs, or one like it that has `room` for its edges."""
    graphs, size = list[Part](), 0
    for seed, part in enumerate(chain(parts, [None])):
        graphs += [part] if part else []
        if not part or sum(len(each.columns) for each in graphs) > min(2 * size, size + room // 2):
            graphs = [compressed(range(n_levels), 0, [], graphs, n_levels)]
            if len(graphs[0].columns) > room:
                graphs = [_thinned(graphs[0], _THINNED * room / n_levels, seed)]
            size = len(graphs[0].columns)
    return graphs[0]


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
        place = order.argsort().astype(np.uint32)
        return cls(edges, order, *_factorise(edges, order, place, NEGLIGIBLE * diagonal))

    def times(self, values: Floats) -> Floats:
        return _times(self.edges, values)

    def approximate(self, right_sides: Floats) -> Floats:
        """Return about the solution for each of `LANES` columns."""
        return _solve(self.order, self.inverse_pivots, self.factor, right_sides)


@kernel
def _add_tree(
    nodes: Array, weights: Floats, total: float, seed: int, ends: Array, sampled: Floats
) -> None:
    """Write one edge for each node but the heaviest, to a heavier one. Sorts both by weight."""
    n = gap = len(nodes)
    while gap > 1:  # Shell's sort
        gap = gap // 3 + 1 if gap > 12 else 1
        for i in range(gap, n):
            node, weight, at = nodes[i], weights[i], i
            while at >= gap and weights[at - gap] > weight:
                nodes[at], weights[at], at = nodes[at - gap], weights[at - gap], at - gap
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
    start, starts, columns, common = part
    nodes, weights = np.empty(stop - first, np.uint32), np.empty(stop - first)
    size, count = 2 * len(columns), 0  # only what is used gets memory
    ends, sampled = np.empty((size, 2), np.uint32), np.empty(size)
    for row in range(len(starts) - 1):
        n, total = 0, diagonal[start + row]
        for at in range(starts[row], starts[row + 1]):
            if first <= columns[at] < stop:
                nodes[n], weights[n], n = columns[at] - first, common[at], n + 1
        if n > _WHOLE_CLIQUE:
            seed = scramble(0, start + row)
            _add_tree(nodes[:n], weights[:n], total, seed, ends[count:], sampled[count:])
            count += n - 1
            continue
        for i in range(n):
            for j in range(i):
                ends[count, 0], ends[count, 1] = min(nodes[i], nodes[j]), max(nodes[i], nodes[j])
                sampled[count], count = weights[i] * weights[j] / total, count + 1
    return ends[:count], sampled[:count]


@inlined_kernel
def root(parents: Numbers, level: np.uint32) -> np.uint32:
    """Return the level that stands for a set, in a forest of disjoint ones."""
    while parents[level] != level:
        parents[level] = parents[parents[level]]
        level = parents[level]
    return level


@kernel
def _thinned(graph: Part, density: float, seed: int) -> Part:
    """Keep about `density` edges for each level, with weights that make up for the others.

    An edge's chance follows its share of its ends' weights. Those of a spanning forest stay in
    any case. The graph's arrays are overwritten.
    """
    (_, starts, columns, weights), n = graph, len(graph.starts) - 1
    degrees, parents = np.zeros(n), np.arange(n).astype(np.uint32)
    for row in range(n):
        for at in range(starts[row], starts[row + 1]):
            degrees[row] += weights[at]
            degrees[columns[at]] += weights[at]
    start, count, stream = np.uint64(0), np.uint64(0), scramble(seed, 0)
    for row in range(n):
        for at in range(start, starts[row + 1]):
            other, weight = columns[at], weights[at]
            chance = min(density * weight * (1 / degrees[row] + 1 / degrees[other]), 1.0)
            first, second = root(parents, np.uint32(row)), root(parents, other)
            parents[first] = second
            if first != second or scramble(stream, int(at)) * 2.0**-62 < chance:
                columns[count], weights[count] = other, weight / (chance if first == second else 1)
                count += np.uint64(1)
        start, starts[row + 1] = starts[row + 1], count
    return Part(0, starts, columns[:count].copy(), weights[:count].copy())


@kernel
def _factorise(edges: Part, order: Numbers, place: Numbers, ridge: Floats) -> tuple[Floats, Part]:
    """Eliminate the levels in `order`. Each edge is listed under the end that goes first.

    The factor's rows and columns are places in that order.
    """
    n = len(order)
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
            columns, shares = _doubled(columns), _doubled(shares)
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
            at, a, b = free[i], ends[i, 0], ends[i, 1]
            others[at], held[at], links[at], heads[a] = b, sampled[i], heads[a], at
        inverse_pivots[own] = 1 / (total + ridge[order[own]])
        for i in range(first, count):
            shares[i] /= total
    return inverse_pivots, Part(0, starts, columns[:count], shares[:count])


@kernel
def _doubled(values: Array) -> Array:
    result = np.empty(2 * len(values), values.dtype)
    for i in range(len(values)):
        result[i] = values[i]
    return result


@kernel
def _solve(order: Numbers, inverse_pivots: Floats, factor: Part, right_sides: Floats) -> Floats:
    _, starts, columns, shares = factor
    values, result = np.zeros_like(right_sides), np.empty_like(right_sides)
    for own in range(len(order)):
        value = lanes_at(values, LANES * own) + lanes_at(right_sides, LANES * order[own])
        put_lanes(values, LANES * own, inverse_pivots[own] * value)
        for at in range(starts[own], starts[own + 1]):
            add_lanes(values, LANES * columns[at], shares[at] * value)
    for own in range(len(order) - 1, -1, -1):
        value = lanes_at(values, LANES * own)
        for at in range(starts[own], starts[own + 1]):
            value += shares[at] * lanes_at(values, LANES * columns[at])
        put_lanes(values, LANES * own, value)
        put_lanes(result, LANES * order[own], value)
    return result


@kernel
def _times(edges: Part, values: Floats) -> Floats:
    (_, starts, columns, weights), result = edges, np.zeros_like(values)
    for row in range(len(values)):
        opposite, total = -1.0 * lanes_at(values, LANES * row), zero_lanes()
        for at in range(starts[row], starts[row + 1]):
            flow = weights[at] * (lanes_at(values, LANES * columns[at]) + opposite)
            add_lanes(result, LANES * columns[at], flow)
            total += flow
        add_lanes(result, LANES * row, -1.0 * total)
    return result
