"""Subtle ways to break a real drafter, which the engine tests must notice.

This is a vLLM plugin, named in `plugin/`. The variable `SWITCH` names a file, and the
drafter has whichever fault that file names at the moment.
"""

import os
import sys
from pathlib import Path

import numpy as np

SWITCH = "SSD_TEST_FAULT_FILE"
FAULTS = ("position off by one", "stale KV after a rejection", "noise of another seed")


def register():
    if SWITCH in os.environ and "vllm_ssd.drafter.loop" in sys.modules:
        _shift_positions()
        _keep_rejected_kv()
        _use_another_seed()


def _has(fault):
    assert fault in FAULTS
    return Path(os.environ[SWITCH]).read_text() == fault


def _shift_positions():
    from vllm_ssd.drafter.model.engine import DraftEngine

    run = DraftEngine.run_trees

    def run_shifted(self, tokens, positions, slots, layout):
        shift = (layout.own_len > 1) * _has("position off by one")
        return run(self, tokens, positions + shift, slots, layout)

    DraftEngine.run_trees = run_shifted


def _keep_rejected_kv():
    """The target's own token is read, but the rejected one's KV stays in its place."""
    from vllm_ssd.drafter.loop import Drafter

    step = Drafter._step

    def step_and_overwrite(self, client, message):
        forest, pairs = self.grower.forest, []
        for one in message.requests if _has("stale KV after a rejection") else ():
            path = forest.walk(self.roster[client.name, one.request].tree, one.tokens)
            if len(path) > len(one.tokens) > 0:
                rejected = forest.children["node"][path[-2], 0]
                pairs += [(rejected, path[-1])] * int(rejected >= 0)
        if pairs:
            sources, roots = np.array(pairs).T
            self._model.keep(sources, roots + self._model._first_slot)
        step(self, client, message)

    Drafter._step = step_and_overwrite


def _use_another_seed():
    from vllm_ssd.drafter.rows import Samplers

    of = Samplers.of

    def reseeded(self, *args):
        draws = of(self, *args)
        draws.integers[0] += _has("noise of another seed")
        return draws

    Samplers.of = reseeded
