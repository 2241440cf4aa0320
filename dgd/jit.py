"""How kernels are compiled, and the processor instructions that numba lacks."""

import hashlib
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
from numba.extending import intrinsic, overload

Function = TypeVar("Function", bound=Callable[..., Any])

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
def add_four_doubles(_: Any, total: Any, at: Any, values: Any, first: Any, factor: Any) -> Any:
    """total[at:at + 4] += factor · values[first:first + 4], all at once. Both are contiguous."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        four = ir.VectorType(ir.DoubleType(), 4).as_pointer()
        arrays = (
            context.make_array(signature.args[j])(context, builder, arguments[j]) for j in (0, 2)
        )
        target, source = (
            builder.bitcast(builder.gep(array.data, [offset]), four)
            for array, offset in zip(arrays, arguments[1:4:2], strict=True)
        )
        factors = ir.Constant(four.pointee, ir.Undefined)
        for lane in range(4):
            factors = builder.insert_element(factors, arguments[4], ir.IntType(32)(lane))
        scaled = builder.fmul(builder.load(source, align=8), factors)
        sums = builder.fadd(builder.load(target, align=8), scaled)
        builder.store(sums, target, align=8)

    return numba.void(total, numba.uint64, values, numba.uint64, numba.float64), generate


@intrinsic
def doubles_at(_: Any, address: Any) -> Any:
    """Return a pointer to float64. Its caller must keep the memory alive."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], ir.DoubleType().as_pointer())

    return numba.types.CPointer(numba.float64)(numba.int64), generate
