"""The worker's choices under the paper's fixed fallbacks, or under the ratio test."""

import numpy as np

from vllm_ssd.config.options import Options
from vllm_ssd.control.rule import Rule, Setting
from vllm_ssd.link.messages import NEVER
from vllm_ssd.link.request import Request
from vllm_ssd.sources.model.proposer import Proposer
from vllm_ssd.tree.drafts import Drafts
from vllm_ssd.tree.priorities import Aim

_GRAMMAR_POLL_SECONDS = 0.01


class RatioRule(Rule):
    """The ratio test is biased if whether a token is served depends on that token. So
    a row is chosen by its parent's chance."""

    def _rows_that_pay(self, drafts: Drafts) -> np.ndarray:
        pays = (drafts.chances > 0) & (drafts.parent_chances > self._prices.of_a_row)
        return pays.sum(axis=1)


class FixedRule(Rule):
    """Whole drafts, whatever they cost."""

    def __init__(self, setting: Setting, waits: bool) -> None:
        super().__init__(setting._replace(contention=0.0, trims=False, overlaps=True))
        self._waits = waits

    def budgets(self, is_able: np.ndarray, backlogs: np.ndarray) -> np.ndarray:
        return self.setting.budget * is_able

    def waits_for(self, drafts: Drafts, may_wait: np.ndarray) -> np.ndarray:
        return np.flatnonzero(drafts.can_grow & may_wait & self._waits)

    def least_for_a_wait(self, drafts: Drafts) -> np.ndarray:
        return np.minimum(self._least_to_read(drafts.last), drafts.last)


class RatioProposer(Proposer):
    def _new_rule(self) -> Rule:
        return RatioRule(self._setting)


class FixedProposer(Proposer):
    """For a `fallback` other than "auto"."""

    def _new_rule(self) -> Rule:
        return FixedRule(self._setting, waits=self._options.fallback == "wait")

    def _drop_matches(self, chances: np.ndarray, walks: np.ndarray) -> None:
        """On a miss, only the fallback says whether a match is served."""
        fallback, usual = self._options.fallback, self._options.uses_matches
        is_usual = walks["chance"][:, 1:].any(axis=1) | (fallback == "wait")
        chances[~np.where(is_usual, usual, fallback == "ngram")] = 0

    def _aim(self, request: Request, budget: int, least: float, served: bytes) -> Aim:
        """A chain is read to its end, however unlikely."""
        return super()._aim(request, budget, least * request.branches, served)

    def _is_late(self, drafts: Drafts) -> np.ndarray:
        return drafts.can_grow

    def _longest_awaited_backlog(self) -> int:
        return self.client.catch_up_tokens

    def _may_be_delayed(self, requests: list[Request]) -> list[bool]:
        """As with stock's draft model, the first token comes with the first draft."""
        return [True] * len(requests)

    def _wait(
        self, requests: list[Request], waiting: np.ndarray, drafts: Drafts
    ) -> bool:
        """A drafter that is still compiling a grammar says that it is idle, so it is
        asked again. Only a first draft is, or a slow grammar would stall every step."""
        if super()._wait(requests, waiting, drafts):
            return True
        unread = (requests[at] for at in waiting[drafts.is_a_miss[waiting]])
        if not (self.client.is_up and any(map(_may_be_compiling, unread))):
            return False
        with self._meter.waiting(len(waiting)):
            self.client.listen(_GRAMMAR_POLL_SECONDS)
        has_time = self._clock() < self._deadline()
        self.client.counters.timeouts += not has_time
        return has_time


def _may_be_compiling(request: Request) -> bool:
    has_grammar = bool(request.constraints and request.constraints.grammar)
    return has_grammar and not request.started and request.backlog < NEVER


def proposer_class(options: Options) -> type[Proposer]:
    if options.fallback != "auto":
        return FixedProposer
    return RatioProposer if options.verify == "ratio" else Proposer
