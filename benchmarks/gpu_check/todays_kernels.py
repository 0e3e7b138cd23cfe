"""The kernels for hybrids, sinks, soft-capping and FP8, each beside vLLM's own.

vLLM's are its Triton kernels, on a chain of as many rows. A target without trees may
run quicker CUDA kernels, which the timing at an engine's start compares with ours.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm.v1.kv_cache_interface import get_kv_quant_mode

from benchmarks.gpu_check import setting
from benchmarks.gpu_check.setting import CONTEXT, DEVICE, PAGE, Figures, K, device_us
from vllm_ssd_kernels import delta_net
from vllm_ssd_kernels.delta_net import DeltaNet, StateLayout, States
from vllm_ssd_kernels.scoring import Fp8, Scoring
from vllm_ssd_kernels.tree_attention import TreeLayout, tree_attention

_ROWS = K + 1
# Key heads, value heads and their size in Qwen3.5-27B.
_DELTA_NET = (16, 48, 128) if setting.ON_GPU else (2, 4, 16)
# Heads, KV heads and head size, and what else the layer has.
_ATTENTION = {
    "gpt_oss": (64, 8, 64, "sinks"),
    "gemma2": (16, 8, 256, "cap"),
    "qwen3_5": (24, 4, 256, ""),
    "gemma4": (32, 4, 512, ""),
    "fp8": (64, 8, 128, "fp8"),
}
_LAYERS = 16 if setting.ON_GPU else 2  # One layer's cache alone would stay in L2.


def run() -> Figures:
    for requests in (1, 16):
        yield {f"delta_net_us_for_{requests}": _delta_net(requests)}
    for name, layer in _ATTENTION.items():
        yield {f"{name}_attention_us": _attention(*layer)}


def _each_layer_us(function: Callable[[Any], Any], layers: Any) -> float:
    return round(device_us(lambda: [function(one) for one in layers]) / len(layers), 1)


def _vllms_us(function: Callable[[Any], Any], layers: Any) -> float | str:
    if not setting.ON_GPU:
        return "not run: vLLM's kernel needs a GPU"
    return _each_layer_us(function, layers)


def _random(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape, dtype=dtype, device=DEVICE)


def _delta_net(requests: int) -> dict[str, Any]:
    """Each node is a child of the root, so every row reads its parent's state anew."""
    from vllm.model_executor.layers.mamba.ops.causal_conv1d import causal_conv1d_update
    from vllm.third_party.flash_linear_attention.ops import (
        fused_sigmoid_gating_delta_rule_update,
    )

    convolve, recur = delta_net.tree_conv_torch, delta_net.tree_recurrence_torch
    if setting.ON_GPU:
        from vllm_ssd_kernels import delta_net_triton as gpu

        convolve, recur = gpu.tree_conv_triton, gpu.tree_recurrence_triton
    key_heads, heads, size = _DELTA_NET
    rows, channels = requests * _ROWS, (2 * key_heads + heads) * size
    rates = _random(heads, dtype=torch.float32)
    nets = [
        DeltaNet(
            *(_random(channels, 4), rates, rates, 1.0),
            windows=_random(rows + 1, 3 + K, channels),
            states=_random(rows + 1, heads, size, size, dtype=torch.float32),
        )
        for _ in range(_LAYERS)
    ]
    slots = torch.arange(1, rows + 1, device=DEVICE).int().view(requests, _ROWS)
    starts = torch.arange(0, rows + 1, _ROWS, device=DEVICE).int()
    ones = torch.ones_like(starts[1:])
    layout = StateLayout(starts, slots.new_zeros(rows), slots, ones)
    x, gate = _random(rows, channels), _random(rows, heads)
    key, value = _random(1, rows, key_heads, size), _random(1, rows, heads, size)
    output = torch.empty_like(value[0])

    def vllms_conv(net: DeltaNet) -> None:
        args = x, net.windows.mT, net.taps, None, "silu", slots[:, 0], ones, starts
        causal_conv1d_update(*args, max_query_len=_ROWS, out=torch.empty_like(x))

    def vllms_recurrence(net: DeltaNet) -> None:
        fused_sigmoid_gating_delta_rule_update(
            *(rates, gate, gate, rates, key, key, value),
            initial_state=net.states,
            cu_seqlens=starts,
            ssm_state_indices=slots,
            num_accepted_tokens=ones,
            use_qk_l2norm_in_kernel=True,
        )

    paths = torch.arange(_ROWS, device=DEVICE).repeat(requests, 1)
    paths[:, 1] = K
    keep = partial(States(nets).keep, slots, paths, paths == K)
    return {
        "conv": _each_layer_us(lambda net: convolve(x, net, layout), nets),
        "vllms_conv": _vllms_us(vllms_conv, nets),
        "recurrence": _each_layer_us(
            lambda net: recur(x, gate, gate, net, layout, output), nets
        ),
        "vllms_recurrence": _vllms_us(vllms_recurrence, nets),
        "keeping_a_path": round(device_us(keep) / _LAYERS, 1),
    }


def _attention(heads: int, kv_heads: int, size: int, extra: str) -> dict[str, Any]:
    """vLLM's is its Triton backend, the only one that serves all of these layers."""
    from vllm.v1.attention.ops.triton_unified_attention import unified_attention

    pages, query = CONTEXT // PAGE + 1, _random(_ROWS, heads, size)
    caches = _random(_LAYERS, pages, PAGE, kv_heads, 2 * size).transpose(2, 3)
    scoring, scales = Scoring(size**-0.5, cap=50.0 * (extra == "cap")), None
    if extra == "sinks":
        scoring = scoring._replace(sinks=_random(heads, dtype=torch.float32))
    if extra == "fp8":
        scales = torch.ones(1, kv_heads, device=DEVICE)
        caches = caches.to(torch.float8_e4m3fn)
        scoring = scoring._replace(fp8=Fp8(caches.dtype, *scales.expand(3, -1)))
    rows = torch.arange(_ROWS, device=DEVICE)
    starts = torch.tensor([0, _ROWS], device=DEVICE)
    table = torch.arange(pages, device=DEVICE).int()[None]
    own_slots = (CONTEXT + rows).repeat(_ROWS, 1)
    layout = TreeLayout(
        starts, rows[:1], table, rows * 0 + CONTEXT, rows + 1, own_slots
    )
    ours, theirs = torch.empty_like(query), torch.empty_like(query)
    bounds, lengths = starts.int(), starts[1:].int() + CONTEXT

    def vllms(cache: Tensor) -> None:
        keys, values = cache.transpose(1, 2).chunk(2, dim=-1)
        unified_attention(
            *(query, keys, values, theirs, bounds, _ROWS, lengths, CONTEXT + _ROWS),
            softmax_scale=scoring.scale,
            causal=True,
            window_size=(-1, -1),
            block_table=table,
            softcap=scoring.cap,
            q_descale=None,
            k_descale=scales,
            v_descale=scales,
            sinks=scoring.sinks,
            kv_quant_mode=get_kv_quant_mode("fp8" if scoring.fp8 else "auto"),
        )

    attend = partial(tree_attention, query, layout=layout, scoring=scoring, output=ours)
    figures = {
        "ours": _each_layer_us(attend, caches),
        "vllms": _vllms_us(vllms, caches),
    }
    if setting.ON_GPU:
        torch.testing.assert_close(ours, theirs, atol=0.03, rtol=0)
    return figures
