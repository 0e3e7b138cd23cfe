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

from vllm_ssd.portable.pytorch import (
    TorchDispatchMode,
    call_cpu_form,
    name_of,
    noting_compiled_kernels,
    tree_leaves,
    writes_its_arguments,
)
from vllm_ssd_kernels import native

# These are written in Python, so the calls that they make are recorded in their place.
_PYTHON_OPS = "portable::linear", "vllm::unified_attention_with_output"
_ALLOCATIONS = "aten::empty", "aten::empty_like", "aten::new_empty"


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

    def check(self, output: Tensor) -> None:
        """A replay must write the output again, or some calls went unseen."""
        expected = output.clone()
        output.zero_()
        self.replay()
        if not torch.equal(output, expected):
            raise CannotReplay("Its replay gives another result.")

    def replay(self) -> None:
        native.follow_thread_count()
        if any(map(operator.call, self._calls)):
            raise MemoryError("A kernel of the draft model has no memory.")

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = name_of(op), kwargs or {}
        self._tensors += args, kwargs
        if name in _PYTHON_OPS:
            with self:
                return call_cpu_form(op, *args, **kwargs)
        if name == "aten::nonzero" or op.namespace not in ("aten", "mkldnn"):
            raise CannotReplay(name)
        result = op(*args, **kwargs)
        if not all(isinstance(one, Tensor) for one in tree_leaves(result)):
            raise CannotReplay(name)  # Python has read a value, and may act on it.
        self._tensors.append(result)
        if name not in _ALLOCATIONS and (new := _written(op, args, result)) is not None:
            self._calls.append(partial(_again, partial(op, *args, **kwargs), new))
        return result


def _written(op: Any, args: Any, result: Any) -> list[Tensor] | None:
    """The op's new tensors, or None if it gave only views and changed nothing."""
    if writes_its_arguments(op):
        return []
    given = {_memory(one) for one in tree_leaves(args) if isinstance(one, Tensor)}
    results = tree_leaves(result)
    return None if all(_memory(one) in given for one in results) else results


def _memory(tensor: Tensor) -> int:
    """oneDNN's packed weights hide their address, and have no views."""
    return id(tensor) if tensor.is_mkldnn else tensor.untyped_storage().data_ptr()


def _again(call: Callable[[], Any], results: list[Tensor]) -> None:
    for old, new in zip(results, tree_leaves(call()), strict=False):
        old.copy_(new)
