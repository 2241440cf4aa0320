"""How kernels are compiled, and the processor instructions that numba lacks."""

import hashlib
import operator
import re
from collections.abc import Callable
from functools import cache, cached_property
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.core.caching import FunctionCache, NullCache
from numba.core.runtime import rtsys
from numba.extending import (
    intrinsic,
    lower_builtin,
    models,
    overload,
    register_model,
    type_callable,
)

Function = TypeVar("Function", bound=Callable[..., Any])

LANES = 4

_FREE_SUMS = {"reassoc", "contract"}

_PACKAGE = Path(__file__).parent
_PROSE = re.compile(r'""".*?"""|#[^\n]*', re.DOTALL)
_IMPORT = re.compile(r"^from dgd\.([\w.]+) import", re.MULTILINE)
_COMPILED = re.compile(r"dgd\.jit|NamedTuple")


@cache
def _code(path: Path) -> str:
    """Return a source file without its comments, docstrings and blank lines."""
    lines = _PROSE.sub("", path.read_text("utf-8")).splitlines() if path.is_file() else []
    return "\n".join(filter(None, map(str.rstrip, lines)))


@cache
def _with_kernels(folder: Path, pattern: str) -> list[Path]:
    return [path for path in sorted(folder.glob(pattern)) if _COMPILED.search(_code(path))]


@cache
def _imported(path: Path) -> list[Path]:
    """Return the files with kernels that a file imports.

    Methods of a loss or of sparse rows are called without an import, so `families` and `rows` count
    as a whole.
    """
    files: list[Path] = []
    for module in _IMPORT.findall(_code(path)):
        folder, _, name = module.partition(".")
        pattern = "*" if folder in ("families", "rows") else name.replace(".", "/")
        files += _with_kernels(_PACKAGE / folder, f"{pattern}.py")
    return list(dict.fromkeys(files))


@cache
def _digest(file: str) -> str:
    """Hash the code that the kernels of `file` may call: numba's cache sees only their own file."""
    files = [Path(file), Path(__file__)]
    seen = set(files)
    for path in files:
        files += [found for found in _imported(path) if found not in seen]
        seen.update(_imported(path))
    return hashlib.sha256("".join(map(_code, files)).encode()).hexdigest()[:8]


class _Stored(FunctionCache):
    def load_overload(self, signature: Any, context: Any) -> Any:
        """Return the stored code, if any, without first importing all of numba's compiler."""
        rtsys.initialize(context)
        with self._guard_against_spurious_io_errors():
            return self._load_overload(signature, context)


class _Cache:
    """A kernel's files. They are looked for at its first call: most kernels are only imported."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    @cached_property
    def _files(self) -> Any:
        try:
            return _Stored(self._function)
        except RuntimeError:  # no folder is writable
            return NullCache()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._files, name)


def _compile(function: Function, fastmath: set[str] | bool, **options: Any) -> Function:
    function.__qualname__ += f"_{_digest(function.__code__.co_filename)}"
    options |= {"nogil": True, "error_model": "numpy", "fastmath": fastmath}
    options["no_cfunc_wrapper"] = True  # nothing calls it, and it takes time to compile
    compiled = numba.njit(**options)(function)
    compiled._cache = _Cache(function)  # noqa: SLF001  what cache=True sets
    return cast(Function, compiled)


def kernel(function: Function) -> Function:
    """Compile with sums free to vectorise. NaN and infinity still propagate."""
    return _compile(function, _FREE_SUMS)


def strict_kernel(function: Function) -> Function:
    """Compile with every operation rounded exactly as it is written."""
    return _compile(function, False)


def inlined_kernel(function: Function) -> Function:
    """A kernel that becomes part of each loop that calls it."""
    return _compile(function, _FREE_SUMS, inline="always")


def strict_inlined_kernel(function: Function) -> Function:
    """Inlined only after it is compiled, so that it stays strict inside any loop."""
    return _compile(function, False, forceinline=True)


def method(function: Function) -> Function:
    """In a kernel, `function(value, ...)` becomes the method of that name of a `NamedTuple`."""
    options = {"forceinline": True, "error_model": "numpy"}
    choose = overload(function, strict=False, jit_options=options)
    choose(lambda value, *_: getattr(value.instance_class, function.__name__))
    return function


@intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    """a·b + c with one rounding."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.fma(*arguments)

    return numba.float64(numba.float64, numba.float64, numba.float64), generate


@intrinsic
def prefetch(_: Any, address: Any) -> Any:
    """Start loading a cache line. An address outside any array is harmless."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        flag, pointer = ir.IntType(32), cgutils.voidptr_t
        kind = ir.FunctionType(ir.VoidType(), [pointer, flag, flag, flag])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        read, keep_close, data = flag(0), flag(3), flag(1)
        builder.call(function, [builder.inttoptr(arguments[0], pointer), read, keep_close, data])

    return numba.void(numba.int64), generate


@intrinsic
def doubles_at(_: Any, address: Any) -> Any:
    """Return a pointer to float64. Its caller must keep the memory alive."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], ir.DoubleType().as_pointer())

    return numba.types.CPointer(numba.float64)(numba.int64), generate


class _Lanes(numba.types.Type):
    """Four doubles in one register, for loops over scattered rows, which stay scalar otherwise.

    They add to each other, and a number multiplies them.
    """


_LANES, _VECTOR = _Lanes("lanes"), ir.VectorType(ir.DoubleType(), LANES)
register_model(_Lanes)(lambda manager, kind: models.PrimitiveModel(manager, kind, _VECTOR))


def _lanes_pointer(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    if signature.args[0].layout != "C":
        raise TypeError("Lanes are taken from contiguous arrays.")
    data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
    kind = ir.VectorType(context.get_data_type(signature.args[0].dtype), LANES)
    return builder.bitcast(builder.gep(data, [arguments[1]]), kind.as_pointer())


@intrinsic
def zero_lanes(_: Any) -> Any:
    return _LANES(), lambda *_: ir.Constant(_VECTOR, [0.0] * LANES)


@intrinsic
def lanes_at(_: Any, values: Any, at: Any) -> Any:
    """Return values.flat[at:at + 4], of float32 or float64."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        lanes = builder.load(_lanes_pointer(context, builder, signature, arguments), align=4)
        return builder.fpext(lanes, _VECTOR)

    return _LANES(values, numba.uint64), generate


@intrinsic
def put_lanes(_: Any, values: Any, at: Any, lanes: Any) -> Any:
    """values.flat[at:at + 4] = lanes."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], _lanes_pointer(context, builder, signature, arguments), align=8)

    return numba.void(values, numba.uint64, _LANES), generate


@intrinsic
def add_lanes(_: Any, values: Any, at: Any, lanes: Any) -> Any:
    """values.flat[at:at + 4] += lanes."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        place = _lanes_pointer(context, builder, signature, arguments)
        builder.store(builder.fadd(builder.load(place, align=8), arguments[2]), place, align=8)

    return numba.void(values, numba.uint64, _LANES), generate


@intrinsic
def transposed(_: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
    """Return the four columns of four rows of lanes."""

    def generate(context: Any, builder: Any, signature: Any, rows: Any) -> Any:
        def mixed(first: Any, second: Any, *order: int) -> Any:
            mask = ir.Constant(ir.VectorType(ir.IntType(32), LANES), list(order))
            return builder.shuffle_vector(first, second, mask)

        pairs = [
            [mixed(*rows[at : at + 2], j, j + 4, j + 2, j + 6) for at in (0, 2)] for j in (0, 1)
        ]
        columns = [mixed(*pair, j, j + 1, j + 4, j + 5) for j in (0, 2) for pair in pairs]
        return context.make_tuple(builder, signature.return_type, columns)

    return numba.types.UniTuple(_LANES, LANES)(a, b, c, d), generate


@type_callable(operator.add)
@type_callable(operator.iadd)
@type_callable(operator.mul)
def _type_of_arithmetic(_: Any) -> Any:
    return lambda first, second: _LANES if second == _LANES else None


@lower_builtin(operator.add, _Lanes, _Lanes)
@lower_builtin(operator.iadd, _Lanes, _Lanes)
def _sum_of_lanes(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    return builder.fadd(*arguments)


@lower_builtin(operator.mul, numba.types.Number, _Lanes)
def _multiple_of_lanes(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    factor = context.cast(builder, arguments[0], signature.args[0], numba.float64)
    factors = ir.Constant(_VECTOR, ir.Undefined)
    for lane in range(LANES):
        factors = builder.insert_element(factors, factor, ir.IntType(32)(lane))
    return builder.fmul(factors, arguments[1])
