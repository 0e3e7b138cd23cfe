"""A wrong kernel in the target would change tokens, so a tree is tried at start-up."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from vllm import SamplingParams

from vllm_ssd.compat.rehearsal import Rehearsal
from vllm_ssd.compat.runner import get_tp_group, gpu_sync_allowed
from vllm_ssd.verify.shapes import shapes_of
from vllm_ssd.verify.trees import Trees

# After either, a tree crosses the end of a block of 16. The short one lets a wrong mask
# show, and the long one fills more than one of a kernel's blocks of keys.
_PROMPTS = 13, 77
# A row may differ by twice what vLLM's own rows do between two shapes of a pass, as
# rounding makes them. These bounds are shares of a hidden state's length, and the
# upper one stays below the 18% that a wrong KV move gives SmolLM2-135M.
_TOLERANCE = 0.1, 0.15
# Rounding may also send one token to another expert. That strikes a row by chance,
# whereas a fault strikes it in each of these many texts.
_TEXTS = 3


class _Trial(NamedTuple):
    errors: np.ndarray  # Of each row of the tree, and of the step after it.
    tolerance: float


def disagreement(worker: Any, trees: Trees, max_tokens: int) -> str | None:
    """None if a tree's rows are what vLLM's own attention gives each path alone."""
    try:
        with torch.inference_mode(), gpu_sync_allowed():
            faults = [_fault(worker, trees, max_tokens, n) for n in _PROMPTS]
    except Exception as fault:  # Such as a kernel that this device cannot compile.
        # The other ranks may be waiting for this one.
        if get_tp_group().world_size > 1:
            fault.add_note("SSD was trying a tree. 'shape': 'chain' goes without.")
            raise
        return f"verifying a tree failed: {fault!r}"
    return next(filter(None, faults), None)


def _fault(worker: Any, trees: Trees, max_tokens: int, length: int) -> str | None:
    has_passed: Any = False  # For each row.
    for text in range(_TEXTS):
        trial = _try_a_tree(worker, trees, max_tokens, length, text)
        # All ranks must come to the same verdict.
        errors, tolerance = get_tp_group().broadcast_object(trial)
        has_passed |= errors <= tolerance
        if has_passed.all():
            return None
    return (
        f"a tree's hidden states differ from vLLM's own by "
        f"{errors[~has_passed].max():.0%}, where {tolerance:.0%} is allowed"
    )


def _try_a_tree(
    worker: Any, trees: Trees, max_tokens: int, length: int, text: int
) -> _Trial:
    """The tree is two branches whose rows alternate. The target is made to follow the
    second, so the step after it shows whether that branch's KV and recurrent
    state were kept."""
    model = worker.vllm_config.model_config
    room, width = min(model.max_model_len, max_tokens), trees.shapes.width
    size = min(width, room - 4)
    length = min(length, room - 3 - size)
    numbers = 300 + text + 37 * np.arange(length + size + 1)
    ids = (numbers % model.get_vocab_size()).tolist()
    prompt, forced, draft = ids[:length], ids[length], ids[length + 1 :]
    draft[1::2] = [forced] * (size // 2)
    parents = np.arange(-1, width - 1).clip(min=0)[None]
    shape = torch.from_numpy(shapes_of(parents)[0])
    params = SamplingParams(temperature=0, seed=0, allowed_token_ids=[forced])

    rehearsal = Rehearsal(worker, length + size + 2, params)
    try:
        rehearsal.prefill(prompt)
        trees.shapes.by_slot[rehearsal.slot].copy_(shape)
        tree = rehearsal.decode(length, draft)
        after = rehearsal.decode(length + 1 + size // 2, [])
        first = rehearsal.prefill([*prompt, forced, *draft[::2]], length)
        followed = [*prompt, forced, *draft[1::2], forced]
        second = rehearsal.prefill(followed, length)
        whole = rehearsal.prefill(followed)
    finally:
        rehearsal.finish()
    ours = torch.cat((tree[1::2], tree[::2], after))
    noise = _relative(whole[length:], second).max()
    errors = _relative(ours, torch.cat((first[1:], second)))
    return _Trial(errors, float(np.clip(2 * noise, *_TOLERANCE)))


def _relative(ours: Tensor, theirs: Tensor) -> np.ndarray:
    lengths = theirs.flatten(1).norm(dim=1).clamp(min=1e-30)
    return ((ours - theirs).flatten(1).norm(dim=1) / lengths).numpy()
