"""Gated DeltaNet in PyTorch, for prompts, plain decoding and chains."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.functional import silu

from vllm_ssd.compat.delta_net import drafts_layout, is_plain_delta_net, replace_kernels
from vllm_ssd_kernels.delta_net import DeltaNet, activated, tree_delta_net

_CHUNK = 64  # The tokens that go through the recurrence as one matrix.


def use_pytorch(model: Module) -> None:
    for layer in filter(is_plain_delta_net, model.modules()):
        replace_kernels(layer, _core)


def _core(
    net: DeltaNet, metadata: Any, x: Tensor, a: Tensor, b: Tensor, output: Tensor
) -> None:
    """`x` holds the convolution's inputs, `a` the decays and `b` the betas."""
    others = torch.arange(len(output))
    if metadata.spec_query_start_loc is not None:
        rows, others = metadata.spec_token_indx, metadata.non_spec_token_indx
        counts = metadata.spec_query_start_loc.diff().tolist()
        parents = torch.cat([torch.arange(count) - 1 for count in counts])
        found = output[rows]
        layout = drafts_layout(metadata, parents)
        tree_delta_net(x[rows], a[rows], b[rows], net, layout, found)
        output[rows] = found
    if metadata.non_spec_query_start_loc is not None:
        slots = metadata.non_spec_state_indices_tensor.tolist()
        bounds = pairwise(metadata.non_spec_query_start_loc.tolist())
        resumes = metadata.has_initial_state
        for request, (start, end) in enumerate(bounds):
            slot = slots[request]
            if resumes is not None and not resumes[request]:
                net.windows[slot], net.states[slot] = 0, 0
            for first in range(start, end, _CHUNK):
                rows = others[first : min(end, first + _CHUNK)]
                found = _chunk(net, slot, x[rows], a[rows], b[rows])
                output[rows] = found.to(output.dtype)


def _chunk(net: DeltaNet, slot: int, x: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """A run of one request's tokens, in the closed form of arXiv 2412.06464."""
    taps = net.taps.shape[1]
    window = net.windows[slot, : taps - 1]
    known = torch.cat((window, x.to(window.dtype)))
    window.copy_(known[len(x) :])
    mixed = silu((known.unfold(0, taps, 1).float() * net.taps).sum(-1)).to(x.dtype)

    by_head = (one.transpose(0, 1) for one in activated(mixed, a, b, net))
    query, key, value, log_decay, beta = by_head
    faded, beta = log_decay.cumsum(1)[..., None], beta[..., None]
    # How much of what each token wrote is left at each later one.
    left = (faded - faded.mT).clamp(max=0).exp().tril()
    state = net.states[slot].float()
    written = torch.linalg.solve_triangular(
        beta * left * (key @ key.mT),
        beta * (value - faded.exp() * (key @ state.mT)),
        upper=False,
        unitriangular=True,
    )
    output = faded.exp() * (query @ state.mT) + left * (query @ key.mT) @ written
    net.states[slot] = faded[:, -1:].exp() * state + left[:, -1:] * written.mT @ key
    return output.transpose(0, 1)
