"""Random, ragged inputs for the Triton kernels."""

import random
from itertools import accumulate

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from vllm_ssd.verify.shapes import shapes_of
from vllm_ssd_kernels import lay_out_trees
from vllm_ssd_kernels.coupled_accept import coupled_accept_torch
from vllm_ssd_kernels.delta_net import DeltaNet, StateLayout
from vllm_ssd_kernels.gather_outcomes import Texts
from vllm_ssd_kernels.keep_paths import Caches
from vllm_ssd_kernels.merge_drafts import CELLS, Merged, Offers, Slots
from vllm_ssd_kernels.scoring import Fp8, Scoring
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
    return query, cache, layout, Scoring(size**-0.5, rng.choice([None, None, 3, 70]))


EXTRAS = "sinks", "cap", "e4m3", "e5m2", "e4m3 query", "sinks cap e4m3"


def with_extras(extras, query, cache, layout, scoring):
    """Those arguments for a layer that has these of `EXTRAS`."""
    heads, kv_heads = query.shape[1], cache.shape[1]
    if "sinks" in extras:
        scoring = scoring._replace(sinks=2 + torch.randn(heads).to(query))
    if "cap" in extras:
        scoring = scoring._replace(cap=1.5)
    if "m" in extras:
        dtype = torch.float8_e5m2 if "e5m2" in extras else torch.float8_e4m3fn
        scales = (0.5 + torch.rand(3, kv_heads)).to(query.device)
        scoring = scoring._replace(
            fp8=Fp8(dtype, scales[0, :1].expand(kv_heads), *scales[1:])
        )
        cache = cache.to(dtype).view(torch.uint8)
        query = query.to(dtype) if "query" in extras else query
    return query, cache, layout, scoring


def delta_net(seed, dtype, device):
    """Arguments of `tree_delta_net`, less the output. The last request is padding."""
    rng = seeded(seed)
    taps, width, key_heads = (4, 2)[seed % 2], rng.choice([6, 8]), rng.choice([1, 2])
    counts = [width, 1, rng.randint(2, width), rng.choice([0, 2])]
    parents = [
        rng.randint(max(0, row - 3), max(0, row - 1 - (row == n - 1)))
        for n in counts
        for row in range(n)
    ]
    rows, channels, blocks = len(parents), 2 * key_heads * 24 + 4 * 40, 4 * width + 1
    slots = (1 + torch.randperm(blocks - 1)).view(4, width).int()
    slots[-1] = 0
    starts = torch.tensor([0, *accumulate(counts)]).int()
    accepted = torch.randint(1, width + 1, (4,)).int()
    layout = StateLayout(starts, torch.tensor(parents), slots, accepted)
    net = DeltaNet(
        (torch.randn(channels, taps) / 2).to(dtype),
        torch.randn(4) - 1,
        torch.randn(4).to(dtype),
        rng.choice([1.0, 2.0]),
        torch.randn(blocks, taps - 2 + width, channels).to(dtype),
        torch.randn(blocks, 4, 40, 24),
    )
    # They are slices of the wider tensors that a fused projection gives.
    wide = torch.randn(rows, channels + 8).to(device, dtype)
    inputs = wide.split([channels, 4, 4], dim=1)
    return *inputs, *tree_map_only(torch.Tensor, lambda x: x.to(device), (net, layout))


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


def trees(seed, device):
    """Arguments of `lay_out_trees`. Odd seeds are a CUDA graph's, with padding."""
    rng = seeded(seed)
    width, real, is_graph = rng.choice([1, 5, 15, 40]), rng.randint(1, 5), seed % 2 == 1
    counts = [rng.randint(1, width + 1) for _ in range(real)]
    tokens = [count + rng.choice([0, 0, 9]) * (count == 1) for count in counts]
    if is_graph:
        counts = tokens = counts[:1] * (real + rng.randint(0, 2))
    parents = [[rng.randint(0, row) for row in range(width)] for _ in range(8)]
    slots = torch.randint(0, 999, (rng.randint(1, 3), 400))[:, : sum(tokens)]
    slots[:, sum(tokens[:real]) :] = -1
    batch = lay_out_trees.Batch(
        torch.from_numpy(shapes_of(np.array(parents))),
        torch.randperm(8)[:real],
        *(torch.tensor([0, *accumulate(n[:real])]).int() for n in (counts, tokens)),
        torch.cat([rng.randrange(99) + torch.arange(count) for count in tokens]),
        slots,
    )
    shapes = (6, 300), (2, 300), (len(slots), 300, width + 1), (len(slots), 300)
    tables = lay_out_trees.Tables(*(torch.full(shape, -7) for shape in shapes))
    sizes = lay_out_trees.Sizes(len(counts), max(counts), is_graph)
    return tree_map_only(torch.Tensor, lambda t: t.to(device), (batch, sizes, tables))


def outcomes(seed, device):
    """Arguments of `gather_outcomes`. A text may have outgrown the table."""
    rng = seeded(seed)
    width, requests = rng.randint(1, 20), rng.randint(1, 6)
    texts = Texts(
        torch.randint(1, 999, (6, 40)).int(),
        torch.randint(width, 42, (6,)).int(),
        torch.randint(-(2**63), 2**63 - 1, (6,)),
    )
    counts = torch.randint(0, width + 1, (requests,)).int()
    args = texts, torch.randperm(6)[:requests], counts, width
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), args)


def merge_slots(slots, candidates, device):
    def zeros(dtype, *shape):
        return torch.zeros(slots, *shape, dtype=dtype, device=device)

    by_slot = [zeros(torch.int32) for _ in range(5)]
    kept = [
        zeros(dtype, candidates) for dtype in (torch.int64, torch.float32, torch.int32)
    ]
    return Slots(zeros(torch.int32, 40), *by_slot, *kept)


def merge(seed, device):
    """Tokens are few, so that heads, matches and texts often agree."""
    torch.manual_seed(seed)
    size, depth, most = 8, (1, 4, 7)[seed % 3], (7, 15)[seed % 2]
    choices = (4, 7)[seed // 6 % 2]
    candidates = choices * depth + most

    def often_zero(*shape):
        return torch.randint(6, shape) * (torch.rand(shape) < 0.3)

    guesses = (often_zero(size, depth, 1) + torch.arange(choices)) % 6
    guesses[:, :, 4:] = often_zero(size, depth, choices - 4)
    guesses[:, 0, 4:] = -1
    probs = (3 * torch.randn(size, depth, 5)).softmax(2).sort(descending=True)[0]
    probs = torch.cat((probs[..., :4], torch.rand(size, depth, choices - 4)), dim=2)
    guesses[0, :, 1:] = guesses[1] = guesses[2, depth // 2 :] = -1
    offers = Offers(
        guesses,
        probs,
        often_zero(size, most),
        torch.randint(-3, 2 * most, (size,)).clamp(0, most).int(),
        torch.randint(1, 25, (size,)),
        torch.randperm(size + 2)[:size],
        torch.randint(6, (size,)).int(),
    )
    slots = merge_slots(size + 2, candidates, "cpu")
    slots.text.copy_(often_zero(size + 2, 40))
    slots.tokens.copy_(often_zero(size + 2, candidates))
    slots.lengths.random_(10, 41)
    slots.caps.random_(0, 3 * most)
    slots.branches.bernoulli_(0.7)
    slots.ends.random_(25, 70)
    slots.priors.uniform_(-0.3, 1).clamp_(min=0)
    slots.priors[:, 4:choices] = 0
    slots.cells.random_(CELLS)
    slots.drafted_at[offers.slots[1:]] = (
        slots.lengths[offers.slots] - offers.num_sampled
    )[1:]
    merged = Merged(
        torch.zeros(size, most, dtype=torch.int64),
        torch.zeros(size, 1 + most, 3 + most, dtype=torch.uint8),
        torch.ones(size, most),
        torch.ones(size),
    )
    case = (
        offers,
        slots,
        0.5 + torch.rand(CELLS),
        torch.rand(2, CELLS),
        most - seed // 6,
        merged,
    )
    return tree_map_only(torch.Tensor, lambda one: one.to(device), case)
