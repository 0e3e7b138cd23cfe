"""A Gated DeltaNet layer over the nodes of token trees, in vLLM's own cache layout.

A request has a state slot for each of its rows. A node starts from its parent's state,
and its convolution reads its ancestors' inputs. The next step resumes from the slot of
the last accepted row, and reads the convolution's window from that many columns in.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from vllm_ssd_kernels.keep_paths import Caches, keep_paths

NORM_EPSILON = 1e-6  # Of the queries' and keys' lengths, as in Transformers.
_MOST_MOVED = 8192  # The elements that one kernel program moves.


class DeltaNet(NamedTuple):
    """A layer's weights and cache. Its channels are queries, then keys, then values."""

    taps: Tensor  # [channels, taps], the oldest input's first
    log_rates: Tensor  # [value_heads]
    rate_bias: Tensor  # [value_heads]
    beta_scale: float
    windows: Tensor  # [blocks, taps - 1 + K, channels], the convolution's inputs
    states: Tensor  # [blocks, value_heads, value_size, key_size]


class StateLayout(NamedTuple):
    """A request is padding if it has no rows, or has block 0, the null block."""

    starts: Tensor  # [requests + 1]
    parents: Tensor  # [rows], each an earlier row, counted within the request
    slots: Tensor  # [requests, K + 1], blocks. The first also holds the window.
    accepted: Tensor  # [requests], how many rows the step before kept


def tree_delta_net(
    inputs: Tensor,  # [rows, channels]
    decays: Tensor,  # [rows, value_heads], before their activation
    betas: Tensor,  # [rows, value_heads], likewise
    net: DeltaNet,
    layout: StateLayout,
    output: Tensor,  # [rows, value_heads, value_size]
) -> None:
    convolve, recur = tree_conv_torch, tree_recurrence_torch
    if inputs.is_cuda:
        from vllm_ssd_kernels import delta_net_triton as gpu

        convolve, recur = gpu.tree_conv_triton, gpu.tree_recurrence_triton
    recur(convolve(inputs, net, layout), decays, betas, net, layout, output)


def tree_conv_torch(inputs: Tensor, net: DeltaNet, layout: StateLayout) -> Tensor:
    output, past = torch.zeros_like(inputs), net.taps.shape[1] - 1
    for rows, parents, slots, last in _requests(layout):
        window = net.windows[slots[0]]
        known = torch.cat((window[last : last + past], inputs[rows].to(window.dtype)))
        reads = [list(range(past + 1))]  # For each row, its taps' places in `known`.
        for row, parent in enumerate(parents[1:], 1):
            reads.append([*reads[parent][1:], past + row])
        output[rows] = silu((known[torch.tensor(reads)].float() * net.taps.T).sum(1))
        window[: len(known) - 1] = known[1:]
    return output


def tree_recurrence_torch(
    mixed: Tensor,  # [rows, channels], after the convolution
    decays: Tensor,
    betas: Tensor,
    net: DeltaNet,
    layout: StateLayout,
    output: Tensor,
) -> None:
    query, key, value, log_decay, beta = activated(mixed, decays, betas, net)
    decay = log_decay.exp()
    for rows, parents, slots, last in _requests(layout):
        for index, parent in enumerate([last, *parents[1:]]):
            row = rows.start + index
            state = net.states[slots[parent]] * decay[row, :, None, None]
            error = value[row, ..., None] - state @ key[row, ..., None]
            state += beta[row, :, None, None] * error * key[row, :, None]
            output[row] = (state @ query[row, ..., None])[..., 0]
            net.states[slots[index]] = state


def activated(
    mixed: Tensor, decays: Tensor, betas: Tensor, net: DeltaNet
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Queries, keys, values, log decays and betas, by row and value head."""
    _, heads, value_size, key_size = net.states.shape
    split = mixed.shape[1] - heads * value_size
    both = mixed[:, :split].float().unflatten(1, (2, -1, key_size))
    both = both * (both.square().sum(-1, keepdim=True) + NORM_EPSILON).rsqrt()
    query, key = both.repeat_interleave(heads // both.shape[2], dim=2).unbind(1)
    return (
        query * key_size**-0.5,
        key,
        mixed[:, split:].float().unflatten(1, (heads, value_size)),
        -net.log_rates.float().exp() * softplus(decays.float() + net.rate_bias),
        net.beta_scale * betas.float().sigmoid(),
    )


def _requests(layout: StateLayout) -> Iterator[tuple[slice, list[int], list[int], int]]:
    """Each one's rows, their parents, its slots, and its last accepted row."""
    bounds, parents = pairwise(layout.starts.tolist()), layout.parents.tolist()
    each = zip(bounds, layout.slots.tolist(), layout.accepted.tolist(), strict=False)
    for (start, end), slots, accepted in each:
        if end > start and slots[0]:
            yield slice(start, end), parents[start:end], slots, accepted - 1


class States:
    """The caches of layers that share their slots, viewed as KV caches so that
    `keep_paths` can move them. A window is a block, and a state a block of one."""

    def __init__(self, nets: Sequence[DeltaNet]) -> None:
        self._windows = Caches([_as_kv(net.windows) for net in nets])
        self._states = Caches([_as_kv(net.states.flatten(1)[:, None]) for net in nets])
        self._columns = nets[0].windows.shape[1]

    def keep(self, slots: Tensor, paths: Tensor, needed: Tensor) -> None:
        """Leaves the cache as if each path had been verified as a chain, but for the
        states at depths that are not `needed`. All three are [requests, K + 1]."""
        width, slots = slots.shape[1], slots.long()
        depths = torch.arange(width, device=slots.device)
        starts = torch.arange(0, slots.numel() + 1, width, device=slots.device)
        inputs = (slots[:, :1] + 1) * self._columns - width + depths
        keep_paths(self._windows, inputs.flatten(), starts, paths)
        keep_paths(self._states, slots.flatten(), starts, paths.where(needed, depths))


def _as_kv(cache: Tensor) -> Tensor:
    """[blocks, slots, elements] as [blocks, parts, slots, a power of two]."""
    size = math.gcd(cache.shape[2], _MOST_MOVED)
    return cache.unflatten(2, (-1, size)).transpose(1, 2)
