"""Which twin replaces what in vLLM.

A twin replaces a whole launcher function where vLLM has one, and takes the same
parameters. Where a method launches the kernel itself, the twin replaces the kernel
and takes the grid, then the kernel's arguments.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, TypeVar

from vllm_ssd.compat.check import resolve

RUNNER = "vllm.v1.worker.gpu"

Grid = tuple[int, ...]
Function = TypeVar("Function", bound=Callable[..., Any])


class Kernel:
    """Launches a function as Triton does a kernel: `kernel[grid](...)`."""

    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function

    def __getitem__(self, grid: Grid) -> Callable[..., None]:
        return partial(self._function, grid)


Twin = Callable[..., Any] | Kernel
TWINS: dict[str, Twin] = {}


def replaces_launcher(module: str) -> Callable[[Function], Function]:
    """Register a function as the twin of its namesake in `module`."""

    def register(function: Function) -> Function:
        TWINS[f"{module}.{function.__name__}"] = function
        return function

    return register


def replaces_kernel(name: str) -> Callable[[Function], Function]:
    """Register a function as the twin of the Triton kernel `name`."""

    def register(function: Function) -> Function:
        TWINS[name] = Kernel(function)
        return function

    return register


@cache
def original(name: str) -> Any:
    """vLLM's own function or kernel, before or after `install`.

    A module global would not do: `register_kernels` rebinds those in every module.
    """
    return resolve(name)
