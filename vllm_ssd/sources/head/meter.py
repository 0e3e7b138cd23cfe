"""Times and counts a head's steps for the rule, without ever waiting for the device.

A step is taken in once the device has finished it. On a GPU that is a step or two late.
"""

import time
from collections import deque
from dataclasses import asdict
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from vllm_ssd.compat.runner import InputBatch
from vllm_ssd.control.curve import Curve
from vllm_ssd.control.depth import DepthChooser
from vllm_ssd.control.rule import Rule, Setting
from vllm_ssd.link.counters import Counters
from vllm_ssd.sources.speedup import Speedup, StepSize


class Moment:
    """The time at which the device has done all that it was given so far."""

    def __init__(self, device: torch.device) -> None:
        self.seconds, self.event = time.monotonic(), None
        if device.type == "cuda":
            self.event = torch.cuda.Event(enable_timing=True)
            self.event.record()

    def has_come(self) -> bool:
        return self.event is None or self.event.query()

    def since(self, earlier: "Moment") -> float:
        if self.event and earlier.event:
            return earlier.event.elapsed_time(self.event) / 1000
        return self.seconds - earlier.seconds


class _Step(NamedTuple):
    size: StepSize
    slots: np.ndarray
    scheduled: np.ndarray  # The draft rows that each request had, filler included.
    width: int  # Of the drafts that followed.
    # On the host, for each request: the tokens sampled, the side nodes of its next
    # draft, and that draft's chances.
    report: Tensor
    verified: Moment
    drafted: Moment


class HeadMeter:
    def __init__(
        self, setting: Setting, slots: int, depth: int, device: torch.device
    ) -> None:
        self.depths = DepthChooser(depth)
        self.rule, self._device, self._counters = Rule(setting), device, Counters()
        # The rule's curve has the head's pass in a step at width 0. This one does not.
        self._target_seconds = Curve(setting.target_knee, seconds=1.0)
        self.speedup = Speedup(self._target_seconds, self._counters)
        self._pending = deque[_Step]()
        self._verified = self._last_drafted = Moment(device)
        # By slot, the nodes and the side nodes of the draft that is being verified.
        self._served = np.zeros((2, slots), np.int64)

    def stats(self) -> dict[str, Any]:
        self._take_finished()
        return asdict(self._counters) | {"estimated_speedup": self.speedup.estimate}

    def count_head_rows(self, rows: int) -> None:
        self._counters.drafter_tokens += rows

    def end_verification(self) -> None:
        self._verified = Moment(self._device)

    def end_drafting(self, batch: InputBatch, width: int, report: Tensor) -> None:
        is_decoding = batch.num_computed_prefill_tokens_np >= batch.prefill_len_np
        scheduled = (batch.num_scheduled_tokens - 1) * is_decoding
        step = StepSize.of(batch), batch.idx_mapping_np.copy(), scheduled, width
        report = report.to("cpu", non_blocking=True)
        self._pending.append(_Step(*step, report, self._verified, Moment(self._device)))
        self._take_finished()

    def _take_finished(self) -> None:
        while self._pending and self._pending[0].drafted.has_come():
            self._take(self._pending.popleft())

    def _take(self, step: _Step) -> None:
        report, size = step.report.numpy(), step.size
        sampled, sides, chances = report[:, 0], report[:, 1], report[:, 2:]
        accepted = (sampled.astype(np.int64) - 1).clip(0)
        self._count_drafts(step, accepted)
        self._served[:, step.slots] = (chances > 0).sum(axis=1), sides

        verifying = step.verified.since(self._last_drafted)
        drafting, self._last_drafted = step.drafted.since(step.verified), step.drafted
        self.rule.observe_prompts(size.prompt_rows if size.decoding else 0)
        if not size.decoding:  # The engine may have been idle for a long time.
            return
        self._target_seconds.observe(size.rows + size.prompt_rows, verifying)
        self.speedup.count_step(size, int(accepted.sum()), verifying, drafting)
        if not step.width:  # The pass that keeps the head's KV whole cannot be saved.
            verifying, drafting = verifying + drafting, 0.0
        self.rule.observe_step(size.rows + size.prompt_rows, verifying)
        if step.width and sampled.any():
            # The head also read any prompts, which is no cost of drafting.
            seconds = drafting * size.rows / (size.rows + size.prompt_rows)
            self.rule.observe_drafts(chances[sampled > 0].mean(axis=0), seconds)
            if step.scheduled.any() and not size.prompt_rows:
                self.depths.observe(accepted, step.width, verifying, drafting)
        self._counters.resting_steps += not (step.width or size.prompt_rows)

    def _count_drafts(self, step: _Step, accepted: np.ndarray) -> None:
        counters, (nodes, sides) = self._counters, self._served[:, step.slots]
        drafted = np.minimum(nodes, step.scheduled)
        counters.drafts += int(np.count_nonzero(drafted))
        counters.drafted_tokens += int(drafted.sum())
        counters.side_tokens += int(np.minimum(sides, drafted).sum())
        counters.accepted_tokens += int(np.minimum(accepted, drafted).sum())
