"""Plays a case under the rule or under a fixed setting, and compares the speeds."""

from typing import NamedTuple

import numpy as np

from benchmarks.replay.cases import Case
from vllm_ssd.config.options import Options
from vllm_ssd.measure.replay import Profile, Replay

NO_DEADLINE = 3_600_000
_SETTLING_TOKENS = 2000
_RECOVERY_TOKENS = 500  # And 50 more for each request.


class Run(NamedTuple):
    """The tokens and seconds so far, after each step since the case's change."""

    tokens: list[int]
    seconds: list[float]

    def speed(self, first: int, last: int) -> float:
        start, end = np.interp((first, last), self.tokens, self.seconds)
        return float((last - first) / (end - start))


def play(
    profile: Profile,
    case: Case,
    replay: Replay | None = None,
    lead_in: int = 0,
    until: int = 0,
) -> Run:
    options = Options(overlap=case.overlap, timeout_ms=NO_DEADLINE)  # type: ignore[arg-type]
    replay = replay or Replay(profile, options)
    replay.enter(case.before)
    while replay.tokens < (lead_in or case.lead_in):
        replay.step()
    replay.enter(case.after)
    if case.loads_draft:
        replay.load_draft()
    if case.is_afresh:
        replay.begin_afresh()
        replay.tokens = case.lead_in
    run = Run([], [])
    while replay.tokens < (until or case.stretch[1]):
        replay.step()
        run.tokens.append(replay.tokens)
        run.seconds.append(replay.seconds)
    return run


def recovery(profile: Profile, case: Case, run: Run) -> float:
    """The speed once the case's steps are over, as a share of that of an engine which
    was in the new situation all along. Both are on the same tokens."""
    first = run.tokens[case.steps - 1]
    last = min(first + _RECOVERY_TOKENS + 50 * case.after.batch, case.stretch[1])
    twin = case._replace(before=case.after, loads_draft=False)
    settled = play(profile, twin, lead_in=_SETTLING_TOKENS * case.is_afresh, until=last)
    return run.speed(first, last) / settled.speed(first, last)
