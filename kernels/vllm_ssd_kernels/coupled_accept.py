"""The longest path through each draft that the target's own samples follow."""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor


class Accepted(NamedTuple):
    tokens: Tensor  # [requests, width], sampled along the path, then 0
    counts: Tensor  # [requests] int32, the path's rows with the root
    paths: Tensor  # [requests, width], rows within the request, then each column's own


def coupled_accept(
    sampled: Tensor,  # [rows], the target's token after each row's input
    inputs: Tensor,  # [rows]: a request's last token, then its draft
    parents: Tensor,  # [rows], each an earlier row, counted within the request
    row_starts: Tensor,  # [requests + 1] int32
    width: int,  # K + 1
) -> Accepted:
    if sampled.is_cuda:
        from vllm_ssd_kernels.coupled_accept_triton import coupled_accept_triton

        return coupled_accept_triton(sampled, inputs, parents, row_starts, width)
    return coupled_accept_torch(sampled, inputs, parents, row_starts, width)


def coupled_accept_torch(
    sampled: Tensor, inputs: Tensor, parents: Tensor, row_starts: Tensor, width: int
) -> Accepted:
    after, drafted, above = sampled.tolist(), inputs.tolist(), parents.tolist()
    tokens, counts, paths = [], [], []
    for first, end in pairwise(row_starts.tolist()):
        path = [0]
        for row in range(first + 1, end):
            if above[row] == path[-1] and drafted[row] == after[first + path[-1]]:
                path.append(row - first)
        tokens.append([after[first + row] for row in path] + [0] * (width - len(path)))
        counts.append(len(path))
        paths.append([*path, *range(len(path), width)])
    return Accepted(
        sampled.new_tensor(tokens),
        sampled.new_tensor(counts, dtype=torch.int32),
        sampled.new_tensor(paths, dtype=torch.int64),
    )
