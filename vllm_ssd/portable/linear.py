"""Linear layers on packed weights, which halves a decode step."""

import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import Module

from vllm_ssd.compat.cpu_linear import has_cpu_product, may_be_tied, set_cpu_product
from vllm_ssd_kernels.bf16_linear import Bf16Linear
from vllm_ssd_kernels.int8_linear import Int8Linear


class Product(Protocol):
    def __call__(self, x: Tensor, bias: Tensor | None) -> Tensor: ...
    def unpack(self) -> Tensor: ...


# Called before each product, for code that changes the thread count as a pass runs.
pacers: list[Callable[[], None]] = []

# oneDNN picks its layout for this many rows. With fewer than _MIN_ROWS it takes a
# slower kernel, so a plain decode step is padded up to them.
_ROWS_HINT = 16
_MIN_ROWS = 4

# Inductor rejects a packed weight that is not a constant. So a compiled graph holds
# only a handle, as a tensor input, which keeps cached graphs valid in a new process.
_products: dict[int, Callable[[Tensor, Tensor | None], Tensor]] = {}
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
            _packed[layer] = _PackedLinear(layer, product, pack)


def unpack_weights(model: Module) -> None:
    """Gives the layers plain weights again, which can be written. Each is packed anew
    when it is next used."""
    for layer in model.modules():
        if layer in _packed:
            _packed[layer].unpack()


@contextmanager
def reloading(*models: Module) -> Iterator[None]:
    """For vLLM's reload, which also sets each layer's product back to its own."""
    for model in models:
        unpack_weights(model)
    try:
        yield
    finally:
        for layer in (layer for model in models for layer in model.modules()):
            if layer in _packed:
                set_cpu_product(layer, _packed[layer])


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
    return _OneDnnLinear(weight)


class _OneDnnLinear:
    def __init__(self, weight: Tensor) -> None:
        self._weight = torch.ops.mkldnn._reorder_linear_weight(weight, _ROWS_HINT)

    def unpack(self) -> Tensor:
        return self._weight.to_dense()

    def __call__(self, x: Tensor, bias: Tensor | None) -> Tensor:
        multiply = torch.ops.mkldnn._linear_pointwise.default
        rows = x.numel() // x.shape[-1]
        if rows >= _MIN_ROWS:
            return multiply(x, self._weight, bias, "none", [], "")
        padded = torch.constant_pad_nd(x.flatten(0, -2), (0, 0, 0, _MIN_ROWS - rows))
        product = multiply(padded, self._weight, bias, "none", [], "")
        return product[:rows].view(*x.shape[:-1], product.shape[-1])


class _PackedLinear:
    """Its handle never changes, since compiled graphs hold it."""

    def __init__(
        self, layer: Any, product: Product, pack: Callable[[Tensor], Any]
    ) -> None:
        self._number, self._layer, self._pack = next(_handles), weakref.ref(layer), pack
        self.handle, self.shape = torch.tensor(self._number), layer.weight.shape
        self.out_features = self.shape[0]
        self._product: Product | None = None
        weakref.finalize(layer, _products.pop, self._number)
        set_cpu_product(layer, self)
        self._use(product)

    def unpack(self) -> None:
        layer: Any = self._layer()
        if self._product and not may_be_tied(layer):
            with torch.inference_mode(False):
                layer.weight.data = self._product.unpack()
        self._product, _products[self._number] = None, self._pack_and_multiply

    def _pack_and_multiply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        layer: Any = self._layer()
        with torch.inference_mode(False):
            self._use(product := self._pack(layer.weight.data))
        return product(x, bias)

    def _use(self, product: Product) -> None:
        layer: Any = self._layer()
        self._product = _products[self._number] = product
        if not may_be_tied(layer):
            layer.weight.data = layer.weight.new_empty(0)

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
