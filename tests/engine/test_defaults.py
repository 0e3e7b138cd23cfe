"""An engine with no options, which shortens its drafts and backs off by itself."""

import time

import pytest
from support.engines import REAL_CLOCK, Engine, generate, speculator_of, ssd, tokens_of
from support.models import random_prompts

PARAMS = {"temperature": 1, "seed": 1, "max_tokens": 80}


@pytest.fixture(scope="module")
def plain(tiny):
    with Engine(tiny("qwen3")) as engine:
        yield engine


@pytest.fixture(scope="module", params=[False, True], ids=["sync", "async"])
def engine(request, tiny):
    model, args = tiny("qwen3"), {"async_scheduling": request.param}
    with Engine(model, ssd(model), REAL_CLOCK, **args) as engine:
        yield engine


def on_a_known_clock(llm, prompts):
    """The tokens and each step's draft length, on a device that is flat to eight rows.

    The drafter is let finish each table, so nothing depends on this machine's speed.
    """
    scheduler = llm.llm_engine.engine_core.engine_core.scheduler
    observe, lengths = scheduler._observe, []

    def observe_the_known_time(step, sampled, seconds):
        assert seconds > 0
        while not speculator_of(llm)._link.client.drafter_is_idle():
            time.sleep(0.001)
        lengths.append(step.num_spec_tokens_to_schedule)
        observe(step, sampled, 0.01 * max(8, step.total_num_scheduled_tokens))

    scheduler._observe = observe_the_known_time
    tokens = tokens_of(generate(llm, prompts, PARAMS))
    del scheduler._observe
    return tokens, lengths


def test_it_stops_drafting_under_load_and_starts_again(engine, plain):
    for prompts, length in [((20,), 4), ((3,) * 16, 0), ((9,), 4)]:
        prompts = random_prompts(*prompts)
        with engine.counting() as grown:
            tokens, lengths = engine.run(on_a_known_clock, prompts)
        assert tokens == plain.tokens(prompts, PARAMS)
        assert lengths.count(length) > len(lengths) / 2
        assert not length or grown["accepted_tokens"] > 25


def test_same_tokens_on_the_real_clock(engine, plain):
    prompts = random_prompts(3, 30, 8, 50, 5)
    params = [PARAMS | {"max_tokens": n} for n in (10, 30, 50, 90, 150)]
    assert engine.tokens(prompts, params) == plain.tokens(prompts, params)
    assert engine.stats()["restarts"] == 0
