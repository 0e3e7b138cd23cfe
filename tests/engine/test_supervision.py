"""A real drafter, killed and stopped; and what is left when the engine goes."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from support.engines import DEFAULTS, Engine, Host, is_gone, ssd, wait_for
from support.models import random_prompts
from support.pace import KEEP_DEADLINE

import vllm_ssd

pytestmark = pytest.mark.slow

PROMPTS = random_prompts(9, 30)
PARAMS = {"temperature": 1, "seed": 5, "max_tokens": 120, "ignore_eos": True}


@pytest.fixture(scope="module")
def expected(tiny):
    with Engine(tiny("llama")) as plain:
        return plain.tokens(PROMPTS, PARAMS)


@pytest.fixture(scope="module")
def engines(tiny):
    """Two on one host, started at once."""
    args = tiny("llama"), ssd(tiny("llama")), {KEEP_DEADLINE: "1"}
    with ThreadPoolExecutor() as pool:
        started = list(pool.map(lambda _: Engine(*args, spare=False), range(2)))
    with started[0], started[1]:
        yield started


def test_two_engines_do_not_clash(engines, expected):
    for engine in engines:
        with engine.counting() as grown:
            assert engine.tokens(PROMPTS, PARAMS) == expected
        assert grown["hits"] > 0 and grown["acceptance"] >= 0.98


def test_the_drafter_has_no_port_and_no_named_memory(engines):
    drafter = psutil.Process(engines[0].stats()["drafter_pid"])
    assert drafter.net_connections("inet") == []
    names = {link.laddr for link in drafter.net_connections("unix")} - {""}
    assert names and not any(name[0] == "@" or Path(name).exists() for name in names)
    mapped = [area.path for area in drafter.memory_maps()]
    assert not any(
        path.startswith("/dev/shm") and Path(path).exists() for path in mapped
    )


def signal_in_mid_request(llm, number):
    """Returns the tokens, the stats while it is down, and the warnings logged."""
    import logging

    from vllm import SamplingParams

    warnings = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: warnings.append(record.getMessage())
    logging.getLogger("vllm.ssd").addHandler(handler)
    core, tokens, before = llm.llm_engine, {}, vllm_ssd.stats(llm)
    for index, prompt in enumerate(core.renderer.render_cmpl(PROMPTS)):
        core.add_request(str(index), prompt, SamplingParams(**PARAMS))

    def step(times):
        for _ in range(times):
            for output in core.step():
                tokens[output.request_id] = list(output.outputs[0].token_ids)

    step(4)
    os.kill(before["drafter_pid"], number)
    step(10)
    down = vllm_ssd.stats(llm)
    wait_for(lambda: vllm_ssd.stats(llm)["restarts"] > before["restarts"], 240)
    step(4)  # Until the drafter has caught up, drafts come from matches in the text.
    caught_up = vllm_ssd.stats(llm)
    while core.has_unfinished_requests():
        step(1)
    return [tokens["0"], tokens["1"]], down, caught_up, warnings


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_busy_drafter_fails_and_catches_up(engines, expected, number):
    engine = engines[0]
    before = engine.stats()
    tokens, down, caught_up, warnings = engine.run(signal_in_mid_request, number)
    after = engine.stats()
    assert tokens == expected
    assert down["misses_drafter_down"] - before["misses_drafter_down"] >= 14
    timeouts = down["timeouts"] - before["timeouts"]
    assert timeouts == 1 if number == signal.SIGSTOP else timeouts <= 1
    assert len(warnings) == 1 and "drafter is down" in warnings[0]
    assert is_gone(before["drafter_pid"]) and not is_gone(after["drafter_pid"])
    names = "accepted_tokens", "drafted_tokens", "side_tokens"
    accepted, drafted, side = (after[name] - caught_up[name] for name in names)
    assert accepted > 100 and accepted >= 0.98 * (drafted - side)


@pytest.mark.long
def test_idle_drafters_fail_and_come_back(engines, expected):
    before = [engine.stats() for engine in engines]
    for stats, number in zip(before, (signal.SIGKILL, signal.SIGSTOP), strict=True):
        os.kill(stats["drafter_pid"], number)
    for engine, stats in zip(engines, before, strict=True):
        wait_for(lambda e=engine, s=stats: e.stats()["restarts"] > s["restarts"], 240)
        with engine.counting() as grown:
            assert engine.tokens(PROMPTS, PARAMS) == expected
        assert grown["hits"] > 0 and grown["acceptance"] >= 0.98


def test_the_drafter_goes_with_its_worker(engines):
    """This ends the shared engines: one's drafter is stopped, one's is loading."""
    stopped, loading = engines
    drafter = stopped.stats()["drafter_pid"]
    os.kill(drafter, signal.SIGSTOP)
    os.kill(stopped.pid, signal.SIGKILL)
    wait_for(lambda: is_gone(drafter), 5)

    old = loading.stats()["drafter_pid"]
    os.kill(old, signal.SIGKILL)
    worker = psutil.Process(loading.pid)
    (new,) = wait_for(lambda: [c.pid for c in worker.children() if c.pid != old], 70)
    os.kill(loading.pid, signal.SIGTERM)
    wait_for(lambda: is_gone(new), 5)


@pytest.mark.long
@pytest.mark.parametrize("multiprocess", ["0", "1"])
def test_deleting_the_llm_ends_the_drafter(tiny, expected, multiprocess):
    model, spec = tiny("llama"), ssd(tiny("llama"))

    def use_and_delete(_):
        import gc

        from support.engines import generate, tokens_of
        from vllm import LLM

        cores = os.sched_getaffinity(0)
        llm = LLM(model, speculative_config=spec, **DEFAULTS)
        tokens, stats = tokens_of(generate(llm, PROMPTS, PARAMS)), vllm_ssd.stats(llm)
        del llm
        gc.collect()
        wait_for(lambda: is_gone(stats["drafter_pid"]), 5)
        assert os.sched_getaffinity(0) == cores
        return tokens, stats

    with Host(dict, env={"VLLM_ENABLE_V1_MULTIPROCESSING": multiprocess}) as host:
        tokens, stats = host.run(use_and_delete)
    assert tokens == expected and stats["accepted_tokens"] > 100
