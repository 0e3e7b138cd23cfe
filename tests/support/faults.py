"""Subtle ways to break a real drafter, which the engine tests must notice.

This is a vLLM plugin, named in `plugin/`. The variable `SWITCH` names a file, and the
drafter has whichever fault that file names at the moment.
"""

import os
import sys
from pathlib import Path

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
    from vllm_ssd.drafter.engine import DraftEngine

    run = DraftEngine.run_branches

    def run_shifted(self, tokens, positions, *args):
        return run(self, tokens, positions + _has("position off by one"), *args)

    DraftEngine.run_branches = run_shifted


def _keep_rejected_kv():
    """The target's own token is read, but the rejected one's KV stays in its place."""
    from vllm_ssd.drafter.model import DraftModel
    from vllm_ssd.drafter.roster import Roster

    advance, predict = Roster.advance, DraftModel.predict

    def advance_and_note(self, progress):
        request = self[progress.slot]
        if progress.tokens:
            request.rejected = len(progress.tokens) <= len(request.draft or [])
        advance(self, progress)

    def predict_and_restore(self, requests, budget):
        stale = [r for r in requests if getattr(r, "rejected", False)]
        caches = [layer.kv_cache for layer in self._engine._model.layers.values()]
        kept = []
        for request in stale if _has("stale KV after a rejection") else ():
            index, offset = divmod(len(request.tokens) - 1, self.block_size)
            views = [cache[request.blocks[index], :, offset] for cache in caches]
            kept += [(view, view.clone()) for view in views]
        predictions = predict(self, requests, budget)
        for view, old in kept:
            view.copy_(old)
        return predictions

    Roster.advance, DraftModel.predict = advance_and_note, predict_and_restore


def _use_another_seed():
    from vllm_ssd.drafter.model import DraftModel

    samplings = DraftModel._samplings

    def samplings_reseeded(self, rows):
        made = samplings(self, rows)
        return made._replace(seeds=made.seeds + _has("noise of another seed"))

    DraftModel._samplings = samplings_reseeded
