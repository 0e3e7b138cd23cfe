"""The two halves of `tree_delta_net` in Triton.

The grids depend on shapes alone, so a CUDA graph can hold them. No constant depends on
a step's width, so each kernel compiles once for a model.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vllm_ssd_kernels.delta_net import NORM_EPSILON, DeltaNet, StateLayout

_BLOCK_CHANNELS, _BLOCK_VALUES = 128, 32


@triton.jit
def tree_conv_kernel(
    inputs: tl.tensor,
    taps: tl.tensor,
    windows: tl.tensor,
    starts: tl.tensor,
    parents: tl.tensor,
    slots: tl.tensor,
    accepted: tl.tensor,
    output: tl.tensor,
    input_stride: tl.tensor,
    slots_stride: tl.tensor,
    block_stride: tl.tensor,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    request = tl.program_id(0)
    first = tl.load(starts + request).to(tl.int64)
    count = tl.load(starts + request + 1) - first
    if (count == 0) | (tl.load(slots + request * slots_stride) == 0):
        return
    channels = (tl.program_id(1) * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS))[None]
    rows, inside = tl.arange(0, BLOCK_ROWS)[:, None], channels < CHANNELS
    block = tl.load(slots + request * slots_stride).to(tl.int64)
    window = windows + block * block_stride + channels
    # Row 0 is the root, and the rows before it are in the window.
    new = inputs + first * input_stride + channels
    old = window + (tl.load(accepted + request) + TAPS - 2) * CHANNELS

    at, live = rows, rows < count
    total = tl.zeros((BLOCK_ROWS, BLOCK_CHANNELS), tl.float32)
    for back in tl.static_range(TAPS):
        x = _read(new, old, at, live & inside, input_stride, CHANNELS)
        tap = tl.load(taps + channels * TAPS + TAPS - 1 - back, inside, 0.0)
        total += x * tap.to(tl.float32)
        above = tl.load(parents + first + at, live & (at > 0), 0).to(tl.int32)
        at = tl.where(at > 0, above, at - 1)
    out_at = (first + rows) * CHANNELS + channels
    tl.store(output + out_at, total * tl.sigmoid(total), live & inside)

    # The window drops its oldest input, and gains one for each row.
    at = rows - (TAPS - 2)
    kept = _read(new, old, at, (at < count) & inside, input_stride, CHANNELS)
    tl.debug_barrier()
    tl.store(window + rows * CHANNELS, kept, (at < count) & inside)


@triton.jit
def _read(
    new: tl.tensor,
    old: tl.tensor,
    at: tl.tensor,
    wanted: tl.tensor,
    input_stride: tl.tensor,
    CHANNELS: tl.constexpr,
) -> tl.tensor:
    """Inputs by row, each rounded as the window will hold it."""
    after = tl.load(new + at * input_stride, wanted & (at >= 0), 0.0)
    before = tl.load(old + at * CHANNELS, wanted & (at < 0), 0.0)
    return after.to(before.dtype).to(tl.float32) + before.to(tl.float32)


@triton.jit
def tree_recurrence_kernel(
    mixed: tl.tensor,
    decays: tl.tensor,
    betas: tl.tensor,
    log_rates: tl.tensor,
    rate_bias: tl.tensor,
    states: tl.tensor,
    starts: tl.tensor,
    parents: tl.tensor,
    slots: tl.tensor,
    accepted: tl.tensor,
    output: tl.tensor,
    beta_scale: tl.tensor,
    query_scale: tl.tensor,
    epsilon: tl.tensor,
    decay_stride: tl.tensor,
    beta_stride: tl.tensor,
    slots_stride: tl.tensor,
    block_stride: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_VALUES: tl.constexpr,
) -> None:
    request, head = tl.program_id(0), tl.program_id(1)
    first = tl.load(starts + request).to(tl.int64)
    count = (tl.load(starts + request + 1) - first).to(tl.int32)
    if (count == 0) | (tl.load(slots + request * slots_stride) == 0):
        return
    keys = tl.arange(0, BLOCK_KEYS)
    values = tl.program_id(2) * BLOCK_VALUES + tl.arange(0, BLOCK_VALUES)
    is_key, is_value = keys < KEY_SIZE, values < VALUE_SIZE
    inside = is_value[:, None] & is_key[None, :]
    tile = states + (head * VALUE_SIZE + values[:, None]) * KEY_SIZE + keys[None, :]
    own_slots = slots + request * slots_stride
    rate = tl.exp(tl.load(log_rates + head).to(tl.float32))
    bias = tl.load(rate_bias + head).to(tl.float32)
    KEYS: tl.constexpr = KEY_HEADS * KEY_SIZE
    key_at = head // (HEADS // KEY_HEADS) * KEY_SIZE + keys
    value_at = head * VALUE_SIZE + values

    block = tl.load(own_slots + tl.load(accepted + request) - 1).to(tl.int64)
    state = tl.load(tile + block * block_stride, inside, 0.0).to(tl.float32)
    for index in range(count):
        row = first + index
        parent = tl.load(parents + row)
        # Along a chain the state stays in registers.
        if (index > 0) & (parent != index - 1):
            tl.debug_barrier()
            block = tl.load(own_slots + parent).to(tl.int64)
            state = tl.load(tile + block * block_stride, inside, 0.0).to(tl.float32)
        own = mixed + row * (2 * KEYS + HEADS * VALUE_SIZE)
        query = tl.load(own + key_at, is_key, 0.0).to(tl.float32)
        key = tl.load(own + KEYS + key_at, is_key, 0.0).to(tl.float32)
        value = tl.load(own + 2 * KEYS + value_at, is_value, 0.0).to(tl.float32)
        query *= query_scale * tl.rsqrt(tl.sum(query * query) + epsilon)
        key *= tl.rsqrt(tl.sum(key * key) + epsilon)
        x = tl.load(decays + row * decay_stride + head).to(tl.float32) + bias
        softplus = tl.maximum(x, 0.0) + tl.log(1 + tl.exp(-tl.abs(x)))
        beta = tl.sigmoid(tl.load(betas + row * beta_stride + head).to(tl.float32))

        state *= tl.exp(-rate * softplus)
        error = value - tl.sum(state * key[None, :], axis=1)
        state += (beta_scale * beta * error)[:, None] * key[None, :]
        found = tl.sum(state * query[None, :], axis=1)
        tl.store(output + row * HEADS * VALUE_SIZE + value_at, found, is_value)
        block = tl.load(own_slots + index).to(tl.int64)
        tl.store(tile + block * block_stride, state, inside)


def tree_conv_triton(inputs: Tensor, net: DeltaNet, layout: StateLayout) -> Tensor:
    channels, taps = net.taps.shape
    assert inputs.stride(1) == 1 and net.taps.is_contiguous()
    assert net.windows[0].is_contiguous() and layout.slots.stride(1) == 1
    output = torch.empty_like(inputs, memory_format=torch.contiguous_format)
    tree_conv_kernel[(len(layout.starts) - 1, triton.cdiv(channels, _BLOCK_CHANNELS))](
        *(inputs, net.taps, net.windows, *layout, output),
        *(inputs.stride(0), layout.slots.stride(0), net.windows.stride(0)),
        CHANNELS=channels,
        TAPS=taps,
        BLOCK_ROWS=triton.next_power_of_2(net.windows.shape[1]),
        BLOCK_CHANNELS=_BLOCK_CHANNELS,
    )
    return output


def tree_recurrence_triton(
    mixed: Tensor,
    decays: Tensor,
    betas: Tensor,
    net: DeltaNet,
    layout: StateLayout,
    output: Tensor,
) -> None:
    _, heads, value_size, key_size = net.states.shape
    assert mixed.is_contiguous() and output.is_contiguous()
    assert decays.stride(1) == betas.stride(1) == 1 and net.states[0].is_contiguous()
    grid = len(layout.starts) - 1, heads, triton.cdiv(value_size, _BLOCK_VALUES)
    tree_recurrence_kernel[grid](
        *(mixed, decays, betas, net.log_rates, net.rate_bias, net.states, *layout),
        *(output, net.beta_scale, key_size**-0.5, NORM_EPSILON),
        *(decays.stride(0), betas.stride(0)),
        *(layout.slots.stride(0), net.states.stride(0)),
        KEY_HEADS=(mixed.shape[1] - heads * value_size) // (2 * key_size),
        HEADS=heads,
        KEY_SIZE=key_size,
        VALUE_SIZE=value_size,
        BLOCK_KEYS=triton.next_power_of_2(key_size),
        BLOCK_VALUES=_BLOCK_VALUES,
        # Pipelining could load a parent's state before this loop has stored it.
        num_stages=1,
    )
