"""Random, ragged inputs for the Triton kernels."""

import random
from itertools import accumulate

import torch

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
    width = rng.randint(2, 9)
    starts = [0, *accumulate(rng.randint(1, width) for _ in range(rng.randint(1, 9)))]
    sampled = torch.randint(0, 50, (starts[-1],))
    # Mostly what was sampled, even across requests; -1 is vLLM's placeholder.
    inputs = sampled.roll(1).int().masked_fill(torch.rand(starts[-1]) < 0.2, -1)
    return (
        sampled.to(device),
        inputs.to(device),
        torch.tensor(starts).int().to(device),
        width,
    )
