"""From a head's guesses and a match to the next drafts, with no host sync."""

import logging
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.config import VllmConfig

from vllm_ssd.compat.matcher import Matcher
from vllm_ssd.compat.runner import InputBatch, NewRequestData, RequestState
from vllm_ssd.config.heads import describe
from vllm_ssd.control.rule import Setting
from vllm_ssd.control.width import SchedulerFeedback
from vllm_ssd.sources.caps import cap_of, end_of
from vllm_ssd.sources.head.guesses import guesses_at_a_depth
from vllm_ssd.sources.head.meter import HeadMeter
from vllm_ssd.sources.periodic import PeriodicLog
from vllm_ssd.sources.source import (
    CPU_KNEE,
    GPU_KNEE,
    Draft,
    Guesses,
    Outcome,
    Source,
    Wanted,
)
from vllm_ssd_kernels.merge_drafts import CELLS, Offers, Slots, merge_drafts

logger = logging.getLogger("vllm.ssd")

# A cell of the calibration table begins as if so many candidates had been right, just
# as its priors said. It returns there over about `_MEMORY` drafts.
_FIRST_COUNT, _MEMORY = 2.0, 1000
_NO_DRAFTER = {"draft_kv_usage": 0.0, "drafter_up": 1, "restarts": 0}
_NO_DRAFTER |= {"drafter_gpus": 0}


class HeadSource(Source):
    def __init__(
        self,
        states: RequestState,
        device: torch.device,
        config: VllmConfig,
        has_children: bool,
    ) -> None:
        super().__init__(states, device)
        self._spec = config.speculative_config
        is_staged = self._spec.ssd_options.staged
        self._matcher = Matcher(config, device, states) if is_staged else None
        slots = len(states.draft_tokens)
        # With no head there is one depth, which never has a guess.
        shape = slots, max(1, self._spec.ssd_depth), guesses_at_a_depth(has_children)
        self._no_guesses = Guesses(
            torch.full(shape, -1, device=device), self._zeros(torch.float32, *shape)
        )
        candidates = slots, shape[1] * shape[2] + self._most
        self._slots = Slots(
            states.all_token_ids.gpu,
            states.total_len.gpu,
            caps=self._zeros(torch.int32, slots),
            ends=self._zeros(torch.int32, slots),
            branches=self._zeros(torch.int32, slots),
            drafted_at=self._zeros(torch.int32, slots),
            tokens=self._zeros(torch.int64, *candidates),
            priors=self._zeros(torch.float32, *candidates),
            cells=self._zeros(torch.int32, *candidates),
        )
        self._wants_drafts = np.zeros(slots, dtype=bool)
        self._first_totals = self._zeros(torch.float32, 2, CELLS) + _FIRST_COUNT
        self._log: PeriodicLog | None = None
        self._reset()

    def begin_serving(self) -> None:
        self._reset()
        self._log = PeriodicLog()

    def add(self, slot: int, new: NewRequestData, branches: bool) -> None:
        cap = cap_of(new.sampling_params, self._most)
        prompt_len = int(self._states.prompt_len.np[slot])
        end = end_of(new.sampling_params, prompt_len, self._states.max_model_len)
        self._wants_drafts[slot] = cap > 0 and end > 0
        self._slots.caps[slot].fill_(cap)
        self._slots.ends[slot].fill_(end)
        self._slots.branches[slot].fill_(branches)
        self._slots.drafted_at[slot].zero_()

    def end_verification(self) -> None:
        self.meter.end_verification()

    def draft(self, outcome: Outcome, width: int, wanted: Wanted) -> Draft:
        batch, num_sampled, _, guesses = outcome
        size = batch.num_reqs
        guesses = guesses or Guesses(*(one[:size] for one in self._no_guesses))
        if self._matcher:
            match, counts, lengths = self._matcher.find(batch, num_sampled)
        else:
            match = self._zeros(torch.int64, size, self._most)
            counts = lengths = match[:, 0]
        offers = Offers(
            *guesses, match, counts, lengths, batch.idx_mapping, num_sampled
        )
        totals = self._totals.lerp_(self._first_totals, min(1.0, size / _MEMORY))
        merged = merge_drafts(offers, self._slots, totals[0] / totals[1], totals, width)
        report = num_sampled.float(), merged.sides, merged.chances[:, :width]
        self._end_step(batch, width, torch.column_stack(report))
        tokens = merged.tokens
        if wanted.filler:
            last = self._states.last_sampled_tokens[batch.idx_mapping]
            tokens = torch.where(tokens < 0, last, tokens)
        return Draft(tokens, merged.shapes if wanted.shapes else None, None, None)

    def choose_depth(self) -> int:
        return self.meter.depths.choose()

    def rest(self, batch: InputBatch) -> None:
        self._end_step(batch, 0, torch.zeros(batch.num_reqs, 2, device="cpu"))

    def end_warm_up(self, has_trees: bool) -> None:
        self._reset()
        spec, shape = self._spec, "a tree" if has_trees else "a chain"
        chosen = shape, self._most, describe(spec)
        logger.info("SSD drafts %s of up to %d tokens a step, from %s.", *chosen)
        if spec.ssd_depth == self._most and spec.ssd_options.staged:
            logger.info(
                "num_speculative_tokens=%d leaves no room for a match to run past the "
                "head. Remove it, and SSD chooses the width.",
                self._most,
            )

    def stats(self) -> dict[str, Any]:
        own = {"width": self._width, "drafter_pid": None}
        return self.meter.stats() | _NO_DRAFTER | own

    def load(self, model: str) -> str:
        return "this engine has no standalone draft model"

    def _reset(self) -> None:
        knee = CPU_KNEE if self._device.type == "cpu" else GPU_KNEE
        setting = Setting(self._most, 0, False, False, 0.0, knee, knee)
        slots, depth = len(self._wants_drafts), self._spec.ssd_depth
        self.meter = HeadMeter(setting, slots, depth, self._device)
        self._totals, self._width = self._first_totals.clone(), self._most

    def _end_step(self, batch: InputBatch, width: int, report: Tensor) -> None:
        if depth := self.meter.depths.depth:
            # The head read the target's rows, and one for each guess or a whole block.
            is_block = width and self._spec.ssd_head.parallel_drafting
            guesses = batch.num_reqs * (depth if is_block else min(width, depth))
            self.meter.count_head_rows(batch.num_tokens + guesses)
        self.meter.end_drafting(batch, width, report)
        self._width, wanted = width, self.meter.rule.end_step(batch.num_reqs)
        wanted *= bool(self._wants_drafts[batch.idx_mapping_np].any())
        if self.meter.speedup.asks_for_a_plain_step():
            wanted = 0
        self.feedback = SchedulerFeedback(wanted, batch.num_reqs)
        if self._log:
            self._log.maybe_write(self.stats)

    def _zeros(self, dtype: torch.dtype, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=self._device)
