"""The private names of PyTorch with which a pass on a CPU is recorded."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch._inductor.codecache import PyCodeCache
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._pytree import tree_leaves as tree_leaves

from vllm_ssd.compat.check import require

require(PyCodeCache, "modules")


def name_of(op: Any) -> str:
    """Such as "aten::empty", for any of its overloads."""
    return op._schema.name


def writes_its_arguments(op: Any) -> bool:
    return op._schema.is_mutable


def call_cpu_form(op: Any, *args: Any, **kwargs: Any) -> Any:
    """A dispatch mode does not see this call, but sees those that it makes."""
    return op._op_dk(torch.DispatchKey.CPU, *args, **kwargs)


@contextmanager
def noting_compiled_kernels(
    note: Callable[[Callable[[], Any]], None],
) -> Iterator[None]:
    """The kernels that `torch.compile` builds bypass the dispatcher. In this block,
    each call of one is also given to `note`, with its arguments."""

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
