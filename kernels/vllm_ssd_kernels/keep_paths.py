"""Moves the KV of each accepted path into the slots where a chain would have it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from vllm_ssd_kernels.paged import copy_slots


class Caches:
    """Layers' caches that have the same shape and strides, and share their slots."""

    def __init__(self, layers: Sequence[Tensor]) -> None:
        self.layers, first = layers, layers[0]
        # In elements, from the first layer's start.
        offsets = [
            (one.data_ptr() - first.data_ptr()) // one.itemsize for one in layers
        ]
        self.offsets = torch.tensor(offsets, device=first.device)


def keep_paths(
    caches: Caches,
    slots: Tensor,  # [rows]
    row_starts: Tensor,  # [requests + 1]
    paths: Tensor,  # [requests, width], as `coupled_accept` gives them
) -> None:
    if slots.is_cuda:
        from vllm_ssd_kernels.keep_paths_triton import keep_paths_triton

        keep_paths_triton(caches, slots, row_starts, paths)
    else:
        keep_paths_torch(caches, slots, row_starts, paths)


def keep_paths_torch(
    caches: Caches, slots: Tensor, row_starts: Tensor, paths: Tensor
) -> None:
    depths = torch.arange(paths.shape[1], device=paths.device)
    requests, moved = (paths != depths).nonzero(as_tuple=True)
    if len(moved):
        first = row_starts[requests]
        pair = slots[first + paths[requests, moved]], slots[first + moved]
        for cache in caches.layers:
            copy_slots(cache, *pair)
