"""`tree_attention` in Triton.

The first kernel cuts a request's context into splits, and attends to each with a group
of rows and their grouped heads as one matrix. The second adds a row's own few tokens
and merges the splits. The grids depend on shapes alone, so a CUDA graph can hold them.
No constant depends on the number of rows, so each kernel compiles once for a model.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vllm_ssd_kernels.scoring import Scoring
from vllm_ssd_kernels.tree_attention import GROUP_ROWS, TreeLayout

# A block of keys, or of queries, has at most this many rows and bytes.
_BLOCK_ROWS, _BLOCK_BYTES = 64, 16384
# Contexts are split until there are about this many programs: two for each of an
# H100's multiprocessors.
_PROGRAMS, _MAX_SPLITS = 264, 32
# About as many as an H100 runs at once. Past that, a program takes several groups, so
# a graph that has room for many requests costs no more when it is given few.
_MOST_PROGRAMS = 4 * _PROGRAMS
_NOTHING = tl.constexpr(-1e30)  # Finite, so that an empty split gives no NaN.
_LOG2_E = tl.constexpr(1.4426950408889634)
_MANTISSA_BITS = {torch.float8_e4m3fn: 3, torch.float8_e5m2: 2}


@triton.jit
def _load(at: tl.tensor, mask: tl.tensor, MANTISSA: tl.constexpr) -> tl.tensor:
    """Bytes are read as FP8 by moving their bits into a float16, which is exact. GPUs
    before sm_89 have no instruction for it."""
    stored = tl.load(at, mask, 0)
    if stored.dtype == tl.uint8:
        bits = stored.to(tl.uint16)
        bits = (bits & 0x80) << 8 | (bits & 0x7F) << (10 - MANTISSA)
        stored = bits.to(tl.uint16).to(tl.float16, bitcast=True)
        if MANTISSA == 3:  # Its exponent's bias is 8 less than a float16's.
            stored *= 256
    return stored


@triton.jit
def _factor(scales: tl.tensor, kv_head: tl.tensor, stride: tl.tensor) -> tl.tensor:
    return 1.0 if scales is None else tl.load(scales + kv_head * stride)


@triton.jit
def _in_base_2(scores: tl.tensor, CAP: tl.constexpr) -> tl.tensor:
    if CAP > 0:  # This is tanh, which Triton's interpreter lacks.
        scores = CAP * (2 * tl.sigmoid(scores * (2 / CAP)) - 1)
    return scores * _LOG2_E


@triton.jit(do_not_specialize=["groups"])
def shared_context_kernel(
    query: tl.tensor,
    cache: tl.tensor,
    block_table: tl.tensor,
    group_starts: tl.tensor,
    group_owners: tl.tensor,
    shared_len: tl.tensor,
    own_len: tl.tensor,
    partials: tl.tensor,  # [rows, heads, splits, SIZE], each normalised
    log_totals: tl.tensor,  # [rows, heads, splits], in base 2
    query_scales: tl.tensor,  # Each of the three is [kv_heads], or None.
    key_scales: tl.tensor,
    value_scales: tl.tensor,
    query_scale_stride: tl.tensor,
    kv_scale_stride: tl.tensor,
    scale: tl.tensor,
    window: tl.tensor,
    query_stride: tl.tensor,
    table_stride: tl.tensor,
    block_stride: tl.tensor,
    head_stride: tl.tensor,
    token_stride: tl.tensor,
    tiles: tl.tensor,
    groups: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    PAGE: tl.constexpr,
    CAP: tl.constexpr,
    MANTISSA: tl.constexpr,
    DTYPE: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> None:
    group, tile = tl.program_id(0) // tiles, tl.program_id(0) % tiles
    kv_head, split, splits = tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    scale *= _factor(query_scales, kv_head, query_scale_stride)
    scale *= _factor(key_scales, kv_head, kv_scale_stride)
    # A pass's groups may end long before the table of them does.
    all_rows = tl.load(group_starts + groups)
    while tl.load(group_starts + tl.minimum(group, groups)) < all_rows:
        request = tl.load(group_owners + group)
        # A pair is a row and one of the heads that share this head's keys.
        pairs = tile * BLOCK_PAIRS + tl.arange(0, BLOCK_PAIRS)
        rows = tl.load(group_starts + group) + pairs // GROUP
        heads, dims = kv_head * GROUP + pairs % GROUP, tl.arange(0, SIZE)
        live = rows < tl.load(group_starts + group + 1)
        ends = tl.load(shared_len + rows, mask=live, other=0).to(tl.int32)
        starts = (
            ends + tl.load(own_len + rows, mask=live, other=0).to(tl.int32) - window
        )
        q_at = rows[:, None] * query_stride + heads[:, None] * SIZE + dims[None, :]
        q = _load(query + q_at, live[:, None], MANTISSA).to(DTYPE)

        end = tl.max(ends)
        start = tl.maximum(tl.min(tl.where(live, starts, end)), 0)
        span = (
            tl.cdiv(tl.cdiv(tl.maximum(end - start, 0), splits), BLOCK_KEYS)
            * BLOCK_KEYS
        )
        start += split * span
        end = tl.minimum(end, start + span)

        best = tl.full((BLOCK_PAIRS,), _NOTHING, tl.float32)
        total = tl.zeros((BLOCK_PAIRS,), tl.float32)
        out = tl.zeros((BLOCK_PAIRS, SIZE), tl.float32)
        for first in range(start, end, BLOCK_KEYS):
            keys = first + tl.arange(0, BLOCK_KEYS)
            inside = keys < end
            pages = tl.load(
                block_table + request * table_stride + keys // PAGE, inside, 0
            )
            kv_at = pages.to(tl.int64) * block_stride + keys % PAGE * token_stride
            kv = (
                cache
                + kv_head.to(tl.int64) * head_stride
                + kv_at[:, None]
                + dims[None, :]
            )
            stored = _load(kv, inside[:, None], MANTISSA).to(DTYPE)
            scores = _in_base_2(tl.dot(q, tl.trans(stored)) * scale, CAP)
            seen = (keys[None, :] >= starts[:, None]) & (keys[None, :] < ends[:, None])
            scores = tl.where(seen & inside[None, :], scores, -float("inf"))
            new_best = tl.maximum(best, tl.max(scores, axis=1))
            weights, kept = (
                tl.exp2(scores - new_best[:, None]),
                tl.exp2(best - new_best),
            )
            values = _load(kv + SIZE, inside[:, None], MANTISSA).to(DTYPE)
            out = out * kept[:, None] + tl.dot(weights.to(values.dtype), values)
            total, best = total * kept + tl.sum(weights, axis=1), new_best

        total = tl.maximum(total, 1e-30)
        part = (rows * HEADS + heads) * splits + split
        tl.store(log_totals + part, best + tl.log2(total), mask=live)
        out_at = part[:, None] * SIZE + dims[None, :]
        out *= _factor(value_scales, kv_head, kv_scale_stride)
        tl.store(partials + out_at, out / total[:, None], mask=live[:, None])
        group += tl.num_programs(0) // tiles


@triton.jit(do_not_specialize=["splits"])
def merge_own_kernel(
    query: tl.tensor,
    cache: tl.tensor,
    own_slots: tl.tensor,
    own_len: tl.tensor,
    partials: tl.tensor,
    log_totals: tl.tensor,
    output: tl.tensor,
    sinks: tl.tensor,  # [heads], or None
    query_scales: tl.tensor,
    key_scales: tl.tensor,
    value_scales: tl.tensor,
    query_scale_stride: tl.tensor,
    kv_scale_stride: tl.tensor,
    scale: tl.tensor,
    window: tl.tensor,
    query_stride: tl.tensor,
    output_stride: tl.tensor,
    own_stride: tl.tensor,
    block_stride: tl.tensor,
    head_stride: tl.tensor,
    token_stride: tl.tensor,
    splits: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    PAGE: tl.constexpr,
    CAP: tl.constexpr,
    MANTISSA: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
    BLOCK_OWN: tl.constexpr,
) -> None:
    row, head = tl.program_id(0), tl.program_id(1)
    dims, depths = tl.arange(0, SIZE), tl.arange(0, BLOCK_OWN)
    length = tl.load(own_len + row)
    seen = (depths < length) & (depths >= length - window)
    slots = tl.load(own_slots + row * own_stride + depths, mask=seen, other=0)
    kv_at = slots // PAGE * block_stride + slots % PAGE * token_stride
    kv_head = head // GROUP
    kv = cache + kv_head.to(tl.int64) * head_stride + kv_at[:, None] + dims[None, :]
    q_at = row * query_stride + head * SIZE + dims
    q = _load(query + q_at, dims < SIZE, MANTISSA).to(tl.float32)
    keys = _load(kv, seen[:, None], MANTISSA).to(tl.float32)
    values = _load(kv + SIZE, seen[:, None], MANTISSA).to(tl.float32)
    values *= _factor(value_scales, kv_head, kv_scale_stride)
    scale *= _factor(query_scales, kv_head, query_scale_stride)
    scale *= _factor(key_scales, kv_head, kv_scale_stride)
    scores = _in_base_2(tl.sum(keys * q[None, :], axis=1) * scale, CAP)
    scores = tl.where(seen, scores, -float("inf"))

    parts = (row * HEADS + head) * splits + tl.arange(0, MAX_SPLITS)
    is_split = tl.arange(0, MAX_SPLITS) < splits
    shared = tl.load(log_totals + parts, is_split, -float("inf"))
    best = tl.maximum(tl.max(scores), tl.max(shared))
    own_weights, shared_weights = tl.exp2(scores - best), tl.exp2(shared - best)
    outs_at = parts[:, None] * SIZE + dims[None, :]
    outs = tl.load(partials + outs_at, is_split[:, None], 0.0)
    out = tl.sum(values * own_weights[:, None], axis=0)
    out += tl.sum(outs * shared_weights[:, None], axis=0)
    total = tl.sum(own_weights) + tl.sum(shared_weights)
    if sinks is not None:
        total += tl.exp2(tl.load(sinks + head).to(tl.float32) * _LOG2_E - best)
    out /= total
    tl.store(output + row * output_stride + head * SIZE + dims, out)


def tree_attention_triton(
    query: Tensor,
    cache: Tensor,
    layout: TreeLayout,
    scoring: Scoring,
    output: Tensor,
) -> None:
    rows, heads, size = query.shape
    _, kv_heads, page, _ = cache.shape
    assert (
        query.stride()[1:] == output.stride()[1:] == (size, 1) and cache.stride(3) == 1
    )
    group, groups = heads // kv_heads, len(layout.group_owners)
    pairs = group * GROUP_ROWS
    block_keys = min(_BLOCK_ROWS, _BLOCK_BYTES // (size * output.itemsize))
    block_pairs = min(block_keys, triton.next_power_of_2(pairs))
    tiles = triton.cdiv(pairs, block_pairs)
    # Most groups are empty when there are few requests, and only the others count.
    full_tiles = triton.cdiv(rows * group, block_pairs)
    splits = min(
        _MAX_SPLITS,
        triton.cdiv(_PROGRAMS, full_tiles * kv_heads),
        triton.cdiv(layout.block_table.shape[1] * page, block_keys),
    )
    partials = output.new_empty(rows, heads, splits, size, dtype=torch.float32)
    log_totals = partials.new_empty(rows, heads, splits)
    scales: tuple[Tensor | int | None, ...] = None, None, None, 0, 0
    mantissa = 0
    if fp8 := scoring.fp8:
        query_scale, cache = None, cache.view(torch.uint8)
        if query.itemsize == 1:
            query_scale, query = fp8.query_scale, query.view(torch.uint8)
        assert fp8.key_scale.stride() == fp8.value_scale.stride()
        strides = fp8.query_scale.stride(0), fp8.key_scale.stride(0)
        scales = query_scale, fp8.key_scale, fp8.value_scale, *strides
        mantissa = _MANTISSA_BITS[fp8.dtype]
    scalars = *scales, scoring.scale, scoring.window or 2**30
    constants = {"HEADS": heads, "GROUP": group, "SIZE": size, "PAGE": page}
    constants |= {"CAP": scoring.cap, "MANTISSA": mantissa}  # type: ignore[dict-item]
    lanes = min(groups, triton.cdiv(_MOST_PROGRAMS, tiles * kv_heads * splits))
    shared_context_kernel[(lanes * tiles, kv_heads, splits)](
        *(query, cache, layout.block_table, layout.group_starts, layout.group_owners),
        *(layout.shared_len, layout.own_len, partials, log_totals, *scalars),
        *(query.stride(0), layout.block_table.stride(0), *cache.stride()[:3], tiles),
        groups,
        **constants,
        BLOCK_PAIRS=block_pairs,
        BLOCK_KEYS=block_keys,
        DTYPE=getattr(tl, str(output.dtype).removeprefix("torch.")),
        num_stages=2,
    )
    merge_own_kernel[(rows, heads)](
        *(query, cache, layout.own_slots, layout.own_len, partials, log_totals, output),
        *(scoring.sinks, *scalars, query.stride(0), output.stride(0)),
        *(layout.own_slots.stride(0), *cache.stride()[:3], splits),
        **constants,
        MAX_SPLITS=_MAX_SPLITS,
        BLOCK_OWN=triton.next_power_of_2(layout.own_slots.shape[1]),
        num_warps=4 if size <= 128 else 8,
    )
