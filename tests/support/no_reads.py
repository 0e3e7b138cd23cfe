"""On a CPU, catches what would stall a GPU's stream or break a CUDA graph."""

from contextlib import contextmanager

import torch
from torch.overrides import TorchFunctionMode, _pop_mode_temporarily
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves


class HostRead(AssertionError):
    pass


class _Methods(TorchFunctionMode):
    """These reach a tensor's memory without any operator."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in (
            torch.Tensor.tolist,
            torch.Tensor.numpy,
            torch.Tensor.__array__,
        ):
            raise HostRead(function)
        return function(*args, **kwargs or {})


class _Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.shapes = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        tags = set(operator.tags)
        if operator is torch.ops.aten.index.Tensor:  # Only a mask makes it dynamic.
            reads = any(i is not None and i.dtype == torch.bool for i in args[1])
        else:
            reads = tags & {
                torch.Tag.data_dependent_output,
                torch.Tag.dynamic_output_shape,
            }
        # In inference mode, `item` and `is_nonzero` arrive before they are decomposed.
        if reads or operator.overloadpacket.__name__ in ("item", "is_nonzero"):
            raise HostRead(operator)
        result = operator(*args, **kwargs or {})
        outputs = [t.shape for t in tree_leaves(result) if isinstance(t, torch.Tensor)]
        self.shapes.append((str(operator), outputs))
        return result


@contextmanager
def no_host_reads():
    """Gives the operators that this thread ran in the block, with their shapes."""
    with _Methods(), _Operators() as operators:
        yield operators.shapes


def unwatched(function):
    """For what runs on the host here, where a GPU has a kernel."""

    def call(*args, **kwargs):
        with _pop_mode_temporarily(), _disable_current_modes():
            return function(*args, **kwargs)

    return call
