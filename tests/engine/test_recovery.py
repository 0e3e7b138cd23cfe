"""On a real engine, the rule follows changes in the draft and in the costs."""

import time

import pytest
from support import pace
from support.engines import (
    REAL_CLOCK,
    Engine,
    generate,
    proposer_of,
    ssd,
    tokens_of,
)
from support.models import random_prompts

import vllm_ssd

PARAMS = {"temperature": 1, "seed": 1, "max_tokens": 200}


@pytest.fixture(scope="module")
def engine(tiny):
    """Its drafter is taken to share the target's hardware."""
    spec, env = ssd(tiny("qwen3", error=0.01), k=None), {pace.SHARED: "1"}
    with Engine(tiny("qwen3"), spec, env, async_scheduling=True) as engine:
        yield engine


def begin(llm, row=0.0):
    generate(llm, random_prompts(5), {"max_tokens": 2})  # A first request resets it.
    proposer_of(llm).reset()
    set_costs(llm, row)


def set_costs(llm, row):
    pace.costs.row, pace.costs.draft_pass = row, pace.STEP_SECONDS / 20


def answer(engine, *lengths):
    """One request after another. Gives what the stats grew by."""
    with engine.counting() as grown:
        for prompt in random_prompts(*lengths):
            engine.tokens([prompt], PARAMS)
    return grown


@pytest.mark.slow
def test_a_draft_that_turns_useless_rests_until_load_draft_mends_it(engine, tiny):
    good, useless = tiny("qwen3", error=0.01), tiny("qwen3", error=3.0)
    engine.run(begin)
    assert answer(engine, 5)["accepted_tokens"] > 100
    engine.run(vllm_ssd.load_draft, useless)
    answer(engine, 6, 7, 8, 9, 10)
    assert answer(engine, 11, 12)["drafter_passes"] < 40
    engine.run(vllm_ssd.load_draft, good)
    grown = answer(engine, 13)
    assert grown["accepted_tokens"] > 100 and grown["steps"] < 100


@pytest.mark.slow
def test_the_width_falls_when_rows_turn_costly(engine):
    engine.run(begin)
    before = answer(engine, 5, 6)
    engine.run(set_costs, 0.5 * pace.STEP_SECONDS)
    answer(engine, 7, 8, 9)
    after = answer(engine, 10)
    assert before["drafted_tokens"] > 6 * before["steps"]
    assert after["drafted_tokens"] < 3.5 * after["steps"]


def beside_a_stream_of_prompts(llm):
    """Gives the widths of some answers' steps, each of which holds a prompt too."""
    from vllm import SamplingParams

    core, proposer, widths = llm.llm_engine, proposer_of(llm), []
    begin(llm, row=0.5 * pace.STEP_SECONDS)
    params = SamplingParams(**PARAMS, ignore_eos=True)
    for answered in random_prompts(5, 6, 7, 8):
        core.add_request("answer", answered, params)
        is_done = False
        while not is_done:
            prompt = {"prompt_token_ids": [100 + len(widths)] * 3}
            core.add_request(str(len(widths)), prompt, SamplingParams(max_tokens=1))
            outputs = core.step()
            is_done = any(o.finished and o.request_id == "answer" for o in outputs)
            widths.append(proposer.stats()["width"])
    while core.has_unfinished_requests():
        core.step()
    return widths, proposer.stats()


@pytest.mark.slow
def test_it_learns_from_steps_that_hold_prompts(engine):
    widths, stats = engine.run(beside_a_stream_of_prompts)
    assert stats["steps"] < len(widths) / 4
    assert max(widths[:8]) == 15 and sorted(widths[-50:])[25] < 15
    assert stats["estimated_speedup"] is not None


def with_a_slow_target(llm, prompts):
    model = llm.llm_engine.model_executor.driver_worker.model_runner.model
    model.register_forward_hook(lambda *_: time.sleep(0.15))
    return tokens_of(generate(llm, prompts, PARAMS | {"max_tokens": 100}))


@pytest.mark.parametrize(
    "is_async", [False, pytest.param(True, marks=pytest.mark.slow)]
)
def test_the_defaults_draft_on_the_real_clock(tiny, is_async):
    prompts, spec = random_prompts(5, 40), ssd(tiny("qwen3", error=0.01), k=None)
    with Engine(tiny("qwen3")) as plain:
        expected = plain.tokens(prompts, PARAMS | {"max_tokens": 100})
    with Engine(tiny("qwen3"), spec, REAL_CLOCK, async_scheduling=is_async) as engine:
        assert engine.run(with_a_slow_target, prompts) == expected
        assert engine.stats()["accepted_tokens"] > 50
