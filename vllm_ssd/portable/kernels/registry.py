"""Which twin replaces what in vLLM.

A twin replaces a whole launcher function where vLLM has one, and takes the same
parameters. Where a method launches the kernel itself, the twin replaces the kernel
and takes the grid, then the kernel's arguments.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, TypeVar

from vllm_ssd.compat.check import require_parameters, require_signature, resolve

RUNNER = "vllm.v1.worker.gpu"

Grid = tuple[int, ...]
Function = TypeVar("Function", bound=Callable[..., Any])


class Kernel:
    """Launches a function as Triton does a kernel: `kernel[grid](...)`."""

    def __init__(self, function: Callable[..., None], parameters: str) -> None:
        self._function, self.parameters = function, parameters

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


def replaces_kernel(name: str, parameters: str) -> Callable[[Function], Function]:
    """Register a function as the twin of the Triton kernel `name`.

    `parameters` are the kernel's, which the twin takes under names of its own.
    """

    def register(function: Function) -> Function:
        TWINS[name] = Kernel(function, parameters)
        return function

    return register


def check_signatures() -> None:
    for name, twin in TWINS.items():
        if isinstance(twin, Kernel):
            require_parameters(original(name), twin.parameters)
        else:
            require_signature(original(name), twin)


@cache
def original(name: str) -> Any:
    """vLLM's own function or kernel, before or after `install`.

    A module global would not do: `register_kernels` rebinds those in every module.
    """
    return resolve(name)
