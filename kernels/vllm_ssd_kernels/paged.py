"""Attention over chosen slots of a paged KV cache, with a mask.

A cache is `[blocks, kv_heads, block_size, 2 * head_size]`, keys then values, as vLLM
views it. Slot `s` is offset `s % block_size` of block `s // block_size`.
"""

import ctypes

import torch
from torch import Tensor

from vllm_ssd_kernels import native
from vllm_ssd_kernels.scoring import Scoring

# With more queries than this, as in a prompt, PyTorch's blocked kernel is the quicker.
_MAX_NATIVE_QUERIES = 32


def slots_of(blocks: Tensor, block_size: int, start: int, end: int) -> Tensor:
    """The slots of positions `start` to `end` of a sequence with this block table."""
    positions = torch.arange(start, end, device=blocks.device)
    return blocks[positions // block_size].long() * block_size + positions % block_size


def read_slots(cache: Tensor, slots: Tensor) -> Tensor:
    """[slots, kv_heads, 2 * head_size]"""
    by_token = cache.transpose(1, 2)
    if by_token.is_contiguous():
        return by_token.flatten(0, 1).index_select(0, slots)
    return by_token[slots // cache.shape[2], slots % cache.shape[2]]


def write_slots(cache: Tensor, slots: Tensor, key: Tensor, value: Tensor) -> None:
    """`key` and `value` are [slots, kv_heads, head_size]."""
    rows, kv_heads, size = key.shape
    key_strides, value_strides, item = key.stride(), value.stride(), cache.itemsize
    if (
        _is_plain_on_cpu(cache)
        and key.dtype == value.dtype == cache.dtype
        and key_strides[1:] == value_strides[1:] == (size, 1)
        and (slots.dtype, slots.shape, slots.stride()) == (torch.int64, (rows,), (1,))
        and (kernel := native.load("write_slots", 4, 5))
    ):
        kernel(
            *(cache.data_ptr(), slots.data_ptr(), key.data_ptr(), value.data_ptr()),
            *(rows, key_strides[0] * item, value_strides[0] * item),
            *(kv_heads, size * item),
        )
    else:
        _store(cache, slots, torch.cat((key, value), dim=-1))


def copy_slots(cache: Tensor, sources: Tensor, destinations: Tensor) -> None:
    _store(cache, destinations, read_slots(cache, sources))


def _store(cache: Tensor, slots: Tensor, kv: Tensor) -> None:
    by_token = cache.transpose(1, 2)
    if by_token.is_contiguous():
        by_token.flatten(0, 1).index_copy_(0, slots, kv)
    else:
        by_token[slots // cache.shape[2], slots % cache.shape[2]] = kv


def additive_mask(visible: Tensor) -> Tensor:
    """0 where a key is visible and -inf elsewhere."""
    return torch.where(visible, 0.0, -torch.inf).float()


def attend(
    query: Tensor,  # [queries, heads, head_size]
    cache: Tensor,
    slots: Tensor,  # [keys] int64
    mask: Tensor | None,  # [queries, keys], from `additive_mask`
    scoring: Scoring,  # Its window must be in the mask.
    output: Tensor,  # [queries, heads, head_size]
) -> None:
    queries, heads, size = query.shape
    if (
        queries <= _MAX_NATIVE_QUERIES
        and suits_native(query, cache, scoring, output)
        and (kernel := native.load("paged_attention", 6, 6))
    ):
        kernel(
            query.data_ptr(),
            cache.data_ptr(),
            slots.data_ptr(),
            None if mask is None else mask.data_ptr(),
            ctypes.byref(ctypes.c_float(scoring.scale)),
            output.data_ptr(),
            *(query.stride(0), queries, len(slots), heads, cache.shape[1], size),
        )
    else:
        output.copy_(attend_in_pytorch(query, read_slots(cache, slots), mask, scoring))


def suits_native(
    query: Tensor, cache: Tensor, scoring: Scoring, output: Tensor
) -> bool:
    size = query.shape[2]
    return (
        _is_plain_on_cpu(cache)
        and scoring.is_plain
        and query.dtype == cache.dtype == output.dtype == torch.bfloat16
        and size % 16 == 0
        and size <= 256
        and query.stride()[1:] == (size, 1)
        and output.is_contiguous()
    )


def _is_plain_on_cpu(cache: Tensor) -> bool:
    """Whether its memory is [slots, kv_heads, 2 * head_size], as the C kernels need."""
    _, kv_heads, page, width = cache.shape
    slot = kv_heads * width
    return cache.is_cpu and cache.stride() == (page * slot, width, slot, 1)


def attend_in_pytorch(
    query: Tensor, kv: Tensor, mask: Tensor | None, scoring: Scoring
) -> Tensor:
    """In float32, which a CPU does up to ten times faster than bfloat16."""
    if scoring.fp8:
        query, kv = scoring.fp8.decode(query, kv)
    if scoring.cap or scoring.sinks is not None:
        return _attend_in_steps(query.float(), kv.float(), mask, scoring)
    sdpa, scale = torch.nn.functional.scaled_dot_product_attention, scoring.scale
    key, value = kv.float().transpose(0, 1)[None].chunk(2, dim=-1)
    if len(query) == 1:  # Heads that share keys then go through as one block.
        grouped = query.float().view(1, kv.shape[1], -1, query.shape[2])
        return sdpa(grouped, key, value, mask, scale=scale).reshape(query.shape)
    by_head = query.float().transpose(0, 1)[None]
    return sdpa(by_head, key, value, mask, scale=scale, enable_gqa=True)[0].transpose(
        0, 1
    )


def _attend_in_steps(
    query: Tensor, kv: Tensor, mask: Tensor | None, scoring: Scoring
) -> Tensor:
    """SDPA has neither a cap nor sinks."""
    key, value = kv.chunk(2, dim=-1)
    grouped = query.unflatten(1, (kv.shape[1], -1))
    scores = torch.einsum("qhgd,khd->hgqk", grouped, key) * scoring.scale
    if scoring.cap:
        scores = scoring.cap * (scores / scoring.cap).tanh()
    if mask is not None:
        scores += mask
    total = scores.logsumexp(-1, keepdim=True)
    if scoring.sinks is not None:
        total = total.logaddexp(scoring.sinks.float().view(*total.shape[:2], 1, 1))
    return torch.einsum("hgqk,khd->qhgd", (scores - total).exp(), value).flatten(1, 2)
