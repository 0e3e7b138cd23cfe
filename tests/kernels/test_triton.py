"""Each Triton kernel against its twin: on the GPU, or else under the interpreter."""

import os
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import pytest
import torch
from support import kernel_cases as cases

from vllm_ssd_kernels.coupled_accept import coupled_accept_torch
from vllm_ssd_kernels.coupled_accept_triton import coupled_accept_triton
from vllm_ssd_kernels.gather_outcomes import gather_outcomes_numpy
from vllm_ssd_kernels.gather_outcomes_triton import gather_outcomes_triton
from vllm_ssd_kernels.keep_paths import keep_paths_torch
from vllm_ssd_kernels.keep_paths_triton import keep_paths_triton
from vllm_ssd_kernels.lay_out_trees import lay_out_trees_numpy
from vllm_ssd_kernels.lay_out_trees_triton import lay_out_trees_triton
from vllm_ssd_kernels.noised_topk import noised_topk_torch
from vllm_ssd_kernels.noised_topk_triton import noised_topk_triton
from vllm_ssd_kernels.paged import read_slots
from vllm_ssd_kernels.scoring import Scoring
from vllm_ssd_kernels.tree_attention import TreeLayout, tree_attention_torch
from vllm_ssd_kernels.tree_attention_triton import (
    merge_own_kernel,
    tree_attention_triton,
)

DEVICE = "cpu" if "TRITON_INTERPRET" in os.environ else "cuda"


@pytest.mark.parametrize(
    "dtype",
    # The interpreter multiplies bfloat16's bits as integers.
    [torch.float16, torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)],
)
@pytest.mark.parametrize("seed", range(10))
def test_tree_attention(seed, dtype):
    size = (128, 256)[seed // 2 % 2] // dtype.itemsize
    assert_attention_agrees(cases.attention(seed, dtype, size, DEVICE), dtype)


@pytest.mark.parametrize(
    "dtype", [torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize("extras", cases.EXTRAS)
def test_tree_attention_on_todays_layers(extras, dtype):
    seed = cases.EXTRAS.index(extras)
    args = cases.attention(seed, dtype, (512, 256, 64)[seed % 3], DEVICE)
    assert_attention_agrees(cases.with_extras(extras, *args), dtype)


def test_one_program_may_take_every_group(monkeypatch):
    monkeypatch.setattr("vllm_ssd_kernels.tree_attention_triton._MOST_PROGRAMS", 1)
    args = cases.attention(4, torch.float16, 64, DEVICE)
    assert len(args[2].group_owners) > 2
    assert_attention_agrees(args, torch.float16)


def assert_attention_agrees(args, dtype):
    ours, twins = (args[0].new_empty(args[0].shape, dtype=dtype) for _ in range(2))
    tree_attention_triton(*args, ours)
    tree_attention_torch(*args, twins)
    tolerance = {torch.float16: 4e-3, torch.float32: 1e-4, torch.bfloat16: 3e-2}[dtype]
    torch.testing.assert_close(ours, twins, atol=tolerance, rtol=0)


@pytest.mark.parametrize("seed", range(9))
def test_noised_topk(seed):
    args = cases.topk(seed, (torch.float32, torch.bfloat16)[seed % 2], DEVICE)
    ours, twins = noised_topk_triton(*args), noised_topk_torch(*args)
    torch.testing.assert_close(ours.log_probs, twins.log_probs, atol=1e-3, rtol=0)
    # Greedy bfloat16 logits have exact ties, which may come in either order.
    differ = ours.tokens != twins.tokens
    assert not differ[args[1] > 0].any()
    assert torch.equal(*(args[0].gather(1, top.tokens) for top in (ours, twins)))


def test_the_noise_picks_vllms_tokens():
    from vllm.v1.worker.gpu.sample.gumbel import gumbel_sample

    torch.manual_seed(0)
    logits, rows = torch.randn(24, 2500, device=DEVICE), torch.arange(24, device=DEVICE)
    temperature = torch.tensor([0.0, 0.5, 1.0, 2.0] * 6, device=DEVICE)
    seeds = torch.randint(-(2**63), 2**63 - 1, (24,), device=DEVICE)
    theirs = gumbel_sample(logits, rows, temperature, seeds, 7 * rows, True, False)
    for ours in (noised_topk_triton, noised_topk_torch):
        top = ours(logits, temperature, seeds, 7 * rows, 1, temperature + 1)
        assert torch.equal(top.tokens[:, 0], theirs)


@pytest.mark.parametrize("seed", range(10))
def test_coupled_accept(seed):
    sampled, inputs, parents, starts, width = args = cases.accept(seed, DEVICE)
    tokens, counts, paths = accepted = coupled_accept_triton(*args)
    torch.testing.assert_close(accepted, coupled_accept_torch(*args))
    for request, (first, end) in enumerate(pairwise(starts)):
        path = paths[request, : counts[request]]
        rows, others = first + path, slice(first + 1, end)
        assert torch.equal(parents[rows[1:]].long(), path[:-1])
        assert torch.equal(inputs[rows[1:]].long(), sampled[rows[:-1]])
        assert torch.equal(tokens[request, : len(path)], sampled[rows])
        assert sampled[rows[-1]] not in inputs[others][parents[others] == path[-1]]
    assert tokens.shape == (len(counts), width)


@pytest.mark.parametrize("keep", [keep_paths_triton, keep_paths_torch])
@pytest.mark.parametrize("seed", [0, 3, 5])
def test_keep_paths(seed, keep):
    caches, slots, starts, paths = args = cases.keep(seed, DEVICE)
    own = torch.arange(paths.shape[1], device=DEVICE) < starts.diff()[:, None]
    sources = slots[(starts[:-1, None] + paths)[own]]
    expected = [read_slots(layer, sources) for layer in caches.layers]
    keep(*args)
    assert not torch.equal(sources, slots)
    for layer, kv in zip(caches.layers, expected, strict=True):
        assert torch.equal(read_slots(layer, slots), kv)


@pytest.mark.parametrize("seed", range(12))
def test_lay_out_trees(seed):
    ours, twins = cases.trees(seed, DEVICE), cases.trees(seed, "cpu")
    lay_out_trees_triton(*ours)
    lay_out_trees_numpy(*twins)
    torch.testing.assert_close(ours, twins, check_device=False)
    assert (twins[2].rows[:, 0] != -7).all()


@pytest.mark.parametrize("seed", range(8))
def test_gather_outcomes(seed):
    ours = gather_outcomes_triton(*cases.outcomes(seed, DEVICE))
    assert torch.equal(ours.cpu(), gather_outcomes_numpy(*cases.outcomes(seed, "cpu")))


@pytest.mark.parametrize("kv_heads", [1, 8])
def test_the_number_of_rows_never_compiles_tree_attention_again(monkeypatch, kv_heads):
    """Triton compiles again for new constants, and for an integer that newly is 1 or
    a multiple of 16. `splits` and `groups` are exempt."""
    launches, exempt = set(), ("splits", "groups")

    def note(kernel, *args, grid, warmup, **constants):
        named = zip(kernel.arg_names, args, strict=False)
        ints = [n for name, n in named if type(n) is int and name not in exempt]
        kinds = [(n == 1, n % 16 == 0) for n in ints]
        launches.add((kernel.fn, *kinds, *constants.items()))

    monkeypatch.setattr(type(merge_own_kernel), "run", note)
    cache, table = torch.zeros(1, kv_heads, 16, 256), torch.zeros(1, 2048)
    for rows in range(1, 600, 3):
        query = torch.empty(
            rows, 8 * kv_heads, 128, dtype=torch.bfloat16, device="meta"
        )
        row, own = torch.zeros(rows), torch.zeros(rows, 16)
        layout = TreeLayout(row, row, table, row, row, own)
        tree_attention_triton(query, cache, layout, Scoring(1.0), query)
    assert len(launches) == 2


@pytest.mark.parametrize(
    "sm", ["90", *(pytest.param(sm, marks=pytest.mark.long) for sm in ("80", "100"))]
)
def test_every_kernel_compiles(sm):
    tests = Path(__file__).parents[1]
    env = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "support.compile_ahead", sm]
    built = subprocess.check_output(command, cwd=tests, env=env, text=True).splitlines()
    kernels = "shared_context", "merge_own", "noised_topk", "coupled_accept"
    kernels += "keep_paths", "merge_drafts", "tree_conv", "tree_recurrence"
    kernels += "lay_out_trees", "gather_outcomes"
    assert {*built} == {f"{name}_kernel sm_{sm}" for name in kernels}
