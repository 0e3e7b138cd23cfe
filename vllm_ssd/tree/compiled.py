"""Loops over nodes are compiled by Numba, since NumPy's calls would outlast a pass."""

import hashlib
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from numba import njit
from numba.extending import is_jitted

Function = TypeVar("Function", bound=Callable)


def compiled(function: Function) -> Function:
    # Numba's cache notices a change only in a function's own file. It is filed under
    # this name, so the name must change with whatever that file imports.
    function.__qualname__ += f"_{_digest(function.__globals__)}"
    try:
        return njit(cache=True)(function)
    except RuntimeError:  # There is no folder that the cache could be written to.
        return njit(function)


def _digest(names: dict[str, Any]) -> str:
    """Of a module's numbers, and of the files of its compiled functions."""
    digest = hashlib.blake2b(digest_size=6)
    for value in names.values():
        if is_jitted(value):
            digest.update(Path(inspect.getfile(value.py_func)).read_bytes())
            digest.update(value.__qualname__.encode())
        elif isinstance(value, int | float):
            digest.update(repr(value).encode())
    return digest.hexdigest()
