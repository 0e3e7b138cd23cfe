"""A tree in the target's Gated DeltaNet layers."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from vllm_ssd.compat.delta_net import (
    allow_custom_core,
    drafts_layout,
    net_of,
    with_core,
)
from vllm_ssd.compat.runner import async_tensor_h2d
from vllm_ssd_kernels.coupled_accept import Accepted
from vllm_ssd_kernels.delta_net import DeltaNet, StateLayout, States, tree_delta_net


class Recurrence:
    def __init__(
        self,
        groups: Sequence[dict[str, Any]],  # The layers of each KV group, by name.
        max_tokens: int,
        block_size: int,  # The prefix cache keeps a state after this many tokens.
    ) -> None:
        self._groups, self._block_size = groups, block_size
        nets = [[net_of(layer) for layer in group.values()] for group in groups]
        self._states = [States(of_a_group) for of_a_group in nets]
        # By row of the batch. A CUDA graph reads it from where it lay at the capture.
        self._parents = nets[0][0].states.new_zeros(max_tokens, dtype=torch.int64)
        self._step: list[Any] = []  # vLLM's metadata for each group.
        for group in groups:
            for layer in group.values():
                allow_custom_core(layer)

    def prepare(
        self, rows: Tensor, parents: Tensor, metadata: dict[str, Any]
    ) -> dict[str, Any]:
        """Gives these layers' metadata for a pass that has trees in these rows."""
        self._step = [metadata[next(iter(group))] for group in self._groups]
        self._parents[rows] = parents
        parents = self._parents
        if (first := self._step[0]).num_prefills:
            parents = parents[first.spec_token_indx]
        ours: dict[str, Any] = {}
        for group, theirs in zip(self._groups, self._step, strict=True):
            core = partial(_verify, drafts_layout(theirs, parents))
            ours |= dict.fromkeys(group, with_core(theirs, core))
        return ours

    def keep(self, accepted: Accepted, positions: Tensor) -> None:
        """vLLM will read the state after each path, and the one at any block's end
        along it. `positions` are those of the requests' roots."""
        paths, counts = accepted.paths, accepted.counts[:, None]
        lengths = torch.arange(1, paths.shape[1] + 1, device=paths.device)
        ends_a_block = (positions[:, None] + lengths) % self._block_size == 0
        needed = ends_a_block | (lengths == counts)
        if (first := self._step[0]).num_prefills:  # Its slots leave the prompts out.
            (decoding,) = first.spec_sequence_masks_cpu.numpy().nonzero()
            chosen = async_tensor_h2d(decoding, device=paths.device)
            paths, needed = paths[chosen], needed[chosen]
        for states, metadata in zip(self._states, self._step, strict=True):
            states.keep(metadata.spec_state_indices_tensor[: len(paths)], paths, needed)


def _verify(
    layout: StateLayout,
    net: DeltaNet,
    metadata: Any,
    inputs: Tensor,
    decays: Tensor,
    betas: Tensor,
    output: Tensor,
) -> None:
    if metadata.num_prefills:
        rows = metadata.spec_token_indx
        verified = output.new_empty(len(rows), *output.shape[1:])
        tree_delta_net(inputs[rows], decays[rows], betas[rows], net, layout, verified)
        output[rows] = verified
    else:
        tree_delta_net(inputs, decays, betas, net, layout, output)
