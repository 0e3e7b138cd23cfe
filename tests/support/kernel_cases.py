"""Random, ragged inputs for the Triton kernels."""

import random
from itertools import accumulate

import torch

from vllm_ssd_kernels.coupled_accept import coupled_accept_torch
from vllm_ssd_kernels.keep_paths import Caches
from vllm_ssd_kernels.tree_attention import TreeLayout


def seeded(seed):
    torch.manual_seed(seed)
    return random.Random(seed)


def attention(seed, dtype, size, device):
    """Arguments of `tree_attention`, but for the output."""
    rng = seeded(seed)
    kv_heads, group = rng.choice([1, 2]), rng.choice([1, 3, 8])
    page, depth = rng.choice([16, 32]), rng.choice([1, 5, 31])
    blocks, counts, owners, shared, paths = torch.randperm(80), [], [], [], []
    free = (blocks[40:, None] * page + torch.arange(page)).flatten().tolist()
    for owner in rng.sample(range(3), rng.randint(1, 3)):
        length, tree = rng.choice([0, 5, 64, 65, 200]), [[]]
        committed = rng.randint(
            0, min(length, 4)
        )  # These rows have no slots of their own.
        shared += range(length - committed + 1, length + 1)
        paths += [[]] * committed
        for _ in range(nodes := rng.choice([1, 2, 12])):
            parent = rng.choice(
                [path for path in tree[-3:] if len(path) < depth] or [[]]
            )
            tree.append([*parent, free.pop()])
        shared, paths = shared + [length] * nodes, paths + tree[1:]
        counts, owners = [*counts, committed + nodes], [*owners, owner]
    tensors = (
        torch.tensor([0, *accumulate([*counts, 0])]),  # A graph has empty groups.
        torch.tensor([*owners, 0]),
        blocks[:39].view(3, 13).int(),
        torch.tensor(shared),
        torch.tensor([len(path) for path in paths]),
        torch.tensor([path + [-1] * (depth - len(path)) for path in paths]),
    )
    layout = TreeLayout(*(tensor.to(device) for tensor in tensors))
    cache = torch.randn(80, page, kv_heads, 2 * size).to(device, dtype).transpose(1, 2)
    query = torch.randn(len(shared), kv_heads * group + 1, size).to(device, dtype)[
        :, 1:
    ]
    cache = cache.contiguous() if seed % 2 else cache
    return query, cache, layout, size**-0.5, rng.choice([None, None, 3, 70])


def topk(seed, dtype, device):
    rng = seeded(seed)
    rows, vocab = rng.randint(1, 4), rng.choice([50, 2048, 4500])
    logits = 3 * torch.randn(rows, vocab + 8)
    if seed % 3 == 2:
        logits[:, 40:] = -torch.inf  # As top-k leaves them.
    tensors = (
        torch.tensor([rng.choice([0.0, 0.6, 1.0]) for _ in range(rows)]),
        torch.tensor([rng.randint(-(2**63), 2**63 - 1) for _ in range(rows)]),
        torch.randint(0, 100_000, (rows,)),
    )
    logits = logits.to(device, dtype)[:, :vocab]
    return (
        logits,
        *(tensor.to(device) for tensor in tensors),
        rng.choice([1, 5, 17]),
        torch.full((rows,), 0.8, device=device),
    )


def accept(seed, device):
    rng = seeded(seed)
    width = rng.randint(2, 20)
    counts = [rng.randint(1, width) for _ in range(rng.randint(1, 9))]
    parents = [
        rng.randint(max(0, row - 3), max(0, row - 1))
        for n in counts
        for row in range(n)
    ]
    # Few ids, so that many match, siblings too; -1 is vLLM's placeholder.
    sampled = torch.randint(0, 2, (len(parents),))
    inputs = torch.randint(0, 2, (len(parents),)).int()
    inputs.masked_fill_(torch.rand(len(parents)) < 0.1, -1)
    starts = torch.tensor([0, *accumulate(counts)]).int()
    tensors = sampled, inputs, torch.tensor(parents).int(), starts
    return *(tensor.to(device) for tensor in tensors), width


def keep(seed, device):
    """Arguments of `keep_paths`. Each layer's cache is an allocation of its own."""
    *inputs, starts, width = accept(seed, "cpu")
    paths = coupled_accept_torch(*inputs, starts, width).paths
    layers = [torch.randn(12, 16, 3, 32).half().to(device) for _ in range(2)]
    layers = [layer.transpose(1, 2) for layer in layers]
    layers = [layer.contiguous() for layer in layers] if seed % 2 else layers
    slots = torch.randperm(12 * 16)[: starts[-1]]
    return Caches(layers), *(tensor.to(device) for tensor in (slots, starts, paths))
