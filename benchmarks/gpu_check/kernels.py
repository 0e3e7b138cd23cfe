"""Each kernel beside its peers and the bandwidth limit."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.gpu_check import setting
from benchmarks.gpu_check.setting import DEVICE, NODES, PAGE, Figures, K, device_us
from vllm_ssd.drafter.model.draws import LIKELIEST
from vllm_ssd.tree.grower import CHILDREN
from vllm_ssd.verify.shapes import chain_parents, shapes_of
from vllm_ssd_kernels import lay_out_trees
from vllm_ssd_kernels.coupled_accept import coupled_accept
from vllm_ssd_kernels.gather_outcomes import Texts, gather_outcomes
from vllm_ssd_kernels.keep_paths import Caches, keep_paths
from vllm_ssd_kernels.noised_topk import noised_topk, noised_topk_torch
from vllm_ssd_kernels.scoring import Scoring
from vllm_ssd_kernels.tree_attention import TreeLayout, tree_attention

_KV_HEADS = setting.DRAFT[4]  # The target has as many.
_SIZE = setting.HEAD_SIZE
# Each call takes another layer's cache, as in a pass; one alone would stay in L2.
_LAYERS = setting.DRAFT[0]


def run() -> Figures:
    source = torch.zeros(1 << (28 if setting.ON_GPU else 22), device=DEVICE)
    bytes_per_us = source.nbytes / device_us(source.sum)
    yield {"read_gb_per_s": round(bytes_per_us / 1e3)}
    for context in (setting.CONTEXT, setting.LONG_CONTEXT):
        for name, model in (("", setting.DRAFT), ("target_", setting.TARGET)):
            figures = _attention(model[3], context, bytes_per_us)
            yield {f"{name}attention_us_at_{context}": figures}

    logits = torch.randn(NODES, setting.VOCAB, device=DEVICE).bfloat16()
    rows = torch.arange(NODES, device=DEVICE)
    args = logits, torch.ones(NODES, device=DEVICE), rows, rows
    for k in (CHILDREN, LIKELIEST):
        yield {
            f"noised_top_{k}_us": {
                "ours": device_us(partial(noised_topk, *args, k, args[1])),
                "pytorch": device_us(partial(noised_topk_torch, *args, k, args[1])),
                "limit": round(logits.nbytes / bytes_per_us, 1),
            }
        }
    starts = torch.tensor([0, K + 1], dtype=torch.int32, device=DEVICE)
    rows = rows[: K + 1]
    # All of a chain is accepted.
    accept = rows + 1, rows.int(), rows - 1, starts, K + 1
    yield {"coupled_accept_us": device_us(partial(coupled_accept, *accept))}

    shape = setting.TARGET[0], 1, _KV_HEADS, PAGE, 2 * _SIZE
    caches = Caches(torch.zeros(shape, dtype=torch.bfloat16, device=DEVICE).unbind())
    paths = torch.where(rows <= K // 2, 2 * rows, rows)[None]  # Every other row.
    yield {"keep_paths_us": device_us(partial(keep_paths, caches, rows, starts, paths))}

    yield {"lay_out_trees_us": device_us(_lay_out_a_chain(rows, starts))}
    lengths = starts[1:]
    texts = Texts(rows.int()[None], lengths, rows[:1])
    gather = partial(gather_outcomes, texts, rows[:1], lengths, K + 1)
    yield {"gather_outcomes_us": device_us(gather)}


def _lay_out_a_chain(rows: Tensor, starts: Tensor) -> Callable[[], None]:
    shapes = torch.from_numpy(shapes_of(chain_parents(1, K))).to(DEVICE)
    batch = lay_out_trees.Batch(
        shapes, rows[:1], starts, starts, rows.clone(), rows[None]
    )
    sizes = (6, 2 * K), (2, 2 * K), (1, 2 * K, K + 1), (1, 2 * K)
    tables = lay_out_trees.Tables(*map(rows.new_zeros, sizes))
    step = lay_out_trees.Sizes(1, K + 1, True)
    return partial(lay_out_trees.lay_out_trees, batch, step, tables)


def _attention(heads: int, context: int, bytes_per_us: float) -> dict[str, Any]:
    """One layer's time, for nodes that are all children of the context."""
    pages = context // PAGE
    shape = (_LAYERS, pages + NODES, PAGE, _KV_HEADS, 2 * _SIZE)
    caches = torch.randn(shape, dtype=torch.bfloat16, device=DEVICE).transpose(2, 3)
    query = caches.new_empty(NODES, heads, _SIZE).normal_()
    figures: dict[str, Any] = {
        "limit": round(caches[0, :pages].nbytes / bytes_per_us, 1)
    }
    expected = _ours(query, context)(caches[0]).clone()
    for peer in (_ours, _sdpa, _per_node, _xformers, _flash_on_a_chain):
        name = peer.__name__.lstrip("_")
        try:
            attend = peer(query, context)
            # In a chain, only the first row is a child of the context.
            rows = slice(1 if peer is _flash_on_a_chain else None)
            found = attend(caches[0])[rows]
            torch.testing.assert_close(found, expected[rows], atol=0.02, rtol=0)
            all_layers = partial(lambda f: [f(cache) for cache in caches], attend)
            figures[name] = round(device_us(all_layers) / _LAYERS, 1)
        except Exception as error:  # A peer's trouble must not cost the other figures.
            if peer is _ours or isinstance(error, AssertionError):
                raise
            figures[name] = f"not run: {error}"
    return figures


def _own_pages(context: int) -> Tensor:
    return context // PAGE + torch.arange(NODES, device=DEVICE)


def _ours(query: Tensor, context: int) -> Callable[[Tensor], Tensor]:
    output, ones = torch.empty_like(query), torch.ones_like(_own_pages(context))
    layout = TreeLayout(
        group_starts=torch.tensor([0, NODES], device=DEVICE),
        group_owners=torch.tensor([0], device=DEVICE),
        block_table=torch.arange(context // PAGE, device=DEVICE).int()[None],
        shared_len=ones * context,
        own_slots=_own_pages(context)[:, None] * PAGE + torch.arange(K, device=DEVICE),
        own_len=ones,
    )

    def attend(cache: Tensor) -> Tensor:
        tree_attention(query, cache, layout, Scoring(_SIZE**-0.5), output)
        return output

    return attend


def _sdpa(query: Tensor, context: int) -> Callable[[Tensor], Tensor]:
    """With a tree mask, and spared the gather: these pages happen to be in order."""
    slots = torch.arange(context + NODES * PAGE, device=DEVICE)
    mask = (slots < context) | (slots == _own_pages(context)[:, None] * PAGE)
    mask = mask.repeat(query.shape[1] // _KV_HEADS, 1)
    grouped = query.transpose(0, 1).reshape(1, _KV_HEADS, -1, _SIZE)

    def attend(cache: Tensor) -> Tensor:
        k, v = cache.transpose(1, 2).flatten(0, 1).transpose(0, 1)[None].chunk(2, -1)
        output = torch.nn.functional.scaled_dot_product_attention(grouped, k, v, mask)
        return output.reshape(-1, NODES, _SIZE).transpose(0, 1)

    return attend


def _per_node(query: Tensor, context: int) -> Callable[[Tensor], Tensor]:
    """vLLM's FlashAttention with a block table for each node."""
    shared = torch.arange(context // PAGE, device=DEVICE).expand(NODES, -1)
    tables = torch.cat((shared, _own_pages(context)[:, None]), dim=1)
    return _flash(query, context, tables)


def _flash_on_a_chain(query: Tensor, context: int) -> Callable[[Tensor], Tensor]:
    """What the target runs with `"shape": "chain"`."""
    return _flash(
        query, context, torch.arange(context // PAGE + NODES, device=DEVICE)[None]
    )


def _flash(query: Tensor, context: int, tables: Tensor) -> Callable[[Tensor], Tensor]:
    """The rows are shared evenly among the block tables."""
    if not setting.ON_GPU:
        raise ImportError("vLLM's FlashAttention needs a GPU")
    from vllm.v1.attention.backends import fa_utils

    rows, tables = NODES // len(tables), tables.int()
    starts = torch.arange(0, NODES + 1, rows, dtype=torch.int32, device=DEVICE)
    lengths = torch.full_like(starts[1:], context + rows)
    version = fa_utils.get_flash_attn_version()
    return lambda cache: fa_utils.flash_attn_varlen_func(
        query,
        *cache.transpose(1, 2).chunk(2, dim=-1),
        max_seqlen_q=rows,
        cu_seqlens_q=starts,
        max_seqlen_k=context + rows,
        seqused_k=lengths,
        causal=True,
        block_table=tables,
        fa_version=version,
    )


def _xformers(query: Tensor, context: int) -> Callable[[Tensor], Tensor]:
    if not setting.ON_GPU:
        raise ImportError("xformers needs a GPU")
    from xformers.ops.fmha.attn_bias import BlockDiagonalPaddedKeysMask
    from xformers.ops.tree_attention import tree_attention

    shared = BlockDiagonalPaddedKeysMask.from_seqlens([NODES], context, [context])
    own = torch.eye(NODES, device=DEVICE).log().to(query.dtype)
    grouped = query.view(1, NODES, _KV_HEADS, -1, _SIZE)

    def attend(cache: Tensor) -> Tensor:
        by_slot = cache.transpose(1, 2).flatten(0, 1)[None, :, :, None]
        by_slot = by_slot.expand(-1, -1, -1, grouped.shape[3], -1)
        own_kv = by_slot[:, context::PAGE].chunk(2, dim=-1)
        shared_kv = by_slot[:, :context].chunk(2, dim=-1)
        return tree_attention(grouped, *own_kv, *shared_kv, own, shared).reshape(
            query.shape
        )

    return attend
