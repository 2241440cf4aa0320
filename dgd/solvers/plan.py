"""The rules of cost and memory, and the pure function that picks a solver by them."""

import math
import sys
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Self

from dgd import thresholds
from dgd.errors import DoesNotFit, format_bytes
from dgd.families.base import Family
from dgd.rows import Grid, Layout, Passes, Schema
from dgd.rows.tile import fits_one_tile
from dgd.solvers.penalty import Penalty
from dgd.solvers.settings import Settings, Solver
from dgd.stats.columns import dense_part
from dgd.stats.sparse_moments import scatter_bytes

# Copies that are held at once: of XᵀX, of the rows of wide data, and of θ.
_CHOLESKY_COPIES, _FULL_COPIES, _QR_COPIES, _MERGING_COPIES = 2, 4, 5, 6
_ROW_COPIES, _THETA_COPIES = 5, 12
_TARGET_COPIES = 8  # of θ, in a direct solve

_OBJECT_BYTES = 1024  # what Python takes for a total, besides its numbers
VALIDATION_COPIES = 4  # besides those of a solve: all rows, a fold, the rest, and a training set

_FEWEST_WIDE = 256  # features. Below it XᵀX costs nothing, and a model that keeps it can do more
_MOST_FILLED = 2**22  # values, if sparse rows have to be made dense
_MOST_STREAMED_FEATURES = 1000
_SMALL_BYTES = 2**26
_MOST_SAMPLED_FEATURES, _MOST_SAMPLED_SPARSE = 4096, 1024
_MOST_SAMPLED_FOR_L1 = 256  # its rotation is made anew for each step
_FEW_PAIRS, _MOST_PAIRS = 10, 200  # that a descent remembers
_NEGLIGIBLE = 2e7  # operations, which take as long as starting a few passes
_OPERATIONS_PER_READ = 36  # by BLAS, in the time that a pass takes for one value
_HEAD_SHARE, _HEAD_ROWS_PER_FEATURE, _ROBUST_ROWS_PER_FEATURE = 16, 200, 50
_NEWTON_ROWS_PER_FEATURE = 100
_MOST_BATCHES = 64
_MOST_IN_LOCKSTEP = 600  # features
_FEW_FOR_SOFTMAX, _SOFTMAX_OPERATIONS = 100, 2e9  # coefficients, and the cost of one Hessian
_SPAN_ROWS, _SPAN_PASSES = 100, 2  # for each entry of a Hessian in the span of θ, and its most cost
N_STRATA = 16  # of the sample of a quantile fit
_STRATUM = 1500  # rows that each keeps, besides some for each term
_PROGRAM_BYTES = 300  # for each row of a linear program, besides its features

# Files without an index count as one endless block.
_UNPARSED = Layout(Grid([0], sys.maxsize), Grid([0], sys.maxsize))


class Method(Enum):
    """The algorithms. `Solver` has the names under which users ask for them."""

    NORMAL = auto()
    WIDE = auto()
    CONJUGATE = auto()
    NEWTON = auto()
    QUASI_NEWTON = auto()
    SOFTMAX = auto()
    TEXTBOOK = auto()
    QUANTILE = auto()
    HUBER = auto()


@dataclass(frozen=True)
class Shape:
    """The sizes that costs depend on."""

    schema: Schema
    layout: Layout
    memory: int

    @classmethod
    def of(cls, passes: Passes) -> Self:
        layout = passes.layout if passes.n_rows < math.inf else _UNPARSED
        return cls(passes.schema, layout, passes.memory)

    @property
    def n_columns(self) -> int:
        return self.schema.n_features + self.schema.n_targets

    @property
    def scatter_bytes(self) -> int:
        return scatter_bytes(self.schema)

    @property
    def qr_bytes(self) -> int:
        return _QR_COPIES * self.scatter_bytes + self._targets_bytes

    @property
    def _targets_bytes(self) -> int:
        """What a direct solve holds for the targets after the first, besides their moments."""
        return _TARGET_COPIES * 8 * (self.schema.n_features + 1) * (self.schema.n_targets - 1)

    @property
    def wide_bytes(self) -> int:
        return _ROW_COPIES * 8 * self.layout.n_rows * self.n_columns + self._targets_bytes

    def n_eliminated(self, smooth: bool) -> int:
        """Return how many levels of a large category stay out of the dense part of XᵀX."""
        largest = max(self.schema.category_sizes, default=0)
        return largest if smooth and largest >= thresholds.MANY_LEVELS else 0

    def direct_bytes(self, smooth: bool, extra_copies: int = 0) -> int:
        """Return the memory for a solve from XᵀX, with some whole copies of it besides."""
        copies = _CHOLESKY_COPIES if smooth and not self.schema.n_sparse else _FULL_COPIES
        one = scatter_bytes(self.schema, self.n_eliminated(smooth and not extra_copies))
        return (copies + extra_copies) * one + self._targets_bytes

    @property
    def folds_at_once(self) -> int:
        """How many folds a pass may sum the moments of, leaving room to merge and to solve."""
        each = self.scatter_bytes + _OBJECT_BYTES + 24 * self.n_columns
        free = min(self.memory // 2, self.memory - self.direct_bytes(False, extra_copies=1))
        room = max(free // each, 1)
        return max(room - room.bit_length(), 1)  # the training sets on their way take the others

    @property
    def penalties_at_once(self) -> int:
        """For how many penalties to hold θ: as much as XᵀX takes, or a tile."""
        p, k = self.schema.n_features, self.schema.n_targets
        return max(p // k, 2**16 // (p * k), 1)

    def paths_at_once(self, n_penalties: int) -> int:
        """Return how many folds can be fitted side by side, each penalty with its own Hessian."""
        if self.schema.n_features > _MOST_IN_LOCKSTEP:
            return 0
        return max(self.memory // (2 * n_penalties * 8 * (self.schema.n_features + 1) ** 2) - 1, 0)

    def require(self, needed: int) -> None:
        """Raise if a direct solve that needs so many bytes does not fit."""
        if needed > self.memory:
            raise DoesNotFit(
                f"A direct solve needs {format_bytes(needed)} for these {self.schema.n_features:,} "
                f"features (XᵀX alone is {format_bytes(self.scatter_bytes)}), but dgd.memory is "
                f"{format_bytes(self.memory)}. Use solver='gd', or raise dgd.memory."
            )

    def direct_pays(self, smooth: bool, extra_copies: int = 0) -> bool:
        """Tell whether XᵀX fits, and costs less to factor than hundreds of sparse passes."""
        size = self.schema.n_features + 1
        head = size - self.n_eliminated(smooth and not extra_copies)
        operations = head**2 * (size - 2 / 3 * head)
        limit = max(2e10, 1000 * self.layout.n_rows * self.schema.row_entries)
        slow = self.schema.n_sparse and operations > limit
        return not slow and self.direct_bytes(smooth, extra_copies) <= self.memory

    def newton_pays(self, smooth: bool) -> bool:
        """Tell whether exact Hessians fit, and cost less than the passes that they save."""
        n, p, entries = self.layout.n_rows, self.schema.n_features, self.schema.row_entries
        if self.direct_bytes(smooth, extra_copies=0 if smooth else 1) > self.memory:
            return False
        if self.schema.n_sparse:
            operations = n * entries**2 + (p - self.n_eliminated(smooth)) ** 2 * p / 10
            return operations <= max(10 * _NEGLIGIBLE, 20 * n * entries)
        return n * (p**2 + 2000) + p**3 <= 10 * _NEGLIGIBLE or (not smooth and p <= 500)

    def is_wide(self, smooth: bool) -> bool:
        """Tell whether to solve from the rows, because there are fewer of them than features."""
        n, p = self.layout.n_rows, self.schema.n_features
        if not smooth or p <= max(n, _FEWEST_WIDE) or self.wide_bytes > self.memory:
            return False
        return not self.schema.n_sparse or n * p <= _MOST_FILLED

    @property
    def sample_size(self) -> int:
        """The rows whose correlations precondition a descent, at a fraction of a pass. Or 0."""
        schema, p, n = self.schema, self.schema.n_features, self.layout.n_rows
        if schema.n_sparse:
            size, most = max(2000, 40 * p, 10 * n // schema.row_entries), _MOST_SAMPLED_SPARSE
        else:
            size = min(max(2000, 40 * p, 8 * n // max(p, 100)), n // 4)
            most = _MOST_SAMPLED_FEATURES
        size = n if n * p * p <= _NEGLIGIBLE else size
        fits = p <= most and _FULL_COPIES * self.scatter_bytes <= self.memory
        return size if fits and min(size, n) >= 2 * p else 0

    @property
    def correlations_are_expensive(self) -> bool:
        """Whether finding and factoring them takes longer than ten gradient passes."""
        p, n, size = self.schema.n_features, self.layout.n_rows, self.sample_size
        operations = min(size, n) * p**2 + 3 * p**3
        dense = size > 0 and not self.schema.n_sparse
        return dense and operations > 10 * max(_OPERATIONS_PER_READ * n * p, _NEGLIGIBLE)

    @property
    def dense(self) -> "Shape":
        """The shape of the dense columns alone, if there are any."""
        return replace(self, schema=dense_part(self.schema))

    @property
    def qr_is_cheap(self) -> bool:
        """Whether a QR pass over all columns costs less than doubts about them."""
        operations = (self.layout.n_rows + self.n_columns) * self.n_columns**2
        return operations <= 10 * _NEGLIGIBLE and self.qr_bytes <= self.memory

    def sample_bytes(self, stratum: int) -> int:
        """Return the memory for a quantile fit's sample and its program, if all strata are full."""
        row = 4 * (8 * self.schema.n_dense + 12 * self.schema.row_entries) + _PROGRAM_BYTES
        return row * min(N_STRATA * stratum, self.layout.n_rows)

    @property
    def largest_stratum(self) -> int:
        room, n = self.memory // 2, self.layout.n_rows
        return n if self.sample_bytes(n) <= room else room // self.sample_bytes(1)

    @property
    def theta_bytes(self) -> int:
        return 8 * self.schema.n_targets * (self.schema.n_features + 1)

    @property
    def n_pairs(self) -> int:
        """How many moves a descent remembers, with their changes of the gradient."""
        room = self.memory // (2 * self.theta_bytes)  # the cache of rows has a claim to it too
        return max(min(room // 16, _MOST_PAIRS), min(room // 2, _FEW_PAIRS), 1)


@dataclass(frozen=True)
class Plan:
    """How a fit is to run."""

    method: Method
    settings: Settings  # with the solver that runs, in place of "auto"
    nbytes: int  # the least memory in which it runs, besides the tiles that are being read
    keeps_rows: bool = False  # decoded rows are cached between passes
    resident: bool = False  # as one tile, so that a compiled loop can make many passes
    sample_size: int = 0  # rows whose correlations go into the preconditioner
    samples_dense: bool = False  # and not the sparse columns
    defers_correlations: bool = False  # until the descent proves slow without them
    head: range | None = None  # rows on which to make the first iterations
    hessian_share: float = 0.0  # of the rows, for the Hessian of a softmax in the span of θ
    batches: Grid | None = None  # minibatches, if each is worth a parallel pass of its own


def plan(
    shape: Shape, family: Family, penalty: Penalty, settings: Settings, direct: bool = True
) -> Plan:
    """Pick the fastest method that fits in memory, or the one that `settings` asks for.

    Without `direct`, "auto" picks a descent.
    """
    solver, smooth, schema = settings.solver, penalty.smooth, shape.schema
    resident = fits_one_tile(shape.layout.n_rows, schema)
    wide = shape.is_wide(smooth) and not penalty.spares_some
    if family.n_margins > 1:
        return _for_softmax(shape, smooth, settings, resident)
    if family.piecewise_linear or family.fits_scale:
        return _robust(shape, family, settings, resident)
    if solver is Solver.AUTO and not family.constant_hessian:
        solver = Solver.NEWTON if shape.newton_pays(smooth) else Solver.LBFGS
    elif solver is Solver.AUTO and direct and (wide or shape.direct_pays(smooth)):
        solver = Solver.NORMAL
    elif solver is Solver.AUTO:
        solver = Solver.GD if smooth else Solver.LBFGS
    settings = replace(settings, solver=solver)

    if solver is Solver.NORMAL and wide:
        return Plan(Method.WIDE, settings, shape.wide_bytes)
    vectors = (_THETA_COPIES + 2 * min(shape.n_pairs, _FEW_PAIRS)) * shape.theta_bytes
    if solver in (Solver.NORMAL, Solver.NEWTON):
        shape.require(nbytes := shape.direct_bytes(smooth))
        if solver is Solver.NEWTON:
            cold = not (settings.start and settings.start.theta[:, :-1].any())
            plain = smooth and cold and settings.tol and not (resident or family.constant_hessian)
            head = _head(shape, _NEWTON_ROWS_PER_FEATURE) if plain else None
            return Plan(Method.NEWTON, settings, nbytes + vectors, True, resident, head=head)
        # Categories are often nested, which takes further passes to confirm.
        small = shape.layout.n_rows * schema.row_bytes <= _SMALL_BYTES
        return Plan(
            Method.NORMAL, settings, nbytes, small and bool(schema.category_sizes), resident
        )

    if settings.rate is not None:
        method = Method.TEXTBOOK
    else:
        method = Method.CONJUGATE if family.constant_hessian and smooth else Method.QUASI_NEWTON
    sampled = shape
    if schema.n_dense and not (smooth and shape.sample_size):
        sampled = shape.dense
    usable = smooth or 0 < schema.n_dense <= _MOST_SAMPLED_FOR_L1
    sample_size = sampled.sample_size if usable else 0
    full_batch = smooth and not settings.stochastic
    plain = full_batch and not (
        resident or settings.start or penalty.standardize or schema.n_sparse
    )
    return Plan(
        method,
        settings,
        vectors + (_FULL_COPIES * sampled.scatter_bytes if sample_size else 0),
        keeps_rows=True,
        resident=resident,
        sample_size=sample_size,
        samples_dense=sampled is not shape,
        defers_correlations=full_batch and shape.correlations_are_expensive,
        head=_head(shape) if plain and method is Method.QUASI_NEWTON else None,
        batches=_large_batches(shape.layout, settings, resident),
    )


def _for_softmax(shape: Shape, smooth: bool, settings: Settings, resident: bool) -> Plan:
    """Take the whole Hessian if it costs little, or less than the passes that it saves."""
    n, size, solver = shape.layout.n_rows, shape.theta_bytes // 8, settings.solver
    if settings.stochastic or settings.rate is not None:
        raise ValueError(
            "Only binary classification is supported by 'sgd', 'minibatch' and a learning_rate, "
            f"and y has {shape.schema.n_targets:,} classes. Use solver='auto'."
        )
    hessians = _QR_COPIES * 8 * size**2
    if solver is Solver.AUTO:
        cheap = (n + size) * size**2 <= (1 if smooth else 20) * _SOFTMAX_OPERATIONS
        pays = cheap or size <= (_FEW_FOR_SOFTMAX if smooth else 5 * _FEW_FOR_SOFTMAX)
        solver = Solver.NEWTON if pays and hessians <= shape.memory else Solver.LBFGS
    settings = replace(settings, solver=solver)
    if solver is Solver.NEWTON:
        if hessians > shape.memory:
            raise DoesNotFit(
                f"solver='newton' needs {format_bytes(hessians)} for {size:,} coefficients, but "
                f"dgd.memory is {format_bytes(shape.memory)}. Use solver='auto'."
            )
        return Plan(Method.SOFTMAX, settings, hessians, True, resident)
    vectors = (_THETA_COPIES + 2 * min(shape.n_pairs, _FEW_PAIRS)) * shape.theta_bytes
    sample_size = min(shape.dense.sample_size, n) if smooth and shape.schema.n_dense else 0
    k, p = shape.schema.n_targets, shape.schema.n_features
    spanned = k * min(k, p + 1)
    n_rows = min(_SPAN_ROWS * spanned, n, _SPAN_PASSES * 4 * n * size // spanned**2)
    usable = sample_size and not shape.schema.n_sparse and n_rows >= 10 * spanned
    share = n_rows / n if usable and _QR_COPIES * 8 * spanned**2 <= shape.memory // 4 else 0.0
    return Plan(Method.SOFTMAX, settings, vectors, True, resident, sample_size, hessian_share=share)


def may_absorb(shape: Shape, family: Family, penalty: Penalty, settings: Settings) -> bool:
    """Tell whether a slow descent can take the fit that absorbs its categories."""
    schema, sizes = shape.schema, shape.schema.category_sizes
    plain = family.constant_hessian and not penalty and schema.n_targets == 1
    large = len(sizes) > 1 and sizes[-2] >= thresholds.MANY_LEVELS and sum(sizes) == schema.n_sparse
    if not (plain and large and settings.solver is Solver.AUTO and settings.tol):
        return False
    fits = _FULL_COPIES * 8 * schema.n_sparse * (schema.n_dense + 5) <= shape.memory
    return fits and not (shape.direct_pays(smooth=True) or shape.is_wide(smooth=True))


def streams(schema: Schema, file_bytes: int, memory: int, family: Family, solver: Solver) -> bool:
    """Tell whether to fit files while they are parsed, because one pass will mostly do."""
    direct = family.constant_hessian and solver in (Solver.AUTO, Solver.NORMAL)
    if not direct or file_bytes < thresholds.STREAM_BYTES or schema.levels:
        return False
    fits = Shape(schema, _UNPARSED, memory).qr_bytes <= memory
    return fits and schema.n_features <= _MOST_STREAMED_FEATURES


def merging_bytes(n_terms: int, n_targets: int) -> int:
    """Return the memory for joining the moments of two fits."""
    return 8 * n_terms * (_MERGING_COPIES * (n_terms + n_targets) + _TARGET_COPIES * n_targets)


def inverting_bytes(n_terms: int) -> int:
    """Return the memory for the covariance of all terms."""
    return _QR_COPIES * 8 * n_terms**2


def _robust(shape: Shape, family: Family, settings: Settings, resident: bool) -> Plan:
    """Plan a quantile or Huber fit. Each has one solver, which factors XᵀX."""
    n, p, size = shape.layout.n_rows, shape.schema.n_features, 0
    method, solver, nbytes = Method.HUBER, Solver.NEWTON, 2 * shape.direct_bytes(smooth=True)
    if family.piecewise_linear:
        method, solver, wanted = Method.QUANTILE, Solver.INTERIOR_POINT, _STRATUM + 20 * p
        size = min(n if n <= 4 * wanted else wanted, shape.largest_stratum)
        nbytes = 2 * max(nbytes, shape.sample_bytes(50 + 4 * p))
    if nbytes > shape.memory:
        raise DoesNotFit(
            f"This fit of {p:,} terms needs {format_bytes(nbytes)}, but dgd.memory is "
            f"{format_bytes(shape.memory)}. Use fewer terms, or raise dgd.memory."
        )
    plain = settings.tol > 0 and size < n // _HEAD_SHARE and not (resident or settings.start)
    plain &= shape.layout.unfiltered and not shape.schema.n_sparse
    head = _head(shape, _ROBUST_ROWS_PER_FEATURE) if plain else None
    return Plan(method, replace(settings, solver=solver), nbytes, True, resident, size, head=head)


def _head(shape: Shape, rows_per_feature: int = _HEAD_ROWS_PER_FEATURE) -> range | None:
    """Return the first rows, if a small share of them is enough to come near the optimum."""
    n, blocks = shape.layout.n_rows // _HEAD_SHARE, shape.layout.blocks
    if n < rows_per_feature * shape.schema.n_features:
        return None
    return range(blocks[len(blocks) // _HEAD_SHARE].start or n)


def _large_batches(layout: Layout, settings: Settings, resident: bool) -> Grid | None:
    if settings.solver is not Solver.MINIBATCH:
        return None
    if settings.batch_size is None:
        return layout.chunks.every(max(math.ceil(len(layout.chunks) / _MOST_BATCHES), 1))
    # A textbook batch counts the rows that a view keeps, which row numbers do not.
    countable = layout.unfiltered or settings.rate is None
    large = len(layout.blocks) > 1 and settings.batch_size >= layout.blocks.longest
    return (
        Grid.even(layout.n_rows, settings.batch_size)
        if countable and large and not resident
        else None
    )
