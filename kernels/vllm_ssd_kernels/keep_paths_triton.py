"""`keep_paths` in Triton: one launch for all layers."""

import triton
import triton.language as tl
from torch import Tensor

from vllm_ssd_kernels.keep_paths import Caches


@triton.jit
def keep_paths_kernel(
    first_layer: tl.tensor,
    offsets: tl.tensor,
    slots: tl.tensor,
    row_starts: tl.tensor,
    paths: tl.tensor,
    block_stride: tl.tensor,
    head_stride: tl.tensor,
    token_stride: tl.tensor,
    WIDTH: tl.constexpr,
    PAGE: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    request, layer, head = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    first = tl.load(row_starts + request)
    kv = first_layer + tl.load(offsets + layer) + head.to(tl.int64) * head_stride
    kv += tl.arange(0, SIZE)
    # A path's rows ascend, so a slot has been read by the time that it is written.
    for depth in range(1, WIDTH):
        row = tl.load(paths + request * WIDTH + depth)
        if row != depth:
            old, new = tl.load(slots + first + row), tl.load(slots + first + depth)
            moved = tl.load(kv + old // PAGE * block_stride + old % PAGE * token_stride)
            tl.debug_barrier()
            tl.store(kv + new // PAGE * block_stride + new % PAGE * token_stride, moved)


def keep_paths_triton(
    caches: Caches, slots: Tensor, row_starts: Tensor, paths: Tensor
) -> None:
    cache = caches.layers[0]
    _, heads, page, size = cache.shape
    keep_paths_kernel[(len(paths), len(caches.layers), heads)](
        *(cache, caches.offsets, slots, row_starts, paths, *cache.stride()[:3]),
        WIDTH=paths.shape[1],
        PAGE=page,
        SIZE=size,
        num_warps=max(1, size // 1024),
    )
