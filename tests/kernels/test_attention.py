import random

import pytest
import torch
from support import kernel_cases

from vllm_ssd_kernels import native
from vllm_ssd_kernels.paged import (
    additive_mask,
    attend,
    read_slots,
    slots_of,
    write_slots,
)
from vllm_ssd_kernels.scoring import Fp8, Scoring
from vllm_ssd_kernels.tree_attention import tree_attention

BLOCK = 16


def make_cache(kv_heads, size, dtype, token_major=True):
    cache = torch.randn(64, BLOCK, kv_heads, 2 * size).to(dtype).transpose(1, 2)
    return cache if token_major else cache.contiguous()


def by_definition(query, cache, slots, scale):
    """One query over all of `slots`, in float64."""
    kv = cache[slots // cache.shape[2], :, slots % cache.shape[2]].double()
    key, value = kv.repeat_interleave(len(query) // kv.shape[1], dim=1).chunk(2, -1)
    weights = (torch.einsum("hd,khd->hk", query.double(), key) * scale).softmax(-1)
    return torch.einsum("hk,khd->hd", weights, value)


def assert_close(actual, expected):
    tolerance = 1e-5 if actual.dtype == torch.float32 else 2e-2
    torch.testing.assert_close(actual.double(), expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("seed", range(12))
def test_attend(dtype, seed):
    rng, _ = random.Random(seed), torch.manual_seed(seed)
    kv_heads, group = rng.choice([1, 3, 4]), rng.choice([1, 3, 8])
    size, queries = rng.choice([16, 24, 64, 128]), rng.choice([1, 2, 5, 13, 40])
    cache = make_cache(kv_heads, size, dtype, token_major=seed % 4 > 0)
    slots = torch.randperm(64 * BLOCK)[: rng.choice([1, 7, 8, 9, 300])]
    # A slice of a wider tensor, as a fused projection gives.
    query = torch.randn(queries, kv_heads * group + 2, size).to(dtype)[:, 1:-1]
    visible = torch.rand(queries, len(slots)) < 0.6
    visible[:, -1] = True
    output = torch.empty(query.shape, dtype=dtype)
    attend(query, cache, slots, additive_mask(visible), Scoring(0.2), output)
    for row in range(queries):
        expected = by_definition(query[row], cache, slots[visible[row]], 0.2)
        assert_close(output[row], expected)
    attend(query, cache, slots, None, Scoring(0.2), output)
    assert_close(output[0], by_definition(query[0], cache, slots, 0.2))


@pytest.mark.parametrize("seed", range(16))
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_each_row_of_a_tree_sees_its_own_text(dtype, seed):
    """In bfloat16 and with an even seed this is the C kernel; otherwise PyTorch's."""
    query, cache, layout, scoring = kernel_cases.attention(seed, dtype, 64, "cpu")
    output, (scale, window, *_) = query.new_empty(query.shape), scoring
    tree_attention(query, cache, layout, scoring, output)
    owners = layout.group_owners.repeat_interleave(layout.group_starts.diff())
    for row, blocks in enumerate(layout.block_table[owners]):
        shared = slots_of(blocks, cache.shape[2], 0, layout.shared_len[row])
        slots = torch.cat((shared, layout.own_slots[row, : layout.own_len[row]]))
        expected = by_definition(query[row], cache, slots[-(window or 0) :], scale)
        assert_close(output[row], expected)


@pytest.mark.parametrize("kind", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_an_fp8_cache_gives_what_its_rounded_numbers_do(kind):
    torch.manual_seed(0)
    fp8, slots = Fp8(kind, *0.05 + torch.rand(3, 2)), torch.arange(40)
    query, (key, value) = torch.randn(1, 6, 16), torch.randn(2, 40, 2, 16)
    exact, cache = make_cache(2, 16, torch.float32), make_cache(2, 16, torch.uint8)
    scaled = (key, fp8.key_scale[:, None]), (value, fp8.value_scale[:, None])
    write_slots(exact, slots, *((x / by).to(kind).float() * by for x, by in scaled))
    write_slots(cache, slots, *fp8.encode(key, value))
    output = torch.empty_like(query)
    attend(query, cache, slots, None, Scoring(0.2, fp8=fp8), output)
    assert_close(output[0], by_definition(query[0], exact, slots, 0.2))


@pytest.mark.skipif(not native.LANES, reason="needs AVX2")
@pytest.mark.parametrize("size", [64, 128])
def test_verifying_gives_the_very_bits_of_plain_decoding(size):
    torch.manual_seed(0)
    cache, slots = make_cache(3, size, torch.bfloat16), torch.randperm(64 * BLOCK)[:131]
    query = torch.randn(6, 6, size).bfloat16()
    lengths = torch.arange(126, 132)
    together, alone = torch.empty_like(query), torch.empty_like(query)
    mask = additive_mask(torch.arange(131) < lengths[:, None])
    attend(query, cache, slots, mask, Scoring(0.2), together)
    for row, length in enumerate(lengths):
        attend(
            query[row, None],
            cache,
            slots[:length],
            None,
            Scoring(0.2),
            alone[row, None],
        )
    assert torch.equal(together, alone)


@pytest.mark.skipif(not native.LANES, reason="needs AVX2")
@pytest.mark.parametrize("seed", range(0, 40, 2))
def test_each_node_of_a_tree_has_those_bits_too(seed):
    query, cache, layout, _ = kernel_cases.attention(seed, torch.bfloat16, 64, "cpu")
    together, alone = query.new_empty(2, *query.shape)
    tree_attention(query, cache, layout, Scoring(0.125), together)
    owners = layout.group_owners.repeat_interleave(layout.group_starts.diff())
    for row, blocks in enumerate(layout.block_table[owners]):
        shared = slots_of(blocks, cache.shape[2], 0, layout.shared_len[row])
        slots = torch.cat((shared, layout.own_slots[row, : layout.own_len[row]]))
        attend(query[row, None], cache, slots, None, Scoring(0.125), alone[row, None])
    assert torch.equal(together, alone)


@pytest.mark.skipif(not native.LANES, reason="needs AVX2")
def test_the_c_kernel_builds_where_it_should():
    assert native.load("paged_attention", 6, 6) and native.load("tree_attention", 10, 9)
    assert native.load("write_slots", 4, 5) and native.load("best_scores", 4, 3)


@pytest.mark.parametrize("token_major", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("rows", [1, 7, 200])
def test_a_write_changes_its_own_slots_and_no_others(rows, dtype, token_major):
    torch.manual_seed(rows)
    cache, slots = make_cache(3, 24, dtype, token_major), torch.randperm(64 * BLOCK)
    key, value = torch.randn(rows, 3, 24).to(dtype), torch.randn(rows, 5, 24).to(dtype)
    expected = read_slots(cache, slots)
    expected[:rows] = torch.cat((key, value[:, 2:]), dim=2)
    write_slots(cache, slots[:rows], key, value[:, 2:])
    assert torch.equal(read_slots(cache, slots), expected)
