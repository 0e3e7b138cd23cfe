"""Stands in for a large target on a GPU, so that the default options can be tested.

By default an engine drafts and waits only while its clock says that this pays. A tiny
target on a busy CPU is no slower than its drafter, and would rightly give up. So each
verification here lasts until the drafter rests or has made a dozen passes. The rule is
told that it took ten seconds whatever its rows, and that a pass takes milliseconds. So
the rule's choices do not depend on the machine. Only times are changed.

This is a vLLM plugin, named in `plugin/`, so that it reaches every process.
"""

import os
import time
from contextlib import suppress
from types import SimpleNamespace

import psutil

SWITCH = "SSD_TEST_PACE"
KEEP_DEADLINE = "SSD_TEST_KEEP_DEADLINE"
FLAT_ROWS = "SSD_TEST_FLAT_ROWS"  # Past this many, a step's time grows with its rows.
SHARED = "SSD_TEST_SHARED"  # The drafter is taken to share the target's hardware.
PASSES = "SSD_TEST_PASSES"  # The most that a step lasts for.
STEP_SECONDS = 10.0
# A test may change these in the worker's process: the seconds that each row adds to a
# step, those of a pass, and those of a head's drafting. A pass's fourth row doubles
# its time.
costs = SimpleNamespace(row=0.0, draft_pass=0.004, head=0.0)
_PATIENCE = 60.0


def register():
    if os.environ.get(SWITCH) == "1":
        _slow_the_target()
        _tell_the_rule()
        _make_tree_kernels_free()
        _price_a_heads_passes()


def _make_tree_kernels_free():
    from vllm_ssd.verify import cost

    cost.real_timings = getattr(cost, "real_timings", cost.timings)
    cost.timings = lambda *args: [cost.Timing(1, STEP_SECONDS, STEP_SECONDS)]


def _price_a_heads_passes():
    from vllm_ssd.control.depth import DepthChooser

    observe = DepthChooser.observe

    def observe_the_known_step(self, accepted, width, *seconds):
        observe(self, accepted, width, STEP_SECONDS, costs.head)

    DepthChooser.observe = observe_the_known_step


def _slow_the_target():
    from vllm_ssd.link import client
    from vllm_ssd.sources.model.proposer import Proposer

    expect = Proposer.expect

    def expect_after_a_long_step(self, *args):
        deadline = time.monotonic() + _PATIENCE
        while _is_working(self.client) and time.monotonic() < deadline:
            if len(self.client.passes) >= int(os.environ.get(PASSES, 12)):
                break
            self.client.listen(0.002)
        return expect(self, *args)

    Proposer.expect = expect_after_a_long_step
    if KEEP_DEADLINE not in os.environ:  # On a busy machine it would change the counts.
        client._MIN_AUTO_TIMEOUT = _PATIENCE


def _is_working(client):
    if not client.is_idle():
        if not hasattr(client, "_connection"):  # It is shared.
            return True
        with suppress(psutil.NoSuchProcess):
            status = psutil.Process(client._connection.pid).status()
            return status not in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE)
    return False


def _tell_the_rule():
    from vllm_ssd.config.options import Options
    from vllm_ssd.control.rule import Rule

    start, observe_step = Rule.__init__, Rule.observe_step
    observe_pass, observe_round = Rule.observe_pass, Rule.observe_round
    flat, share = int(os.environ.get(FLAT_ROWS, 10_000)), float(SHARED in os.environ)
    overlaps = Options.overlaps

    def start_as_on_a_gpu(self, setting):
        start(self, setting._replace(contention=share, target_knee=flat))
        self.step_seconds.observe(1, STEP_SECONDS)

    def observe_the_known_step(self, rows, seconds):
        assert seconds > 0
        observe_step(self, rows, STEP_SECONDS * max(1, rows / flat) + costs.row * rows)

    def observe_the_known_pass(self, rows, seconds):
        assert seconds > 0
        observe_pass(self, rows, costs.draft_pass * (1 + rows / 4))

    def observe_the_known_round(self, *seconds):
        observe_round(self, 0.0, 0.0, 0.0)

    Options.overlaps = lambda self, _: overlaps(self, share)
    Rule.__init__, Rule.observe_step = start_as_on_a_gpu, observe_the_known_step
    Rule.observe_pass, Rule.observe_wait = observe_the_known_pass, lambda *_: None
    Rule.observe_round = observe_the_known_round
