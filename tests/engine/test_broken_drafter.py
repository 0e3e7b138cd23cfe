"""The audit of an engine's drafts passes, and fails for each subtle fault."""

import pytest
from support import faults
from support.engines import Engine, ssd
from support.models import random_prompts
from support.oracle import audit

pytestmark = pytest.mark.long

PARAMS = {"temperature": 1, "seed": 7, "max_tokens": 60}


@pytest.fixture(scope="module")
def run(tiny, tmp_path_factory):
    """The draft differs from its target, since stale KV needs a rejection."""
    switch = tmp_path_factory.mktemp("fault") / "name"
    switch.write_text("")
    target, draft = tiny("qwen3"), tiny("qwen3", error=0.02)
    env = {faults.SWITCH: str(switch)}
    with Engine(target) as plain, Engine(target, ssd(draft), env) as engine:

        def run(fault, seed):
            switch.write_text(fault)
            prompts = random_prompts(5, 17, 40, seed=seed)
            found = audit(engine, draft, prompts, PARAMS)
            assert found.tokens == plain.tokens(prompts, PARAMS)
            assert found.drafted > 100
            return found.fidelity

        yield run


def test_a_sound_drafter_serves_the_draft_models_own_tokens(run):
    assert run("", seed=9) == 1


@pytest.mark.parametrize("fault", faults.FAULTS)
def test_a_fault_changes_no_token_but_fails_the_audit(run, fault):
    assert run(fault, seed=faults.FAULTS.index(fault)) < 0.9
