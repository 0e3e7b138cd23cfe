"""Every kind of request, on a tiny Qwen3 pair that agrees on most tokens."""

import json
import re

import numpy as np
import pytest
import torch
from support.engines import Engine, generate, ssd, tokens_of, wait_for
from support.models import lora_adapter, random_prompts
from support.oracle import audit

ARGS = {
    "max_num_batched_tokens": 32,
    "max_num_seqs": 6,
    "enable_lora": True,
    "max_lora_rank": 8,
    "enable_prompt_embeds": True,
}
PROMPTS = random_prompts(5, 17, 40)


@pytest.fixture(scope="module")
def plain(tiny):
    with Engine(tiny("qwen3"), **ARGS) as engine:
        yield engine


@pytest.fixture(scope="module")
def engine(tiny):
    spec = ssd(tiny("qwen3", error=0.01))
    with Engine(tiny("qwen3"), spec, async_scheduling=True, **ARGS) as engine:
        yield engine


@pytest.fixture
def compare(engine, plain):
    def compare(prompts, params, acceptance=0.4, **kwargs):
        with engine.counting() as grown:
            ours = engine.generate(prompts, params, **kwargs)
        theirs = plain.generate(prompts, params, **kwargs)
        assert tokens_of(ours) == tokens_of(theirs)
        for a, b in zip(ours, theirs, strict=True):
            ends = [(o.text, o.finish_reason, o.stop_reason) for o in a.outputs]
            assert ends == [(o.text, o.finish_reason, o.stop_reason) for o in b.outputs]
        assert grown["acceptance"] > acceptance
        return ours, theirs

    return compare


@pytest.mark.parametrize(
    "params",
    [
        {},
        {"temperature": 1, "seed": 3},
        {"temperature": 0.7, "top_p": 0.9, "seed": 2**62},
        {"temperature": 1.3, "top_k": 5, "seed": 0},
        {"temperature": 1, "min_p": 0.2, "top_k": 40, "top_p": 0.8, "seed": -7},
        {"temperature": 1, "top_k": 2**63, "seed": np.int64(3)},
        {"temperature": 1, "n": 3, "seed": 5},
    ],
    ids=str,
)
def test_sampling(compare, params):
    compare(PROMPTS, params)


def test_there_are_hits_misses_and_rejections(engine):
    """Or the other tests here would show less than they seem to."""
    with engine.counting() as grown:
        engine.tokens(PROMPTS, {"max_tokens": 150})
    assert 0.5 < grown["acceptance"] < 0.95
    assert grown["hits"] > grown["lookups"] / 2


@pytest.mark.parametrize("params", [{}, {"temperature": 1, "seed": 8}], ids=str)
def test_each_draft_is_the_draft_models_own(engine, tiny, params):
    prompts = random_prompts(3, 31, 70, 12, seed=3)
    found = audit(engine, tiny("qwen3", error=0.01), prompts, params)
    assert found.drafted > 60 and found.fidelity == 1


def test_a_seed_gives_the_same_tokens_alone_and_in_a_crowd(engine):
    seeded = {"temperature": 1, "seed": 11}
    (alone,) = engine.tokens(PROMPTS[:1], seeded)
    with engine.counting() as grown:
        crowd = engine.tokens(PROMPTS[:1] * 6, [{"temperature": 1}] * 5 + [seeded])
    assert crowd[-1] == alone
    assert len(set(map(tuple, crowd))) == 6
    assert grown["acceptance"] > 0.5  # So the drafter has the unseeded ones' noise too.


def test_chunked_prefill_beside_a_decoding_request(compare):
    prompts = random_prompts(3, 31, 32, 33, 150, seed=1)
    compare(prompts, [{"max_tokens": 90}] + [{}] * 4)


def test_processors_and_stops_inside_an_accepted_run(compare, plain):
    (output,) = plain.generate(PROMPTS[:1], {})
    tokens, text = list(output.outputs[0].token_ids), output.outputs[0].text
    words = plain.run(lambda llm: [llm.get_tokenizer().decode(t) for t in tokens[11:]])
    word = next(word for word in words if word.isalpha())
    cases = [
        {"stop_token_ids": [tokens[12]]},
        {"stop_token_ids": [tokens[13]]},
        {"stop": [text[60:66]]},
        {"stop_token_ids": [tokens[12]], "min_tokens": 14},
        {"max_tokens": 13},
        {"bad_words": [word]},
        {"logit_bias": {tokens[12]: -100}},
        {"logit_bias": {tokens[3]: 30}, "frequency_penalty": 1.5},
        {"logit_bias": {tokens[3]: 30}, "presence_penalty": 2},
        {"logit_bias": {tokens[3]: 30}, "repetition_penalty": 1.8},
        {"allowed_token_ids": tokens[:14]},
    ]
    ours, _ = compare(PROMPTS[:1] * len(cases), cases, acceptance=0.25)
    assert [
        c for c, new in zip(cases, tokens_of(ours), strict=True) if new == tokens
    ] == []


def test_grammars_beside_a_free_request(compare):
    from vllm.sampling_params import StructuredOutputsParams

    schema = {"type": "object", "properties": {"a": {"type": "boolean"}}}
    schema |= {"required": ["a"], "additionalProperties": False}
    grammars = [
        {"regex": "[a-z ]{60}"},
        {"json": schema, "disable_any_whitespace": True},
    ]
    params = [
        {"structured_outputs": StructuredOutputsParams(**grammar), "ignore_eos": False}
        for grammar in grammars
    ]
    ours, _ = compare(PROMPTS, [p | {"max_tokens": 80} for p in (*params, {})], 0.1)
    assert re.fullmatch("[a-z ]{60}", ours[0].outputs[0].text)
    assert json.loads(ours[1].outputs[0].text)["a"] in (True, False)


def test_logprobs_chunked_and_not(compare):
    params = {"logprobs": 3, "prompt_logprobs": 2, "temperature": 1, "seed": 1}
    for ours, theirs in zip(
        *compare(random_prompts(9, 70, seed=2), params), strict=True
    ):
        rows = ours.prompt_logprobs[1:] + ours.outputs[0].logprobs
        expected = theirs.prompt_logprobs[1:] + theirs.outputs[0].logprobs
        for row, other in zip(rows, expected, strict=True):
            values = {token: value.logprob for token, value in other.items()}
            assert {t: v.logprob for t, v in row.items()} == pytest.approx(
                values, abs=1e-3
            )


def test_adapter_and_base_requests_in_one_batch(compare, tmp_path):
    adapters = [lora_adapter(tmp_path), None]
    ours, _ = compare(PROMPTS[:1] * 2, {}, acceptance=0.25, lora_request=adapters)
    assert tokens_of(ours)[0] != tokens_of(ours)[1]


def test_a_prompt_with_no_token_ids(compare):
    torch.manual_seed(0)
    compare([{"prompt_embeds": torch.randn(9, 64)}, PROMPTS[1]], {}, acceptance=0.1)


def test_aborts_leave_nothing_behind(engine, plain):
    def abort_and_resend(llm):
        from vllm import SamplingParams

        core = llm.llm_engine
        (prompt,) = core.renderer.render_cmpl(PROMPTS[1:2])
        for attempt in range(100):
            core.add_request(
                "again", prompt, SamplingParams(temperature=0, max_tokens=99)
            )
            while not core.step():
                pass
            for _ in range(attempt % 3):
                core.step()
            core.abort_request(["again"])
        return tokens_of(generate(llm, PROMPTS, {}))

    with engine.counting() as grown:
        assert engine.run(abort_and_resend) == plain.tokens(PROMPTS, {})
    assert grown["acceptance"] > 0.4

    def step(llm):  # The worker hears of finished requests with the next step.
        llm.llm_engine.step()

    wait_for(lambda: engine.run(step) or engine.stats()["draft_kv_usage"] == 0, 10)
