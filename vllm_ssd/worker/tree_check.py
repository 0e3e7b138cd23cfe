"""A wrong kernel in the target would change tokens, so a tree is tried at start-up."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm import SamplingParams

from vllm_ssd.compat.rehearsal import Rehearsal
from vllm_ssd.compat.runner import get_tp_group, gpu_sync_allowed
from vllm_ssd.policy.shapes import shapes_of
from vllm_ssd.worker.trees import Trees

SHORTEST_CONTEXT = 8
# After either, a tree crosses the end of a block of 16. The short one lets a wrong mask
# show, and the long one fills more than one of a kernel's blocks of keys.
_PROMPTS = 13, 77
_TOLERANCE = 0.1  # Of a hidden state's length.


def disagreement(worker: Any, trees: Trees, max_tokens: int) -> str | None:
    """None if a tree's rows are what vLLM's own attention gives each path alone."""
    try:
        with torch.inference_mode(), gpu_sync_allowed():
            errors = [_worst_error(worker, trees, max_tokens, n) for n in _PROMPTS]
    except Exception as fault:  # Such as a kernel that this device cannot compile.
        if (
            get_tp_group().world_size > 1
        ):  # The other ranks may be waiting for this one.
            fault.add_note("SSD was trying a tree. 'shape': 'chain' goes without.")
            raise
        return f"verifying a tree failed: {fault!r}"
    # All ranks must come to the same verdict.
    if (error := get_tp_group().broadcast_object(np.max(errors))) <= _TOLERANCE:
        return None
    return f"a tree's hidden states differ from vLLM's own by {error:.0%}"


def _worst_error(worker: Any, trees: Trees, max_tokens: int, length: int) -> float:
    """The tree is two branches whose rows alternate. The target is made to follow the
    second, so the step after it shows whether that branch's KV was kept."""
    model = worker.vllm_config.model_config
    room, width = min(model.max_model_len, max_tokens), trees.shapes.shape[1] - 1
    size = min(width, room - 4)
    length = min(length, room - 3 - size)
    ids = ((300 + 37 * np.arange(length + size + 1)) % model.get_vocab_size()).tolist()
    prompt, forced, draft = ids[:length], ids[length], ids[length + 1 :]
    draft[1::2] = [forced] * (size // 2)
    parents = np.arange(-1, width - 1).clip(min=0)[None]
    params = SamplingParams(temperature=0, seed=0, allowed_token_ids=[forced])

    rehearsal = Rehearsal(worker, length + size + 2, params)
    try:
        rehearsal.prefill(prompt)
        trees.shapes[rehearsal.slot] = trees.shapes.new_tensor(shapes_of(parents)[0])
        tree = rehearsal.decode(length, draft)
        after = rehearsal.decode(length + 1 + size // 2, [])
        first = rehearsal.prefill([*prompt, forced, *draft[::2]], length)
        second = rehearsal.prefill([*prompt, forced, *draft[1::2], forced], length)
    finally:
        rehearsal.finish()
    ours = torch.cat((tree[1::2], tree[::2], after))
    return _relative(ours, torch.cat((first[1:], second)))


def _relative(ours: Tensor, theirs: Tensor) -> float:
    lengths = theirs.flatten(1).norm(dim=1).clamp(min=1e-30)
    return float(((ours - theirs).flatten(1).norm(dim=1) / lengths).max())
