"""Lets a pass bring its own recurrence, over the cache of vLLM's Gated DeltaNet."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from vllm_ssd.compat.check import require, require_signature, vllm_imports, wrap
from vllm_ssd_kernels.delta_net import DeltaNet, StateLayout

with vllm_imports():
    from vllm.forward_context import get_forward_context
    from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import (
        QwenGatedDeltaNetAttention as DeltaNetLayer,
    )
    from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
    from vllm.v1.attention.backends.gdn_attn import GDNAttentionMetadata

require(DeltaNetLayer, "conv1d", "A_log", "dt_bias", "beta_scale", "activation")
require(DeltaNetLayer, "use_replayssm", "_checkpoint_alignment", "_forward_method")
require(DeltaNetLayer, "forward_cuda", "prefix")
require(
    GDNAttentionMetadata,
    *("spec_query_start_loc", "spec_state_indices_tensor", "num_accepted_tokens"),
    *("spec_sequence_masks_cpu", "spec_token_indx", "non_spec_token_indx"),
    *("non_spec_query_start_loc", "non_spec_state_indices_tensor"),
    *("has_initial_state", "num_prefills"),
)

# It gets the layer's weights and cache, its metadata, the convolution's inputs, the
# decays and betas before their activation, and where the output goes.
Core = Callable[[DeltaNet, Any, Tensor, Tensor, Tensor, Tensor], None]


def is_plain_delta_net(layer: Any) -> bool:
    """Whether our kernels compute this layer, and can read its cache."""
    return (
        type(layer) is DeltaNetLayer
        and layer.conv1d.bias is None
        and layer.activation in ("silu", "swish")
        and not layer.use_replayssm
    )


def has_windows_by_token() -> bool:
    return not is_conv_state_dim_first()


def net_of(layer: Any) -> DeltaNet:
    windows, states = layer.kv_cache
    windows = windows if has_windows_by_token() else windows.transpose(1, 2)
    weights = layer.conv1d.weight.flatten(1), layer.A_log, layer.dt_bias
    return DeltaNet(*weights, layer.beta_scale, windows, states)


def drafts_layout(metadata: Any, parents: Tensor) -> StateLayout:
    """Of the decoding requests alone. `parents` is for their rows."""
    starts, slots = metadata.spec_query_start_loc, metadata.spec_state_indices_tensor
    return StateLayout(starts, parents, slots, metadata.num_accepted_tokens)


def with_core(metadata: Any, core: Core) -> Any:
    """Metadata that has the layer run `core` after vLLM has served any prompts."""
    ours = copy.copy(metadata)
    ours.ssd_core = core
    if metadata.num_prefills:  # vLLM's kernels skip a request that has the null block.
        slots = metadata.spec_state_indices_tensor
        ours.spec_state_indices_tensor = torch.zeros_like(slots)
    return ours


def allow_custom_core(layer: Any) -> None:
    if "_can_use_fused_gdn_mtp_decode" in vars(layer):
        return

    @wrap(layer)
    def _can_use_fused_gdn_mtp_decode(vllms: Any, attn_metadata: Any) -> bool:
        """That kernel would bypass `_forward_core`."""
        return not hasattr(attn_metadata, "ssd_core") and vllms(attn_metadata)

    @wrap(layer)
    def _forward_core(
        vllms: Any, mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor
    ) -> None:
        metadata = _metadata_of(layer)
        core = getattr(metadata, "ssd_core", None)
        if not core or metadata.num_prefills:
            vllms(mixed_qkv, b, a, core_attn_out)
        if core:
            core(net_of(layer), metadata, mixed_qkv, a, b, core_attn_out)


def replace_kernels(layer: Any, core: Core) -> None:
    """The layer takes its CUDA path, with `core` in place of all its kernels."""

    def _forward_core(
        mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor
    ) -> None:
        core_attn_out.zero_()
        if metadata := _metadata_of(layer):
            core(net_of(layer), metadata, mixed_qkv, a, b, core_attn_out)

    require_signature(layer._forward_core, _forward_core)
    layer._forward_core, layer._forward_method = _forward_core, layer.forward_cuda
    # The scheduler then ends a prompt's chunks where the prefix cache wants a state.
    layer._checkpoint_alignment = None


def _metadata_of(layer: Any) -> Any:
    return (get_forward_context().attn_metadata or {}).get(layer.prefix)
