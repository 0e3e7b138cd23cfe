"""The seam between what drafts and what verifies."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from vllm_ssd.compat.runner import (
    InputBatch,
    NewRequestData,
    RequestState,
    async_tensor_h2d,
)
from vllm_ssd.control.width import SchedulerFeedback
from vllm_ssd.verify.shapes import chain_parents, shapes_of

CPU_KNEE, GPU_KNEE = 12, 192  # The rows that are first thought to double a time.


class Draft(NamedTuple):
    """Each request's nodes, in order of chance. A part that is not wanted is None."""

    tokens: Tensor  # [requests, K], and -1 after a draft's end
    shapes: Tensor | None  # As `shapes_of` gives them, with the filler's.
    chances: Tensor | None  # [requests, K], each given its parent
    extras: Tensor | None  # [requests, K, n], from the drafter, or NaN


class HostDraft(NamedTuple):
    """What a source that drafts on the host fills in. It begins with no nodes."""

    tokens: np.ndarray
    parents: np.ndarray  # [requests, K], each a row, where the root's is 0
    chances: np.ndarray
    extras: np.ndarray


class Wanted(NamedTuple):
    shapes: bool = False
    chances: bool = False
    extras: int = 0  # The floats for each token.


class Guesses(NamedTuple):
    """A head's best tokens at each depth. The first of each form its chain."""

    tokens: Tensor  # [requests, depth, choices], or -1
    probs: Tensor


class Outcome(NamedTuple):
    """A verification. Its tokens are at the ends of the texts in `RequestState`."""

    batch: InputBatch
    num_sampled: Tensor  # [requests]; 0 in the middle of a prompt
    seeds: Tensor  # [slots]
    guesses: Guesses | None = None  # What a head then drafted.


class Source:
    """Hears of the requests, and turns each outcome into the next `Draft`.

    This class drafts nothing. It serves the ranks after the first, which are then sent
    the first one's `Draft`.
    """

    feedback: SchedulerFeedback | None = None  # For the step that is under way.

    def __init__(self, states: RequestState, device: torch.device) -> None:
        self._states, self._device = states, device

    def draft(self, outcome: Outcome, width: int, wanted: Wanted) -> Draft:
        shape = outcome.batch.num_reqs, self._states.num_speculative_steps
        tokens, parents = np.full(shape, -1), chain_parents(*shape)
        chances = np.zeros(shape, np.float32)
        extras = np.full((*shape, wanted.extras), np.nan, np.float32)
        self._fill(outcome, width, HostDraft(tokens, parents, chances, extras))
        return Draft(
            self._upload(tokens),
            self._upload(shapes_of(parents)) if wanted.shapes else None,
            self._upload(chances) if wanted.chances else None,
            self._upload(extras) if wanted.extras else None,
        )

    def rest(self, batch: InputBatch) -> None:
        """In place of `draft` at width 0. It must not wait for the device."""

    def add(self, slot: int, new: NewRequestData, branches: bool) -> None:
        """`branches` is whether the target can verify a tree for this request."""

    def end_verification(self) -> None:
        """Called before a head drafts, so that the two can be timed apart."""

    def choose_depth(self) -> int:
        """How deep a head is to draft in the next steps."""
        return 0

    def finish(self, ids: Iterable[str]) -> None:
        """These requests have ended."""

    def wait_until_started(self) -> None:
        """Until this is called, the source may load while the target does."""

    def end_warm_up(self, has_trees: bool) -> None:
        """Forget the warm-up's times and counts, and log what was chosen."""

    def begin_serving(self) -> None:
        """The first real request has come."""

    def is_idle(self) -> bool:
        """Whether the source is known to have no use for its hardware just now."""
        return False

    def stats(self) -> dict[str, Any] | None:
        return None

    def sleep(self) -> None:
        """Free the device's memory."""

    def wake(self) -> None:
        """Take it back."""

    def load(self, model: str) -> str | None:
        """Take another checkpoint's weights. Gives the error, if there is one."""
        return None

    def close(self) -> None:
        """The engine is shutting down."""

    def _fill(self, outcome: Outcome, width: int, draft: HostDraft) -> None:
        """Write each request's nodes, up to `width` of them."""

    def _upload(self, array: np.ndarray) -> Tensor:
        return async_tensor_h2d(array, device=self._device)
