"""Linear layers on packed weights, which halves a decode step."""

import itertools
import math
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from vllm_ssd.compat.cpu_linear import has_cpu_product, may_be_tied, set_cpu_product
from vllm_ssd_kernels.bf16_linear import Bf16Linear
from vllm_ssd_kernels.int8_linear import Int8Linear

Product = Callable[[Tensor, Tensor | None], Tensor]  # (input, bias) -> output

# Called before each product, for code that changes the thread count as a pass runs.
pacers: list[Callable[[], None]] = []

# oneDNN picks its layout for this many rows. With fewer than _MIN_ROWS it takes a
# slower kernel, so a plain decode step is padded up to them.
_ROWS_HINT = 16
_MIN_ROWS = 4

# Inductor rejects a packed weight that is not a constant. So a compiled graph holds
# only a handle, as a tensor input, which keeps cached graphs valid in a new process.
_products: dict[int, Product] = {}
_handles = itertools.count()
_packed: "weakref.WeakKeyDictionary[Any, _PackedLinear]" = weakref.WeakKeyDictionary()


def pack_models(target: Module | None, draft: Module | None) -> None:
    """A draft is rounded to int8, which cannot change the target's output."""
    exact = list(target.modules()) if target else []
    pack_linear_layers(exact, pack_exactly)
    if draft:
        # A draft head may use the target's own output layer, which must stay exact.
        pack_linear_layers(set(draft.modules()) - set(exact), pack_rounded)


def pack_exactly(weight: Tensor) -> Product | None:
    return (Bf16Linear if Bf16Linear.suits(weight) else pack_for_onednn)(weight)


def pack_rounded(weight: Tensor) -> Product | None:
    return (Int8Linear if Int8Linear.suits(weight) else pack_exactly)(weight)


def pack_linear_layers(
    layers: Iterable[Any], pack: Callable[[Tensor], Product | None]
) -> None:
    """Repack each layer that vLLM left to `F.linear`, and free the original."""
    for layer in filter(has_cpu_product, layers):
        # vLLM empties the weights that a head will not use.
        if layer.weight.numel() and (product := pack(layer.weight)):
            _packed[layer] = _PackedLinear(product, layer.weight.shape, pack)
            _use_packed(layer)


@contextmanager
def replacing_weights(model: Module) -> Iterator[None]:
    """The block may write the model's weights, and those that it does are repacked."""
    layers: list[Any] = [layer for layer in model.modules() if layer in _packed]
    # After a reload has failed, vLLM leaves weights on the meta device until the next.
    for layer in layers:
        if not (may_be_tied(layer) or layer.weight.is_meta):
            layer.weight.data = layer.weight.new_empty(_packed[layer].shape)
            layer.weight.data[0, 0] = math.nan  # It stays if the layer gets no weights.
    try:
        yield
    finally:
        for layer in (layer for layer in layers if not layer.weight.is_meta):
            if not layer.weight.data[0, 0].isnan():
                _packed[layer].repack(layer.weight.data)
            _use_packed(layer)


def _use_packed(layer: Any) -> None:
    set_cpu_product(layer, _packed[layer])
    if not may_be_tied(layer):
        layer.weight.data = layer.weight.new_empty(0)


def pack_for_onednn(weight: Tensor) -> Product | None:
    """None where oneDNN has no kernel for the weight's type on this CPU."""
    if not torch.backends.mkldnn.is_available():
        return None
    mkldnn = torch.ops.mkldnn
    supported = {
        torch.float32: True,
        torch.bfloat16: mkldnn._is_mkldnn_bf16_supported(),
        torch.float16: mkldnn._is_mkldnn_fp16_supported(),
    }
    if not supported.get(weight.dtype):
        return None
    return partial(_onednn_product, mkldnn._reorder_linear_weight(weight, _ROWS_HINT))


def _onednn_product(weight: Tensor, x: Tensor, bias: Tensor | None) -> Tensor:
    multiply = torch.ops.mkldnn._linear_pointwise.default
    rows = x.numel() // x.shape[-1]
    if rows >= _MIN_ROWS:
        return multiply(x, weight, bias, "none", [], "")
    padded = torch.constant_pad_nd(x.flatten(0, -2), (0, 0, 0, _MIN_ROWS - rows))
    product = multiply(padded, weight, bias, "none", [], "")
    return product[:rows].view(*x.shape[:-1], product.shape[-1])


class _PackedLinear:
    def __init__(
        self, product: Product, shape: torch.Size, pack: Callable[[Tensor], Any]
    ) -> None:
        handle = next(_handles)
        _products[handle] = product
        weakref.finalize(self, _products.pop, handle)
        self.handle, self.out_features = torch.tensor(handle), shape[0]
        self.shape, self._pack = shape, pack

    def repack(self, weight: Tensor) -> None:
        """The handle stays, since compiled graphs hold it."""
        _products[int(self.handle)] = self._pack(weight)

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return torch.ops.portable.linear(x, self.handle, bias, self.out_features)


def _linear(x: Tensor, handle: Tensor, bias: Tensor | None, width: int) -> Tensor:
    for pace in pacers:
        pace()
    # `int` would be an operator, which a recorded pass takes for reading its input.
    return _products[handle.tolist()](x, bias)  # type: ignore[index]


def _linear_shape(x: Tensor, handle: Tensor, bias: Tensor | None, width: int) -> Tensor:
    return x.new_empty(*x.shape[:-1], width)


# `torch.library.custom_op` would add tens of microseconds to each of these calls.
_library = torch.library.Library("portable", "DEF")
_library.define("linear(Tensor x, Tensor handle, Tensor? bias, int width) -> Tensor")
_library.impl("linear", _linear, "CPU")
torch.library.register_fake("portable::linear", _linear_shape, lib=_library)
