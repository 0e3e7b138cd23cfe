"""The kernels that `torch.compile` builds for a CPU, which bypass the dispatcher."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch._inductor.codecache import PyCodeCache

from vllm_ssd.compat.check import require

require(PyCodeCache, "modules")


@contextmanager
def noting_compiled_kernels(
    note: Callable[[Callable[[], Any]], None],
) -> Iterator[None]:
    """In this block, each call of one is also given to `note`, with its arguments."""

    def noted(kernel: Callable[..., None], *args: Any) -> None:
        note(partial(kernel, *args))
        kernel(*args)

    kernels = [
        (module, name, kernel)
        for module in PyCodeCache.modules
        for name, kernel in vars(module).items()
        if name.startswith("cpp_fused")
    ]
    for module, name, kernel in kernels:
        setattr(module, name, partial(noted, kernel))
    try:
        yield
    finally:
        for module, name, kernel in kernels:
            setattr(module, name, kernel)
