"""A model drafts for itself, so only a draft that ignores the request is rejected.

Both engines have RoPE overrides, which the draft must follow too.
"""

import json
from itertools import count

import pytest
from support.engines import Engine, generate, proposer_of, ssd, tokens_of, wait_for
from support.models import random_prompts
from vllm.sampling_params import StructuredOutputsParams

pytestmark = pytest.mark.slow

K = 7
ROPE = {"rope_type": "linear", "factor": 4.0, "rope_theta": 10_000.0}
ARGS = {"hf_overrides": {"rope_parameters": ROPE}, "max_num_seqs": 17}
ARGS |= {"reasoning_parser": "test"}
ARGS["structured_outputs_config"] = {
    "backend": "xgrammar",
    "disable_any_whitespace": True,
}
START, END = 8, 10  # The parser's markers.
PROMPTS = random_prompts(5, 17, 40)
ANSWERING = [
    {"prompt_token_ids": [*p["prompt_token_ids"], START, END]} for p in PROMPTS
]
KEYS = ("the_customers_full_postal_address", "whether_the_invoice_has_been_paid")
SCHEMA = {"type": "object", "required": list(KEYS), "additionalProperties": False}
SCHEMA["properties"] = {key: {"type": "boolean"} for key in KEYS}
NO_REPEATS = {"repetition_penalty": 2}  # Filler repeats a token, and could be right.
SALTS = map(str, count())


@pytest.fixture(scope="module")
def plain(tiny):
    with Engine(tiny("qwen3"), **ARGS) as engine:
        yield engine


@pytest.fixture(scope="module")
def engine(tiny):
    with Engine(
        tiny("qwen3"),
        ssd(tiny("qwen3"), K),
        async_scheduling=True,
        per_request_spec_decode_metrics="summary",
        **ARGS,
    ) as engine:
        yield engine


def salted(prompts, salt=None):
    """With a new salt, no earlier answer can stand in for the drafter."""
    return [prompt | {"cache_salt": salt or next(SALTS)} for prompt in prompts]


def compare(engine, plain, prompts, params):
    with engine.counting() as grown:
        ours = engine.generate(salted(prompts), params)
    assert tokens_of(ours) == plain.tokens(prompts, params)
    return ours, grown


def under(**grammar):
    grammar = StructuredOutputsParams(**grammar)
    return {"structured_outputs": grammar, "max_tokens": 90, "ignore_eos": False}


@pytest.mark.parametrize("sampling", [{}, {"temperature": 1, "seed": 2}], ids=str)
def test_penalties_biases_and_bans(engine, plain, sampling):
    sampling |= {"max_tokens": 40}
    free = plain.tokens(PROMPTS, sampling)
    every = [token for tokens in free for token in tokens]
    words = plain.run(
        lambda llm: llm.get_tokenizer().batch_decode([[t] for t in every])
    )
    favoured = {"logit_bias": dict.fromkeys(range(1000, 1200), 20)}
    cases = [
        {"logit_bias": dict.fromkeys(every[::3], -100)},
        {"allowed_token_ids": list(range(1000, 1900))},
        {"bad_words": [word for word in words[::2] if word.strip().isalpha()]},
        {"stop_token_ids": every[::2], "min_tokens": 36},
        favoured | {"repetition_penalty": 1.5},
        favoured | {"frequency_penalty": 2},
        favoured | {"presence_penalty": 2},
    ]
    for case in cases:
        ours, grown = compare(engine, plain, PROMPTS, sampling | case)
        assert tokens_of(ours) != free
        assert grown["drafted_tokens"] > 70 and grown["acceptance"] >= 0.95, case


def test_rope_overrides(engine, plain):
    assert compare(engine, plain, PROMPTS, {})[1]["acceptance"] >= 0.95


def test_a_grammar_and_what_it_forces(engine, plain):
    params = under(json=SCHEMA)
    # The first grammar takes the drafter longer than a tiny model's whole answer.
    wait_for(lambda: compare(engine, plain, ANSWERING, params)[1]["hits"], 120)
    ours, grown = compare(engine, plain, ANSWERING, params)
    assert tuple(json.loads(ours[0].outputs[0].text)) == KEYS
    # A random model spells forced text in odd pieces, where the drafter tries words.
    assert grown["drafted_tokens"] > 60 and grown["acceptance"] >= 0.8


def test_a_thinking_budget_and_then_a_grammar(engine, plain):
    prompts = [{"prompt_token_ids": [*p["prompt_token_ids"], START]} for p in PROMPTS]
    params = under(regex="[a-z ]{300}") | {"thinking_token_budget": 20}
    # The drafter compiles a new grammar while the target goes on without it.
    wait_for(lambda: compare(engine, plain, prompts, params)[1]["hits"], 120)
    ours, grown = compare(engine, plain, prompts, params)
    assert [tokens.index(END) for tokens in tokens_of(ours)] == [20] * 3
    # The drafter does not know the budget, so one draft of each request is rejected.
    assert grown["accepted_tokens"] > 0.7 * sum(map(len, tokens_of(ours)))


@pytest.mark.parametrize(("given", "cap"), [(2, 2), ("3", 3), (2**64 - 1, K)])
def test_a_request_caps_its_drafts(engine, plain, given, cap):
    engine.run(lambda llm: proposer_of(llm).reset())  # Or a probe might narrow a draft.
    _, grown = compare(engine, plain, PROMPTS[:1], {"extra_args": {"ssd": given}})
    assert cap - 1 < grown["drafted_tokens"] / grown["drafts"] <= cap


def test_a_request_ends_speculation_for_itself(engine, plain):
    off = NO_REPEATS | {"extra_args": {"ssd": 0}}
    (ours,), alone = compare(engine, plain, PROMPTS[2:], off)
    assert alone["drafts"] == alone["drafter_tokens"] == alone["lookups"] == 0
    ours, both = compare(engine, plain, PROMPTS[:2], [off, {"max_tokens": 200}])
    drafted = [one.outputs[0].spec_decode_metrics.num_draft_tokens for one in ours]
    assert drafted == [0, both["drafted_tokens"]] and drafted[1] > 50


@pytest.mark.parametrize("given", [-1, "many", 1.5, [1], {"k": 1}, True, float("nan")])
def test_a_bad_cap_is_ignored(engine, plain, given):
    _, grown = compare(engine, plain, PROMPTS[:1], {"extra_args": {"ssd": given}})
    assert grown["accepted_tokens"] > 15


def test_vllms_counts_leave_filler_out(engine):
    name, params = "vllm:spec_decode_num_draft_tokens", {"extra_args": {"ssd": 2}}
    before = engine.metric(name)
    with engine.counting() as grown:
        (ours,) = engine.generate(
            salted(PROMPTS[:1]), params | NO_REPEATS | {"max_tokens": 10}
        )
    drafted = ours.outputs[0].spec_decode_metrics.num_draft_tokens
    assert drafted == engine.metric(name) - before == grown["drafted_tokens"] > 0


def test_an_answer_is_recalled_within_its_salt_until_a_reset(engine):
    def passes(salt):
        with engine.counting() as grown:
            engine.tokens(salted(random_prompts(20, seed=9), salt), {"max_tokens": 120})
        return grown["drafter_passes"]

    def overlap(llm, overlaps):
        rule = proposer_of(llm).rule
        rule.setting = rule.setting._replace(overlaps=overlaps)

    engine.tokens(PROMPTS[:1], {"max_tokens": 2})  # A first request resets the rule.
    engine.run(overlap, False)  # Or the drafter would spend its spare time on passes.
    first, again, other = passes("ours"), passes("ours"), passes("theirs")
    engine.run(lambda llm: llm.reset_prefix_cache())
    after_a_reset = passes("ours")
    engine.run(overlap, True)
    assert again < first / 2 and min(other, after_a_reset) > 0.9 * first


def beside_idle_sessions(llm):
    """Gives the requests that the drafter and the worker have, late in an answer."""
    from vllm import SamplingParams

    engine, proposer = llm.llm_engine, proposer_of(llm)
    core, params = engine.engine_core.engine_core, SamplingParams(max_tokens=3)
    names = [f"session {n}" for n in range(16)]
    for name, prompt in zip(
        names, engine.renderer.render_cmpl(PROMPTS * 6), strict=False
    ):
        request = engine.input_processor.process_inputs(
            name, prompt, params, ("generate",), resumable=True
        )
        engine.engine_core.add_request(request)
    for _ in range(8):
        core.step_fn()
    tokens = tokens_of(generate(llm, salted(PROMPTS[:1]), {"max_tokens": 60}))
    followed = [one for one in proposer.requests.values() if one.number >= 0]
    counts = len(followed), len(proposer.requests)
    core.abort_requests(names)
    return tokens, counts


def test_idle_streaming_sessions_take_nothing_from_the_drafter(engine, plain):
    tokens, (followed, known) = engine.run(beside_idle_sessions)
    assert tokens == plain.tokens(PROMPTS[:1], {"max_tokens": 60})
    assert followed <= 1 and known >= 16
