"""Lets a pass bring its own attention, over the KV cache of vLLM's layers."""

from collections.abc import Callable, Collection
from typing import Any

from torch import Tensor

from vllm_ssd.compat.check import require, vllm_imports, wrap

with vllm_imports():
    from vllm.model_executor.layers.attention import Attention

require(Attention, "impl", "kv_cache", "has_sink", "sliding_window", "get_attn_backend")

# Backends whose cache is a plain array of keys and values, which our kernels can read.
_PLAIN_CACHE_BACKENDS = (
    "vllm_ssd.portable.attention",
    "vllm.v1.attention.backends.flash_attn",
    "vllm.v1.attention.backends.triton_attn",
)


class CustomAttention:
    """As a pass's metadata, it runs each layer's attention in place of the backend."""

    def attend(
        self,
        layer: Attention,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        cache: Tensor,
        output: Tensor,
    ) -> None:
        raise NotImplementedError


def allow_custom_attention(
    layers: Collection[Any], suits: Callable[[Attention], bool]
) -> bool:
    """False unless every layer is plain attention on a plain cache, and suits."""
    if not all(_is_plain(one) and suits(one) for one in layers):
        return False
    for layer in layers:
        _route_custom_attention(layer)
    return True


def writes_cache_in_attention(layer: Attention) -> bool:
    """Otherwise vLLM has written the pass's keys and values before it attends."""
    return layer.get_attn_backend().forward_includes_kv_cache_update


def _is_plain(layer: Any) -> bool:
    return (
        type(layer) is Attention
        and layer.get_attn_backend().__module__ in _PLAIN_CACHE_BACKENDS
        and layer.kv_cache.dtype == layer.dtype
        and layer.kv_cache.shape[-1] == 2 * layer.head_size
        and not (layer.has_sink or layer.kv_sharing_target_layer_name)
        and not getattr(layer.impl, "logits_soft_cap", None)
        and getattr(layer.impl, "alibi_slopes", None) is None
        and getattr(layer.impl, "chunk_lookback", -1) < 0
    )


def _route_custom_attention(layer: Attention) -> None:
    @wrap(layer.impl)
    def forward(
        backend_forward: Any,
        layer: Attention,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Any,
        output: Tensor,
        **kwargs: Any,
    ) -> Tensor:
        inputs = layer, query, key, value, kv_cache
        if not isinstance(attn_metadata, CustomAttention):
            return backend_forward(*inputs, attn_metadata, output=output, **kwargs)
        attn_metadata.attend(*inputs, output=output)
        return output
