"""`coupled_accept` in Triton."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vllm_ssd_kernels.coupled_accept import Accepted


@triton.jit(do_not_specialize_on_alignment=["parents"])
def coupled_accept_kernel(
    sampled: tl.tensor,
    inputs: tl.tensor,
    parents: tl.tensor,
    row_starts: tl.tensor,
    tokens: tl.tensor,
    counts: tl.tensor,
    paths: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    request = tl.program_id(0)
    first = tl.load(row_starts + request)
    size, rows = tl.load(row_starts + request + 1) - first, tl.arange(0, BLOCK)
    is_node = (rows > 0) & (rows < size)
    above = tl.load(parents + first + rows, mask=is_node, other=0).to(tl.int32)
    drafted = tl.load(inputs + first + rows, mask=is_node, other=0)
    follows = is_node & (drafted == tl.load(sampled + first + above))
    path, count = rows, 1
    node = tl.min(tl.where(follows & (above == 0), rows, BLOCK))
    while node < BLOCK:
        path, count = tl.where(rows == count, node, path), count + 1
        node = tl.min(tl.where(follows & (above == node), rows, BLOCK))
    own = tl.load(sampled + first + path, mask=rows < count, other=0)
    tl.store(tokens + request * WIDTH + rows, own, mask=rows < WIDTH)
    tl.store(paths + request * WIDTH + rows, path, mask=rows < WIDTH)
    tl.store(counts + request, count)


def coupled_accept_triton(
    sampled: Tensor, inputs: Tensor, parents: Tensor, row_starts: Tensor, width: int
) -> Accepted:
    requests = len(row_starts) - 1
    accepted = Accepted(
        sampled.new_empty(requests, width),
        sampled.new_empty(requests, dtype=torch.int32),
        sampled.new_empty(requests, width, dtype=torch.int64),
    )
    coupled_accept_kernel[(requests,)](
        *(one.contiguous() for one in (sampled, inputs, parents, row_starts)),
        *accepted,
        WIDTH=width,
        BLOCK=triton.next_power_of_2(width),
        num_warps=1,
    )
    return accepted
