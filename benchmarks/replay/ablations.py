"""Takes each mechanism out in turn, in a case that needs it."""

import math
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

from benchmarks.replay.cases import PROFILES, cases
from benchmarks.replay.runs import play
from vllm_ssd.control import curve, rule
from vllm_ssd.control.acceptance import Acceptance
from vllm_ssd.control.probe import Probe
from vllm_ssd.control.rule import Rule
from vllm_ssd.control.width import WidthChooser
from vllm_ssd.tree import chances


class Ablation(NamedTuple):
    profile: str
    case: str
    owner: Any  # Its attribute `name` becomes `value`.
    name: str
    value: Any


def _nothing(*args: Any) -> None:
    pass


def _never_waits(rule: Rule, *args: Any) -> np.ndarray:
    return np.zeros(0, np.int64)


def _serves_all(rule: Rule, drafts: Any) -> np.ndarray:
    return drafts.counts


def _never_rests(rule: Rule, is_able: np.ndarray, backlogs: np.ndarray) -> np.ndarray:
    _budgets(rule, is_able, backlogs)
    return rule._prices.budget * is_able


def _one_chooser(rule: Rule) -> WidthChooser:
    if not rule._choosers:
        rule._choosers[0] = WidthChooser(rule.setting.width, rule.setting.trims, 0)
    return rule._choosers[0]


def _unweighted(self: chances.Chances, *args: Any) -> None:
    _calibrate(self, *args)
    self._reliability[:] = 1


def _uncalibrated(self: chances.Chances, *args: Any) -> None:
    _calibrate(self, *args)
    self._ratios[:] = 1


_budgets, _calibrate = Rule.budgets, chances.Chances.observe
_OWN, _SHARED, _CHEAP, _COSTLY = PROFILES
_MIXED, _USELESS = "half reject their drafts", "the draft turns useless"

ABLATIONS = {
    "Waiting for a pass": Ablation(
        _SHARED, "1 request", Rule, "waits_for", _never_waits
    ),
    "Choosing rows": Ablation(
        _COSTLY, "1 request", Rule, "_rows_that_pay", _serves_all
    ),
    "Choosing the width": Ablation(
        _OWN, "load rises to 64", WidthChooser, "choose", lambda *_: 15
    ),
    "A width for each load": Ablation(
        _COSTLY, "load falls to 1", Rule, "_chooser", property(_one_chooser)
    ),
    "Skipping requests": Ablation(
        _SHARED, "useless, with overlap", Rule, "budgets", _never_rests
    ),
    "The limit on a pass": Ablation(
        _CHEAP, "4 requests", rule, "_LONGEST_PASS", math.inf
    ),
    "Probes": Ablation(_SHARED, "the draft turns useful", Probe, "advance", _nothing),
    "Probing sooner after a switch": Ablation(
        _OWN, "load rises to 64", Probe, "hasten", _nothing
    ),
    "The limit on a rise in cost": Ablation(
        _SHARED, "passes stall", curve, "_LARGEST_RISE", math.inf
    ),
    "Leaving outliers out": Ablation(
        _COSTLY, "the engine pauses", curve, "_OUTLIER", math.inf
    ),
    "The round trip": Ablation(_CHEAP, "16 requests", Rule, "observe_wait", _nothing),
    "The acceptance rate": Ablation(_SHARED, _USELESS, Acceptance, "observe", _nothing),
    "A rate for each request": Ablation(
        _SHARED, _MIXED, Acceptance, "__getitem__", lambda self, _: self._engine.mean
    ),
    "The calibration table": Ablation(
        _CHEAP, "a timid draft", chances.Chances, "observe", _uncalibrated
    ),
    "A factor for each request": Ablation(
        _OWN, "half reject their drafts", chances.Chances, "observe", _unweighted
    ),
}


def speed_without(name: str) -> float:
    ablation = ABLATIONS[name]
    profile = PROFILES[ablation.profile]
    case = cases(profile)[ablation.case]
    with mock.patch.object(ablation.owner, ablation.name, ablation.value):
        return play(profile, case).speed(*case.stretch)
