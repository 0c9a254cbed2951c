"""Numba decorators with the compiler options that all kernels share."""

from collections.abc import Callable, Mapping
from typing import Any

from numba import njit

_OPTIONS = {"nogil": True, "fastmath": True, "error_model": "numpy", "no_cfunc_wrapper": True}


def jit_kernel[Function: Callable](function: Function) -> Function:
    """Compile `function` on its first call and cache it on disk. It runs without the GIL."""
    return _compile_cached(function, _OPTIONS)


def jit_strict_kernel[Function: Callable](function: Function) -> Function:
    """Like `jit_kernel`, but without fastmath: it rounds as the same expressions do in NumPy."""
    return _compile_cached(function, _OPTIONS | {"fastmath": False})


def jit_inline[Function: Callable](function: Function) -> Function:
    """Inline `function` into the kernels that call it. The result is not callable from Python."""
    return njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)(function)


def _compile_cached[Function: Callable](function: Function, options: Mapping[str, Any]) -> Function:
    try:
        return njit(cache=True, **options)(function)
    except RuntimeError:  # both the package directory and the user's cache directory are read-only
        return njit(**options)(function)
