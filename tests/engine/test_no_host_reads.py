"""The drafter's static round and the worker's stream look-up never sync."""

import os
import random
import signal

import pytest
import torch
from support.bench import Bench, Loaded
from support.engines import REAL_CLOCK, Engine, Host, generate, ssd, tokens_of
from support.models import random_prompts
from support.no_reads import HostRead, no_host_reads

from vllm_ssd.options import STREAM_WAIT

PROMPTS = random_prompts(5, 17, 40)
PARAMS = {"temperature": 1, "seed": 2, "max_tokens": 80}


@pytest.mark.parametrize(
    "read",
    [
        int,
        bool,
        torch.Tensor.tolist,
        torch.Tensor.item,
        torch.nonzero,
        lambda x: x[x > 0],
    ],
)
def test_the_check_catches_reads(read):
    with torch.inference_mode(), pytest.raises(HostRead), no_host_reads():
        read(torch.ones(1))


def static_rounds(loaded, options):
    from vllm_ssd.drafter.state import Request
    from vllm_ssd.link.messages import Sampling
    from vllm_ssd_kernels import noised_topk

    # A CPU's cache of noise rows is keyed by value; a GPU has the kernel instead.
    noised_topk._add_cached_noise = noised_topk._add_noise
    model, traces = Bench(loaded, None, options).model, []
    for seed in range(3):
        rng, batch = random.Random(seed), []
        for _ in range(rng.choice([3, 4])):
            sampling = Sampling(rng.choice([0.0, 1.0]), seed, top_p=0.9)
            request = Request(0, 1, [], sampling, blocks=list(range(1, 11)))
            batch.append((request, rng.randint(1, 160), [7] * rng.randint(1, 5)))
        inputs = [
            torch.from_numpy(a).to(loaded.engine.device) for a in model._pack(batch)
        ]
        with torch.inference_mode(), no_host_reads() as shapes:
            model.round(8, True, *inputs)
            model.answer(1, True, *inputs)
        traces.append(shapes)
    return traces[1:]  # The first also builds a table for the noise.


def test_the_round_reads_nothing_and_keeps_its_shapes(tiny):
    path = tiny("qwen3")
    with Host(lambda: Loaded(path, static=True), REAL_CLOCK) as host:
        for options in ({}, {"verify": "ratio", "saguaro_c": 0.5}):
            first, second = host.run(static_rounds, options)
            assert first == second
    assert sum("attention_with_output" in name for name, _ in first) == 2 * (1 + 4 + 4)


@pytest.fixture(scope="module")
def expected(tiny):
    with Engine(tiny("qwen3")) as plain:
        return plain.tokens(PROMPTS, PARAMS)


@pytest.fixture(scope="module")
def engine(tiny):
    spec = ssd(tiny("qwen3", error=0.01), options={"timeout_ms": 3000})
    with Engine(
        tiny("qwen3"), spec, {STREAM_WAIT: "1"}, async_scheduling=True
    ) as engine:
        yield engine


def test_waiting_on_the_stream_gives_the_same_tokens(engine, expected):
    with engine.counting() as grown:
        assert engine.tokens(PROMPTS, PARAMS) == expected
    assert grown["acceptance"] > 0.5 and grown["hits"] > 0
    assert grown["drafts"] >= grown["lookups"] - grown["misses_not_followed"] - 3
    assert grown["misses_not_predicted"] > 0 and grown["timeouts"] == 0


def watched_steps(llm):
    """The operators of verification and `propose`, by the batch's shape."""
    from torch.utils._python_dispatch import _disable_current_modes

    from vllm_ssd.worker import look_up, verifier

    speculator = llm.llm_engine.model_executor.driver_worker.model_runner.speculator
    propose, kernel, accept = (
        speculator.propose,
        look_up.look_up,
        verifier.coupled_accept,
    )
    traces = {}

    def on_the_device(*args):  # Its twin polls the table on the host.
        with _disable_current_modes():
            return kernel(*args)

    def watch(name, function, size):
        def watched(*args, **kwargs):
            with no_host_reads() as shapes:
                result = function(*args, **kwargs)
            traces.setdefault((name, size(*args)), []).append(shapes)
            return result

        return watched

    look_up.look_up = on_the_device
    speculator.propose = watch("propose", propose, lambda batch, *_: batch.num_reqs)
    verifier.coupled_accept = watch(
        "accept", accept, lambda s, i, r, w: (len(s), len(r))
    )
    tokens = tokens_of(generate(llm, PROMPTS, PARAMS))
    speculator.propose, look_up.look_up, verifier.coupled_accept = (
        propose,
        kernel,
        accept,
    )
    return tokens, traces


def test_the_step_reads_nothing_and_keeps_its_shapes(engine, expected):
    tokens, traces = engine.run(watched_steps)
    assert tokens == expected and len(traces["propose", 3]) > 10
    for steps in traces.values():
        assert all(step == steps[0] and step for step in steps)


def test_a_stopped_drafter_cannot_outlast_the_deadline(engine, expected):
    def stop_in_mid_request(llm):
        import vllm_ssd

        core, steps = llm.llm_engine, iter(range(10**6))
        step, drafter = core.step, vllm_ssd.stats(llm)["drafter_pid"]

        def step_and_stop():
            if next(steps) == 12:
                os.kill(drafter, signal.SIGSTOP)
            return step()

        core.step = step_and_stop
        return tokens_of(generate(llm, PROMPTS, PARAMS))

    with engine.counting() as grown:
        assert engine.run(stop_in_mid_request) == expected
    assert 1 <= grown["timeouts"] <= 3 and grown["misses_drafter_down"] > 20
