"""A bfloat16 linear layer for a CPU, which reads its weights once for a few rows.

oneDNN takes up to twice as long at the row counts of decoding and verifying. A row's
result does not depend on the other rows, so batching changes no token here.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from vllm_ssd_kernels import native

_AMX_STEP = 32  # Inputs that AMX takes at a time.


def _kernel(inputs: int) -> Callable[..., None] | None:
    if inputs % _AMX_STEP == 0 and native.has_amx():
        # An old compiler cannot build it.
        return native.load("bf16_linear_amx", 3, 3) or native.load("bf16_linear", 3, 3)
    return native.load("bf16_linear", 3, 3)


class Bf16Linear:
    @staticmethod
    def suits(weight: Tensor) -> bool:
        return (
            weight.dtype == torch.bfloat16
            and _kernel(weight.shape[1]) is not None
            and weight.shape[0] % native.PANEL == weight.shape[1] % 2 == 0
        )

    def __init__(self, weight: Tensor) -> None:
        kernel = _kernel(weight.shape[1])
        assert kernel
        self._kernel = kernel
        self._outputs, self._inputs = weight.shape
        pairs = weight.contiguous().view(torch.int32).unflatten(0, (-1, native.PANEL))
        self._weights = pairs.transpose(1, 2).clone(
            memory_format=torch.contiguous_format
        )

    def unpack(self) -> Tensor:
        pairs = self._weights.transpose(1, 2).flatten(0, 1)
        return pairs.contiguous().view(torch.bfloat16)

    def __call__(self, x: Tensor, bias: Tensor | None) -> Tensor:
        assert x.dtype == torch.bfloat16 and x.shape[-1] == self._inputs
        x, y = x.contiguous(), x.new_empty(*x.shape[:-1], self._outputs)
        self._kernel(
            x.data_ptr(),
            self._weights.data_ptr(),
            y.data_ptr(),
            x.numel() // self._inputs,
            self._inputs,
            self._outputs,
        )
        return y if bias is None else y.add_(bias)
