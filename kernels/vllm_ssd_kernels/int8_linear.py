"""An int8 linear layer for a drafter on a CPU, where weights are most of a pass.

A draft only has to be a good guess, so rounding it cannot change the output. PyTorch's
int8 operators are no quicker than bfloat16 at a dozen rows, hence a kernel in C.
"""

import torch
from torch import Tensor

from vllm_ssd_kernels import native

_GROUP = 64  # As in the C file.
_KERNEL = ("int8_linear", 4, 3)


class Int8Linear:
    """Weights have a scale for each output, and inputs one for each 64 values."""

    @staticmethod
    def suits(weight: Tensor) -> bool:
        return (
            weight.dtype == torch.bfloat16
            and native.load(*_KERNEL) is not None
            and weight.shape[0] % native.PANEL == weight.shape[1] % _GROUP == 0
        )

    def __init__(self, weight: Tensor) -> None:
        kernel = native.load(*_KERNEL)
        assert kernel
        self._kernel = kernel
        self._outputs, self._inputs = weight.shape
        self._scales = weight.abs().amax(dim=1).float().clamp(min=1e-20) / 127
        unsigned = ((weight / self._scales[:, None]).round_() + 128).to(torch.uint8)
        panels = unsigned.view(-1, native.PANEL, self._inputs // 4, 4)
        self._weights = panels.transpose(1, 2).contiguous()

    def unpack(self) -> Tensor:
        """The weights as they were rounded."""
        unsigned = self._weights.transpose(1, 2).reshape(self._outputs, self._inputs)
        return ((unsigned.float() - 128) * self._scales[:, None]).bfloat16()

    def __call__(self, x: Tensor, bias: Tensor | None) -> Tensor:
        assert x.dtype == torch.bfloat16 and x.shape[-1] == self._inputs
        x, y = x.contiguous(), x.new_empty(*x.shape[:-1], self._outputs)
        self._kernel(
            x.data_ptr(),
            self._weights.data_ptr(),
            self._scales.data_ptr(),
            y.data_ptr(),
            x.numel() // self._inputs,
            self._inputs,
            self._outputs,
        )
        return y if bias is None else y.add_(bias)
