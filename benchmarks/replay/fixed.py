"""Finds the fixed setting that is fastest in a case."""

import json
from functools import cache
from itertools import product
from pathlib import Path
from typing import NamedTuple

from benchmarks.replay.cases import PROFILES, Case, cases
from benchmarks.replay.runs import NO_DEADLINE, play
from vllm_ssd.config.options import Options
from vllm_ssd.control.rule import Rule
from vllm_ssd.measure.replay import Profile, Replay, Situation
from vllm_ssd.paper.proposer import FixedProposer, FixedRule
from vllm_ssd.sources.model.proposer import Proposer

BEST = Path(__file__).with_name("fixed.json")  # By profile and case.
_MOST = 15
_FINALISTS = 3
_TRIAL_TOKENS = 400  # And 30 more for each request.


class _ThriftyRule(FixedRule):
    least_for_a_wait = Rule.least_for_a_wait


class _Thrifty(FixedProposer):
    """Like the rule, it waits neither for a first draft nor for a node that costs more
    than it adds. The paper's `wait` does both, and would be easier to beat."""

    _may_be_delayed = Proposer._may_be_delayed

    def _new_rule(self) -> Rule:
        return _ThriftyRule(self._setting, waits=self._options.fallback == "wait")


class _Serial(_Thrifty):
    """Ordinary speculation, with matches: every pass is waited for."""

    def _new_rule(self) -> Rule:
        rule = super()._new_rule()
        rule.setting = rule.setting._replace(overlaps=False)
        return rule


class _MatchesOnly(FixedProposer):
    def _new_rule(self) -> Rule:
        self._setting = self._setting._replace(budget=0)
        return super()._new_rule()


# Each mode's fallback and proposer.
_MODES = {
    "overlap and wait": ("wait", _Thrifty),
    "overlap and match": ("ngram", FixedProposer),
    "serial": ("wait", _Serial),
    "matches": ("ngram", _MatchesOnly),
}


class Fixed(NamedTuple):
    mode: str
    shape: str
    width: int

    def replay(self, profile: Profile) -> Replay:
        fallback, kind = _MODES[self.mode]
        options = Options(fallback=fallback, shape=self.shape, timeout_ms=NO_DEADLINE)
        return Replay(profile, options, self.width, kind=kind)

    def __str__(self) -> str:
        return " / ".join(map(str, self))


_PLAIN = Fixed("matches", "chain", 0)


def speed_of_the_best(profile_name: str, case_name: str) -> float:
    """The setting that the last search found, on today's code."""
    stored = json.loads(BEST.read_text())[profile_name][case_name]
    (mode, shape, width), profile = stored.split(" / "), PROFILES[profile_name]
    case = cases(profile)[case_name]
    replay = Fixed(mode, shape, int(width)).replay(profile)
    return play(profile, case, replay).speed(*case.stretch)


def search(profile_name: str, case_name: str) -> Fixed:
    """The fastest few on a short trial are timed on the whole case."""
    profile = PROFILES[profile_name]
    case = cases(profile)[case_name]
    twin = next(n for n, one in cases(profile).items() if one.after is case.after)
    return max(
        (play(profile, case, one.replay(profile)).speed(*case.stretch), one)
        for one in _finalists(profile_name, twin)
    )[1]


@cache
def _finalists(profile_name: str, case_name: str) -> list[Fixed]:
    """Each mode and shape is tried at a few widths, and the leaders at their
    neighbours, until those have all been tried."""
    profile = PROFILES[profile_name]
    case: Case = cases(profile)[case_name]
    speeds: dict[Fixed, float] = {}
    untried = {_PLAIN} | {
        Fixed(mode, shape, width)
        for mode, shape, width in product(_MODES, ("chain", "tree"), (1, 3, 7, _MOST))
        if shape == "chain" or (width > 1 and mode != "matches")
    }
    while untried:
        speeds |= {one: _trial(profile, case.after, one) for one in sorted(untried)}
        leaders = sorted(speeds, key=speeds.__getitem__, reverse=True)[:_FINALISTS]
        steps = product(leaders, (-1, 1))
        near = {one._replace(width=one.width + step) for one, step in steps}
        untried = {one for one in near if 0 < one.width <= _MOST} - speeds.keys()
    return leaders


def _trial(profile: Profile, situation: Situation, setting: Fixed) -> float:
    replay = setting.replay(profile)
    replay.enter(situation)
    for _ in range(5):  # The first prompts all come at once.
        replay.step()
    tokens, seconds = replay.tokens, replay.seconds
    while replay.tokens < tokens + _TRIAL_TOKENS + 30 * situation.batch:
        replay.step()
    return (replay.tokens - tokens) / (replay.seconds - seconds)
