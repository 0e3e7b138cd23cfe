"""An engine with no options and no K, whose rule chooses its rows."""

import pytest
from support import pace
from support.engines import Engine, generate, speculator_of, ssd, tokens_of
from support.models import random_prompts

PARAMS = {"temperature": 1, "seed": 1, "max_tokens": 80}
ENGINES = {
    "sync": {"async_scheduling": False},
    # This one is compiled too, and so is what one GPU runs.
    "async, uni": {
        "async_scheduling": True,
        "distributed_executor_backend": "uni",
        "enforce_eager": False,
    },
    "async, mp": {"async_scheduling": True, "distributed_executor_backend": "mp"},
}


@pytest.fixture(scope="module")
def plain(tiny):
    with Engine(tiny("qwen3")) as engine:
        yield engine


@pytest.fixture(
    scope="module",
    params=[
        "sync",
        pytest.param("async, uni", marks=pytest.mark.slow),
        pytest.param("async, mp", marks=pytest.mark.long),
    ],
)
def engine(request, tiny):
    spec, env = ssd(tiny("qwen3", error=0.01), k=None), {pace.FLAT_ROWS: "12"}
    with Engine(tiny("qwen3"), spec, env, **ENGINES[request.param]) as engine:
        engine.kind = request.param
        yield engine


def with_widths(llm, prompts):
    """The tokens, and for each step the draft tokens that a request had on average."""
    scheduler = llm.llm_engine.engine_core.engine_core.scheduler
    update, widths = scheduler.update_from_output, []

    def update_and_note(step, output):
        if step.total_num_scheduled_tokens:
            drafts = step.scheduled_spec_decode_tokens.values()
            widths.append(sum(map(len, drafts)) / len(step.num_scheduled_tokens))
        return update(step, output)

    scheduler.update_from_output = update_and_note
    tokens = tokens_of(generate(llm, prompts, PARAMS))
    del scheduler.update_from_output
    return tokens, widths


def test_it_stops_drafting_under_load_and_starts_again(engine, plain):
    for lengths in (20,), (3,) * 16, (9,):
        prompts = random_prompts(*lengths)
        tokens, widths = engine.run(with_widths, prompts)
        assert tokens == plain.tokens(prompts, PARAMS)
        if len(prompts) > 1:
            # A few nearly certain tokens still repay their rows.
            assert sum(width < 1 for width in widths) > 0.6 * len(widths)
        else:
            assert max(widths) >= 3 and len(widths) < 50


def test_a_synchronous_engine_verifies_no_filler(engine):
    if engine.kind != "sync":
        pytest.skip("its batch has one width")
    with engine.counting() as grown:
        _, widths = engine.run(with_widths, random_prompts(5))
    assert sum(widths) == grown["drafted_tokens"] > 30


def steps_ahead(llm):
    """For each output with drafts, how many later steps had been run by then."""
    speculator, core = speculator_of(llm), llm.llm_engine.engine_core.engine_core
    propose, update = speculator.propose, core.scheduler.update_from_output
    unreported, ahead = [], []

    def update_and_note(step, output):
        if step.total_num_scheduled_tokens:
            unreported.pop()
            ahead.extend([len(unreported)] * bool(step.scheduled_spec_decode_tokens))
        return update(step, output)

    speculator.propose = lambda *a, **k: unreported.append(1) or propose(*a, **k)
    core.scheduler.update_from_output = update_and_note
    generate(llm, random_prompts(7), PARAMS)
    del speculator.propose, core.scheduler.update_from_output
    return ahead


def test_tokens_are_not_held_back_for_a_step(engine):
    if engine.kind == "async, mp":
        pytest.skip("its worker has a process of its own")
    assert set(engine.run(steps_ahead)) == {0}


def test_same_tokens_as_requests_come_and_go(engine, plain):
    prompts = random_prompts(3, 30, 8, 50, 5)
    params = [PARAMS | {"max_tokens": n} for n in (10, 30, 50, 90, 150)]
    assert engine.tokens(prompts, params) == plain.tokens(prompts, params)
    assert engine.stats()["restarts"] == 0


def lines_logged(llm):
    """In a warm-up, and then for a request, with a line due in every step."""
    from vllm.v1.worker.gpu.warmup import warmup_kernels

    from vllm_ssd.sources.model import log

    worker, lines = llm.llm_engine.model_executor.driver_worker.worker, []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("vllm.envs.VLLM_LOG_STATS_INTERVAL", 0, raising=False)
        patch.setattr(log.DrafterLog, "_of_the_source", lambda *new: lines.append(new))
        speculator = speculator_of(llm)
        speculator._has_served, speculator.source._log = False, None
        llm.llm_engine.engine_core.engine_core.step_fn()  # It frees finished requests.
        warmup_kernels(worker.model_runner, worker.execute_model, worker.sample_tokens)
        in_warm_up = len(lines)
        llm.reset_prefix_cache()  # Its blocks have been overwritten.
        generate(llm, random_prompts(5), {})
    return in_warm_up, len(lines)


def test_the_warm_up_logs_no_speed_up(engine):
    if engine.kind != "sync":
        pytest.skip("one engine is enough")
    in_warm_up, in_all = engine.run(lines_logged)
    assert in_warm_up == 0 < in_all
