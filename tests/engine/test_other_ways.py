"""The options beyond the defaults, on a tiny pair that agrees on most tokens."""

import math
import os
import re
import signal

import pytest
from support.engines import (
    Engine,
    Host,
    generate,
    speculator_of,
    ssd,
    switch_fallback,
)
from support.models import random_prompts

from vllm_ssd import trace

PROMPTS = random_prompts(5, 17, 40)
PARAMS = [
    {},
    {"temperature": 1, "seed": 3},
    {"temperature": 1, "top_p": 0.8, "seed": 4},
]
LOSSLESS = {
    "geometric, staged": {"fan_out": "geometric", "staged": True, "budget": 8},
    "uniform, threshold": {
        "fan_out": "uniform",
        "draft_threshold": 0.4,
        "staged": False,
    },
}


@pytest.fixture(scope="module")
def plain(tiny):
    with Engine(tiny("qwen3")) as engine:
        yield engine


@pytest.mark.long
class TestLossless:
    @pytest.fixture(scope="class", params=LOSSLESS)
    @staticmethod
    def engine(request, tiny):
        spec = ssd(tiny("qwen3", error=0.01), options=LOSSLESS[request.param])
        with Engine(tiny("qwen3"), spec) as engine:
            yield engine

    @pytest.mark.parametrize("fallback", ["auto", "ngram", "skip", "wait"])
    def test_same_tokens_as_plain(self, engine, plain, fallback):
        engine.run(switch_fallback, fallback)
        with engine.counting() as grown:
            assert engine.tokens(PROMPTS, PARAMS) == plain.tokens(PROMPTS, PARAMS)
        if fallback in ("ngram", "skip"):
            assert grown["wait_seconds"] == 0
        if fallback == "wait":
            assert grown["acceptance"] > 0.4 and grown["hits"] > 0

    def test_wait_waits_for_a_first_draft_and_its_grammar(self, engine):
        from vllm.sampling_params import StructuredOutputsParams

        engine.run(switch_fallback, "wait")
        grammar = StructuredOutputsParams(regex="([a-c][0-2][x-z]){30}")
        with engine.counting() as grown:
            engine.tokens(PROMPTS, {"structured_outputs": grammar, "max_tokens": 3})
        assert grown["drafts"] == len(PROMPTS)

    @pytest.mark.parametrize("fallback", ["ngram", "skip"])
    def test_instant_fallbacks_need_no_drafter(self, engine, plain, fallback):
        engine.run(switch_fallback, fallback)
        params, pid = {"allowed_token_ids": [300, 301]}, engine.stats()["drafter_pid"]
        os.kill(pid, signal.SIGSTOP)
        try:
            with engine.counting() as grown:
                assert engine.tokens(PROMPTS, params) == plain.tokens(PROMPTS, params)
        finally:
            os.kill(pid, signal.SIGCONT)
        assert grown["hits"] == grown["wait_seconds"] == 0
        assert (grown["accepted_tokens"] > 10) == (fallback == "ngram")


@pytest.mark.long
def test_without_overlap_every_pass_over_nodes_is_waited_for(tiny, plain, tmp_path):
    spec = ssd(tiny("qwen3", error=0.01), options={"overlap": False})
    env = {trace.SWITCH: str(tmp_path / "trace.json")}
    with Engine(tiny("qwen3"), spec, env=env) as engine, engine.counting() as grown:
        assert engine.tokens(PROMPTS, PARAMS) == plain.tokens(PROMPTS, PARAMS)
    assert grown["acceptance"] > 0.4
    events = trace.read(tmp_path / "trace.json")
    waits = sum(one["name"] == "wait" and one["ph"] == "B" for one in events)
    passes = sum(one["args"].get("nodes", 0) > 0 for one in events)
    assert 0 < passes <= waits


def cores_in_each_pass(llm):
    runner, seen = llm.llm_engine.model_executor.driver_worker.model_runner, set()
    runner.model.register_forward_hook(
        lambda *_: seen.add(frozenset(os.sched_getaffinity(0)))
    )
    generate(llm, PROMPTS, {})
    return seen


@pytest.mark.parametrize("borrows", [True, False])
@pytest.mark.long
def test_borrow_cores(tiny, all_cores, borrows):
    if "TRITON_INTERPRET" not in os.environ or len(all_cores) < 2:
        pytest.skip("needs a CPU target and two cores")
    spec = ssd(tiny("qwen3"), options={"borrow_cores": borrows})
    with Engine(tiny("qwen3"), spec, cores=all_cores) as engine:
        used = set().union(*engine.run(cores_in_each_pass))
        drafters = os.sched_getaffinity(engine.stats()["drafter_pid"])
    assert used == (all_cores if borrows else all_cores - drafters)


def confidences(llm):
    """vLLM's manager needs CUDA graphs; this is what it reads after each `propose`."""
    speculator, seen = speculator_of(llm), []
    propose = speculator.propose

    def watched(batch, *args, **kwargs):
        drafts = propose(batch, *args, **kwargs)
        draft = speculator.source.proposer.requests[batch.idx_mapping_np[0]].draft
        seen.append((len(draft), speculator.draft_token_confidence_probs[0].tolist()))
        return drafts

    speculator.propose = watched
    generate(llm, PROMPTS[:1], {"max_tokens": 60})
    return seen


@pytest.mark.long
def test_confidences_are_ready_for_adaptive_verification(tiny):
    def build():
        from support.engines import DEFAULTS
        from vllm import LLM

        from vllm_ssd.sources.source import Wanted

        # Adaptive verification fixes the width, and so does this fallback.
        spec = ssd(tiny("qwen3"), options={"draft_threshold": 0.8, "fallback": "wait"})
        llm = LLM(tiny("qwen3"), speculative_config=spec, **DEFAULTS)
        speculator_of(llm)._wanted = Wanted(chances=True)
        return llm

    with Host(build) as host:
        seen = host.run(confidences)
    assert {1, 2} <= {length for length, _ in seen}
    for length, probs in seen:
        assert all(0 < p <= 1 for p in probs[:length]) and not any(probs[length:])
        if 0 < length < 4:
            assert math.prod(probs[:length]) < 0.8 <= math.prod(probs[: length - 1])


@pytest.mark.gpu
def test_adaptive_verification(tiny, plain):
    options = {"draft_threshold": 0.3}
    spec = ssd(tiny("qwen3"), options=options, enable_adaptive_verification=True)
    args = {"enforce_eager": False, "attention_backend": "TRITON_ATTN"}
    with Engine(tiny("qwen3"), spec, **args) as engine:
        assert engine.tokens(PROMPTS, PARAMS) == plain.tokens(PROMPTS, PARAMS)
        assert engine.stats()["accepted_tokens"] > 0


@pytest.mark.long
class TestRelaxed:
    @pytest.fixture(scope="class")
    @staticmethod
    def engine(tiny):
        spec = ssd(tiny("qwen3", error=0.05), options={"accept_top_k": 3})
        with Engine(tiny("qwen3"), spec) as engine:
            yield engine

    def test_every_token_is_among_the_targets_top_k(self, engine):
        outputs = engine.generate(PROMPTS, {"logprobs": 0, "max_tokens": 60})
        steps = [step for output in outputs for step in output.outputs[0].logprobs]
        assert {one.rank for step in steps for one in step.values()} == {1, 2, 3}

    def test_banned_tokens_stay_banned(self, engine):
        """With two allowed tokens, the third best is one that is not."""
        drafted = engine.tokens(PROMPTS[:1], {})[0]
        allowed = [drafted[0], 300]
        (tokens,) = engine.tokens(PROMPTS[:1], {"allowed_token_ids": allowed})
        assert set(tokens) <= set(allowed)

    def test_a_grammar_holds(self, engine):
        from vllm.sampling_params import StructuredOutputsParams

        grammar = StructuredOutputsParams(regex="(the|a) (cat|dog)( and (cat|dog)){4}")
        params = {"structured_outputs": grammar, "ignore_eos": False, "max_tokens": 99}
        for output in engine.generate(PROMPTS, params):
            assert re.fullmatch(grammar.regex, output.outputs[0].text)

    def test_filler_is_not_relaxed(self, engine, plain):
        engine.run(switch_fallback, "skip")
        params, pid = {"allowed_token_ids": [300, 301]}, engine.stats()["drafter_pid"]
        os.kill(pid, signal.SIGSTOP)
        assert engine.tokens(PROMPTS, params) == plain.tokens(PROMPTS, params)
