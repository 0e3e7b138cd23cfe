"""A CPU's counterpart of a CUDA graph: the kernel calls of one pass, made again.

Each layer's weights push the interpreter out of the cache, so the Python between a
small model's kernels takes longer than they do. A replay has none.
"""

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from vllm_ssd.compat.inductor import noting_compiled_kernels
from vllm_ssd_kernels import native

# These are written in Python, so the calls that they make are recorded in their place.
_OPENED = "portable::linear", "vllm::unified_attention_with_output"
_ALLOCATIONS = "aten::empty", "aten::empty_like", "aten::new_empty"
_READS_VALUES = "aten::_local_scalar_dense", "aten::nonzero"


class CannotReplay(Exception):
    """The pass does something that a later one might do differently."""


class CpuGraph(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self._calls: list[Callable[[], Any]] = []  # Each gives 0 or None if it worked.
        self._tensors: list[Any] = []  # The C kernels hold only their addresses.

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Otherwise `torch.compile` would run the model uncompiled for this mode."""
        return True

    @contextmanager
    def capture(self) -> Iterator[None]:
        note = self._calls.append
        with self, native.noting_calls(note), noting_compiled_kernels(note):
            yield

    def replay(self) -> None:
        native.follow_thread_count()
        if any(map(operator.call, self._calls)):
            raise MemoryError("A kernel of the draft model has no memory.")

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = op._schema.name, kwargs or {}
        self._tensors += args, kwargs
        if name in _OPENED:
            with self:
                return op._op_dk(torch.DispatchKey.CPU, *args, **kwargs)
        if name in _READS_VALUES or op.namespace not in ("aten", "mkldnn"):
            raise CannotReplay(name)
        result = op(*args, **kwargs)
        self._tensors.append(result)
        if name not in _ALLOCATIONS and (new := _written(op, args, result)) is not None:
            self._calls.append(partial(_again, partial(op, *args, **kwargs), new))
        return result


def _written(op: Any, args: Any, result: Any) -> list[Tensor] | None:
    """The op's new tensors, or None if it gave only views and changed nothing."""
    if op._schema.is_mutable:
        return []
    given = {_memory(one) for one in tree_leaves(args) if isinstance(one, Tensor)}
    results = tree_leaves(result)
    return None if all(_memory(one) in given for one in results) else results


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _again(call: Callable[[], Any], results: list[Tensor]) -> None:
    for old, new in zip(results, tree_leaves(call()), strict=False):
        old.copy_(new)
