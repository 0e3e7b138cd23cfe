"""Loops over nodes are compiled by Numba, since NumPy's calls would outlast a pass.

Numba's cache notices a change only in a function's own file. So a compiled function
never calls one from another file.
"""

from collections.abc import Callable
from typing import TypeVar

from numba import njit

Function = TypeVar("Function", bound=Callable)


def compiled(function: Function) -> Function:
    try:
        return njit(cache=True)(function)
    except RuntimeError:  # There is no folder that the cache could be written to.
        return njit(function)
