"""Runs the draft model on sequences, or on the nodes of trees."""

import ctypes
import mmap
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from vllm.config import VllmConfig

from vllm_ssd.compat.bare_model import BareModel  # isort: skip
from vllm_ssd import portable
from vllm_ssd.compat.attention import (
    CustomAttention,
    allow_custom_attention,
    scoring_of,
    write_cache,
    writes_cache_in_attention,
)
from vllm_ssd.drafter.model.config import INT8_WORKER, draft_config
from vllm_ssd.link.messages import Load
from vllm_ssd_kernels.paged import copy_slots
from vllm_ssd_kernels.tree_attention import TreeLayout, tree_attention


class DraftEngine(BareModel):
    def __init__(self, load: Load) -> None:
        config = draft_config(load)
        super().__init__(config)
        if not self.has_one_kind_of_block:
            raise ValueError(
                "its layers do not share one kind of KV block, so it cannot be "
                "branched. Choose a draft with attention layers only."
            )
        self.graph_kind = _graph_kind(config, self.device)
        self._sleeps_in_vllm: bool = config.model_config.enable_sleep_mode
        self.max_len: int = config.model_config.max_model_len
        self.max_tokens: int = config.scheduler_config.max_num_batched_tokens
        self.has_tree_attention = not allow_custom_attention(self.layers.values())

    def run_trees(
        self, tokens: Tensor, positions: Tensor, slots: Tensor, layout: TreeLayout
    ) -> Tensor:
        """One pass on tree attention; returns [rows, hidden]."""
        metadata = dict.fromkeys(self.layers, _Trees(layout, slots))
        return self.run(tokens, positions, slots, metadata)

    def sleep(self) -> None:
        if self._sleeps_in_vllm:
            super().sleep()
        elif self.device.type == "cpu":
            for cache in self.caches:
                _release_pages(cache.untyped_storage())

    def wake(self) -> None:
        if self._sleeps_in_vllm:
            super().wake()
        for cache in self.caches:
            cache.zero_()  # Padding reads the null block, which must hold no NaN.

    def copy_slots(self, pairs: Tensor) -> Tensor:
        """`pairs` is [2, slots]: the sources, then the destinations."""
        for layer in self.layers.values():
            if not layer.kv_sharing_target_layer_name:
                copy_slots(layer.kv_cache, pairs[0], pairs[1])
        return pairs


def _graph_kind(config: VllmConfig, device: torch.device) -> str | None:
    model = config.model_config
    if model.enforce_eager:
        return None
    if device.type == "cuda":
        return "CUDA"
    if portable.read_switch(portable.GRAPHS_SWITCH) == "0":
        return None
    # A CPU's graph needs our C kernels, which read the layout of a pass as they run.
    is_portable = config.parallel_config.worker_cls == INT8_WORKER
    return "CPU" if is_portable and model.dtype == torch.bfloat16 else None


def _release_pages(storage: UntypedStorage) -> None:
    """Its whole pages go back to the system, and read as zeros when next touched."""
    first = -(-storage.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
    size = (storage.data_ptr() + storage.nbytes() - first) // mmap.PAGESIZE
    pages = ctypes.c_void_p(first), ctypes.c_size_t(max(0, size) * mmap.PAGESIZE)
    ctypes.CDLL(None).madvise(*pages, mmap.MADV_DONTNEED)


@dataclass
class _Trees(CustomAttention):
    layout: TreeLayout
    slots: Tensor

    def attend(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        cache: Tensor,
        output: Tensor,
    ) -> None:
        if writes_cache_in_attention(layer):
            write_cache(layer, cache, self.slots, key, value)
        tree_attention(query, cache, self.layout, scoring_of(layer), output)
