"""The seam between what drafts and what verifies."""

from collections.abc import Iterable
from itertools import accumulate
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
from vllm_ssd_kernels.lay_out_trees import PATH

_ALIGNMENT = 16  # Triton compiles a kernel again for a tensor that is less aligned.
CPU_KNEE, GPU_KNEE = 12, 192  # The rows that are first thought to double a time.


class Draft(NamedTuple):
    """Each request's nodes, in order of chance. A part that is not wanted is None."""

    tokens: Tensor  # [requests, K], with -1 or filler after a draft's end
    shapes: Tensor | None  # As `shapes_of` gives them, with the filler's.
    chances: Tensor | None  # [requests, K], each given its parent
    extras: Tensor | None  # [requests, K, n], from the drafter, or NaN


class HostDraft(NamedTuple):
    """What a source that drafts on the host fills in. It begins with no nodes."""

    tokens: np.ndarray
    parents: np.ndarray  # [requests, K], each a row, where the root's is 0
    chances: np.ndarray
    extras: np.ndarray
    has_filler: bool


class Wanted(NamedTuple):
    shapes: bool = False
    chances: bool = False
    extras: int = 0  # The floats for each token.
    filler: bool = False  # A request's last token follows its draft, in place of -1.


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
        self._most: int = states.num_speculative_steps  # K

    def draft(self, outcome: Outcome, width: int, wanted: Wanted) -> Draft:
        """A source that drafts on the host fills in arrays, which one copy uploads."""
        shape = requests, most = outcome.batch.num_reqs, self._most
        trees = requests if wanted.shapes else 0
        parcel = _Parcel(
            self._device,
            np.full(shape, -1),
            np.empty((trees, 1 + most, PATH + 1 + most), np.uint8),
            np.zeros(shape, np.float32),
            np.full((*shape, wanted.extras), np.nan, np.float32),
        )
        tokens, shapes, chances, extras = parcel.arrays
        draft = Draft(
            parcel.tensor(0),
            parcel.tensor(1) if wanted.shapes else None,
            parcel.tensor(2) if wanted.chances else None,
            parcel.tensor(3) if wanted.extras else None,
        )
        host = HostDraft(tokens, chain_parents(*shape), chances, extras, wanted.filler)
        self._fill(outcome, width, host)
        if wanted.shapes:
            shapes[:] = shapes_of(host.parents)
        parcel.upload()
        return draft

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


class _Parcel:
    """Arrays that lie in one buffer on the host, and in one on the device."""

    def __init__(self, device: torch.device, *arrays: np.ndarray) -> None:
        sizes = (-(-array.nbytes // _ALIGNMENT) * _ALIGNMENT for array in arrays)
        *self._starts, size = accumulate(sizes, initial=0)
        self._host = torch.empty(size, dtype=torch.uint8, device="cpu")
        self._device, host = (
            self._host.new_empty(size, device=device),
            self._host.numpy(),
        )
        self.arrays = []
        for array, start in zip(arrays, self._starts, strict=True):
            self.arrays.append(np.ndarray(array.shape, array.dtype, host, start))
            self.arrays[-1][:] = array

    def tensor(self, index: int) -> Tensor:
        """It has that array's values once `upload` has been called."""
        array = self.arrays[index]
        part = self._device.narrow(0, self._starts[index], array.nbytes)
        return part.view(getattr(torch, array.dtype.name)).view(array.shape)

    def upload(self) -> None:
        async_tensor_h2d(self._host, out=self._device)
