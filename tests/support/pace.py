"""Stands in for a large target on a GPU, so that the default options can be tested.

By default an engine drafts and waits only while its clock says that this pays. A tiny
target on a busy CPU is no slower than its drafter, and would rightly give up. So each
verification here lasts until the drafter has finished its table, and the engine is
told that it took ten seconds, whatever its rows. Only times are changed.

This is a vLLM plugin, named in `plugin/`, so that it reaches every process.
"""

import os
import time
from contextlib import suppress

import psutil

SWITCH = "SSD_TEST_PACE"
KEEP_DEADLINE = "SSD_TEST_KEEP_DEADLINE"
STEP_SECONDS = 10.0
_PATIENCE = 60.0


def register():
    if os.environ.get(SWITCH) == "1":
        _slow_the_worker()
        _slow_the_scheduler()


def _slow_the_worker():
    from vllm_ssd.link import client

    report = client.DrafterClient.report_outcomes

    def report_after_a_long_pass(self, *args):
        deadline = time.monotonic() + _PATIENCE
        while _is_working(self) and time.monotonic() < deadline:
            time.sleep(0.002)
        self._served_at = time.monotonic() - STEP_SECONDS
        return report(self, *args)

    client.DrafterClient.report_outcomes = report_after_a_long_pass
    if KEEP_DEADLINE not in os.environ:  # On a busy machine it would change the counts.
        client._MIN_AUTO_TIMEOUT = _PATIENCE


def _is_working(client):
    connection = client._supervisor.connection
    if connection is None or connection is not client._connection:
        return False
    connection.channel._flush()
    with suppress(psutil.NoSuchProcess):
        status = psutil.Process(connection.pid).status()
        halted = status in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE)
        return not (halted or client.drafter_is_idle())
    return False


def _slow_the_scheduler():
    from vllm_ssd.policy.back_off import BackOff

    step, round_ = BackOff.observe_step, BackOff.observe_round
    BackOff.observe_step = lambda self, rows, _: step(self, rows, STEP_SECONDS)
    BackOff.observe_round = lambda self, k, accepted, _: round_(
        self, k, accepted, STEP_SECONDS
    )
