"""Lets a pass bring its own attention, over the KV cache of vLLM's layers."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.platforms import current_platform

from vllm_ssd.compat.check import require, require_in_source, vllm_imports, wrap
from vllm_ssd_kernels.paged import write_slots
from vllm_ssd_kernels.scoring import Fp8, Scoring
from vllm_ssd_kernels.tree_attention import has_kernel

with vllm_imports():
    from vllm.model_executor.layers.attention import Attention, attention
    from vllm.v1.attention.selector import get_attn_backend

require(Attention, "impl", "kv_cache", "has_sink", "sliding_window", "get_attn_backend")
require(Attention, "kv_cache_dtype", "kv_sharing_target_layer_name", "use_mm_prefix")
require_in_source(attention, '"_q_scale"', '"_k_scale"', '"_v_scale"')

# Backends whose cache is a plain array of keys and values, which our kernels can read.
_PLAIN_CACHE_BACKENDS = (
    "vllm_ssd.portable.attention",
    "vllm.v1.attention.backends.flash_attn",
    "vllm.v1.attention.backends.triton_attn",
    "vllm.v1.attention.backends.triton_flash_attn",  # It holds one of each of those.
)
FP8_TYPES = {
    "fp8": torch.float8_e4m3fn,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
}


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


def allow_custom_attention(layers: Collection[Any]) -> str | None:
    """If tree attention cannot serve every layer, gives what stands in its way."""
    for obstacle in filter(None, map(_obstacle_in, layers)):
        return obstacle
    for layer in layers:
        _route_custom_attention(layer)
    return None


def expected_obstacle(config: VllmConfig) -> str | None:
    """What `allow_custom_attention` will say, judged before the model is loaded."""
    model, cache_dtype = config.model_config, config.cache_config.cache_dtype
    backend = expected_backend(config)
    return _obstacle(backend, model.get_head_size(), model.dtype, cache_dtype)


def expected_backend(config: VllmConfig) -> Any:
    """If vLLM has none for this model and cache, it raises as it would in the load."""
    model, cache_dtype = config.model_config, config.cache_config.cache_dtype
    with set_current_vllm_config(config):
        return get_attn_backend(
            *(model.get_head_size(), model.dtype, cache_dtype),
            has_sink=model.hf_text_config.model_type == "gpt_oss",
            use_mm_prefix=model.is_mm_prefix_lm,
            has_sliding_window=bool(model.get_sliding_window()),
        )


def scoring_of(layer: Attention) -> Scoring:
    impl, fp8 = getattr(layer.impl, "general_impl", layer.impl), None
    if dtype := FP8_TYPES.get(layer.kv_cache_dtype):
        scales = layer._q_scale, layer._k_scale, layer._v_scale
        fp8 = Fp8(dtype, *(scale.expand(layer.num_kv_heads) for scale in scales))
    cap = float(impl.logits_soft_cap or 0)
    return Scoring(impl.scale, layer.sliding_window, cap, impl.sinks, fp8)


def writes_cache_in_attention(layer: Attention) -> bool:
    """Otherwise vLLM has written the pass's keys and values before it attends, or the
    layer reads another's."""
    is_late = layer.get_attn_backend().forward_includes_kv_cache_update
    return is_late and not layer.kv_sharing_target_layer_name


def write_cache(
    layer: Attention, cache: Tensor, slots: Tensor, key: Tensor, value: Tensor
) -> None:
    if layer.kv_cache_dtype in FP8_TYPES and (fp8 := scoring_of(layer).fp8):
        key, value = fp8.encode(key, value)
    write_slots(cache, slots, key, value)


def _obstacle_in(layer: Any) -> str | None:
    if type(layer) is not Attention:
        return f"this model's {type(layer).__name__} layers"
    kind = layer.get_attn_backend(), layer.head_size, layer.dtype, layer.kv_cache_dtype
    is_plain = (
        layer.kv_cache.shape[-1] == 2 * layer.head_size
        and getattr(layer.impl, "alibi_slopes", None) is None
        and getattr(layer.impl, "chunk_lookback", -1) < 0
    )
    return _obstacle(*kind) or (None if is_plain else "this model's attention layers")


def _obstacle(backend: Any, size: int, dtype: torch.dtype, cache: str) -> str | None:
    if backend.__module__ not in _PLAIN_CACHE_BACKENDS:
        return f"the attention backend {backend.get_name()}"
    if cache not in ("auto", str(dtype).removeprefix("torch."), *FP8_TYPES):
        return f"a KV cache of type {cache}"
    if not has_kernel(current_platform.device_type, dtype, size):
        return f"attention heads of size {size} in {str(dtype).removeprefix('torch.')}"
    return None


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
