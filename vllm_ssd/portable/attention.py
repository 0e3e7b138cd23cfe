"""An attention backend made of PyTorch's SDPA over the paged KV cache."""

from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
    CommonAttentionMetadata,
)
from vllm.v1.kv_cache_interface import KVCacheLayout

from vllm_ssd.compat.attention import FP8_TYPES, scoring_of, write_cache
from vllm_ssd.compat.check import overrides
from vllm_ssd_kernels.paged import additive_mask, attend, slots_of


def refuse(reasons: list[str]) -> None:
    if reasons:
        raise ValueError(
            f"The portable CPU platform cannot run this model: {'; '.join(reasons)}. "
            "Use a GPU, or vLLM's own CPU build."
        )


@overrides(AttentionBackend)
class PortableBackend(AttentionBackend):
    supported_dtypes: ClassVar = [torch.float16, torch.bfloat16, torch.float32]
    supported_kv_cache_dtypes: ClassVar = ["auto", *FP8_TYPES]

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type["PortableAttention"]:
        return PortableAttention

    @staticmethod
    def get_builder_cls() -> type["PortableMetadataBuilder"]:
        return PortableMetadataBuilder

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        return (KVCacheLayout.LBNHC,)  # A token's keys and values lie together.

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True  # DFlash's queries see their whole block.

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_mm_prefix(cls) -> bool:
        return True


class _Read(NamedTuple):
    """What one request's queries attend to."""

    queries: slice
    slots: Tensor  # [keys]
    mask: Tensor | None  # [queries, keys]


@dataclass
class PortableMetadata:
    """One pass. Indices and masks are built once here, for every layer to use."""

    batch: CommonAttentionMetadata
    block_size: int
    written: Tensor | None  # The tokens that have a slot, if there is padding.
    slots: Tensor  # Theirs.
    _reads: dict[tuple, list[_Read]] = field(default_factory=dict)

    @property
    def block_table(self) -> Tensor:
        return self.batch.block_table_tensor

    def reads(self, window: int | None, sees_images_whole: bool) -> list[_Read]:
        if (kind := (window, sees_images_whole)) not in self._reads:
            images = (sees_images_whole and self.batch.mm_req_doc_ranges) or {}
            bounds = pairwise(self.batch.query_start_loc.tolist())
            requests = zip(
                bounds,
                self.batch.seq_lens.tolist(),
                self.block_table,
                strict=False,
            )
            self._reads[kind] = [
                self._read(start, end, length, blocks, window, images.get(index, []))
                for index, ((start, end), length, blocks) in enumerate(requests)
                if end > start
            ]
        return self._reads[kind]

    def _read(
        self,
        start: int,
        end: int,
        length: int,
        blocks: Tensor,
        window: int | None,
        images: list[tuple[int, int]],  # Each one's first and last position.
    ) -> _Read:
        # Stock drafting pads a request past the context limit, where `length` stops.
        first_query = max(0, length - (end - start))
        first_key = max(0, first_query - window + 1) if window else 0
        slots = slots_of(blocks, self.block_size, first_key, length)
        if end - start == 1:
            return _Read(slice(start, end), slots, None)
        queries = torch.arange(first_query, first_query + end - start)
        queries, keys = queries[:, None], torch.arange(first_key, length)
        visible = keys <= queries
        if not self.batch.causal:
            visible = keys - queries < (window or length)
        for first, last in images:
            visible |= (queries >= first) & (keys <= last)
        if window:
            visible &= queries - keys < window
        return _Read(slice(start, end), slots, additive_mask(visible))


@overrides(AttentionMetadataBuilder)
class PortableMetadataBuilder(AttentionMetadataBuilder):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)  # Abstract in the base class.

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> PortableMetadata:
        batch = common_attn_metadata
        refuse(
            [] if isinstance(batch.causal, bool) else ["mixed causality not supported"]
        )
        slots, written = batch.slot_mapping, None
        if slots.min() < 0:
            written = torch.where(slots >= 0)[0]
            slots = slots[written]
        return PortableMetadata(batch, self.kv_cache_spec.block_size, written, slots)


@overrides(AttentionImpl)
class PortableAttention(AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        **extra: Any,
    ) -> None:
        self.logits_soft_cap, self.sinks = logits_soft_cap, extra.pop("sinks", None)
        features = {"ALiBi": alibi_slopes, **extra}
        refuse([f"{k} not supported" for k, v in features.items() if v is not None])
        self.num_heads, self.num_kv_heads = num_heads, num_kv_heads
        self.head_size, self.scale = head_size, float(scale)
        self.sliding_window, self.kv_cache_dtype = sliding_window, kv_cache_dtype

    def do_kv_cache_update(
        self,
        layer: Any,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        slot_mapping: Tensor,
    ) -> None:
        """DFlash writes its context's KV through this. `forward` writes its own."""
        kept = slot_mapping >= 0
        write_cache(layer, kv_cache, slot_mapping[kept], key[kept], value[kept])

    def forward(
        self,
        layer: Any,
        query: Tensor,  # [tokens, heads, head_size]
        key: Tensor,  # [tokens, kv_heads, head_size]
        value: Tensor,  # [tokens, kv_heads, head_size]
        kv_cache: Tensor,  # [blocks, kv_heads, block_size, 2 * head_size]
        attn_metadata: PortableMetadata | None,
        output: Tensor,  # [tokens, heads, head_size]
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if attn_metadata is None:  # The profile run. Left empty, it would spread NaN.
            return output.zero_()
        if not layer.kv_sharing_target_layer_name:
            if (written := attn_metadata.written) is not None:
                key, value = key[written], value[written]
            write_cache(layer, kv_cache, attn_metadata.slots, key, value)
        scoring = scoring_of(layer)
        reads = attn_metadata.reads(self.sliding_window, layer.use_mm_prefix)
        for rows, slots, mask in reads:
            attend(query[rows], kv_cache, slots, mask, scoring, output[rows])
        return output
