"""Engine settings and odd pairs. A draft is its own target, so it must be accepted."""

import pytest
from support.engines import (
    Engine,
    RemoteError,
    generate,
    proposer_of,
    ssd,
    tokens_of,
)
from support.models import DRAFT, VOCAB, random_prompts

from vllm_ssd.config.options import Options


def check(engine, plain, prompts, params, acceptance=0.98):
    with engine.counting() as grown:
        tokens = engine.tokens(prompts, params)
    assert tokens == plain.tokens(prompts, params)
    assert grown["drafted_tokens"] > 0 and grown["acceptance"] >= acceptance
    return tokens, grown


@pytest.fixture(scope="module")
def plain_llama(tiny):
    with Engine(tiny("llama")) as engine:
        yield engine


class TestSmallCache:
    """KV for one request; a draft with a short context; no drafts above 8 requests."""

    @pytest.fixture(scope="class")
    @staticmethod
    def engine(tiny):
        schedule = [(1, 8, 4), (9, 32, 0)]
        draft = tiny("llama", max_position_embeddings=210)
        spec = ssd(draft, num_speculative_tokens_per_batch_size=schedule)
        with Engine(
            tiny("llama"),
            spec,
            num_gpu_blocks_override=18,
            max_num_seqs=32,
            async_scheduling=True,
        ) as engine:
            yield engine

    def test_preemption(self, engine, plain_llama):
        before = engine.metric("vllm:num_preemptions")
        params = {"max_tokens": 60, "temperature": 1, "seed": 4}
        check(engine, plain_llama, random_prompts(*range(10, 26)), params)
        assert engine.metric("vllm:num_preemptions") > before

    def test_prefix_cache_hit(self, engine, plain_llama):
        prompt = random_prompts(150, seed=1)
        _, first = check(engine, plain_llama, prompt, {})
        hits = engine.metric("vllm:prefix_cache_hits")
        _, second = check(engine, plain_llama, prompt, {})
        assert engine.metric("vllm:prefix_cache_hits") > hits
        assert second["drafter_tokens"] < first["drafter_tokens"] - 60

    def test_the_drafter_reuses_a_prefix_only_within_a_salt(self, engine, plain_llama):
        (prompt,) = random_prompts(150, seed=2)

        def reads_it_whole(salt):
            salted = [prompt | {"cache_salt": salt}]
            _, grown = check(engine, plain_llama, salted, {"max_tokens": 6})
            return grown["drafter_tokens"] >= 150

        assert [reads_it_whole(salt) for salt in "aab"] == [True, False, True]
        assert engine.run(lambda llm: llm.reset_prefix_cache())
        assert [reads_it_whole(salt) for salt in "bb"] == [True, False]

    def test_200_accepted_tokens_do_not_drift(self, engine, plain_llama):
        _, grown = check(engine, plain_llama, random_prompts(3), {"max_tokens": 200})
        assert grown["accepted_tokens"] > 150

    def test_a_request_outgrows_the_draft(self, engine, plain_llama):
        assert engine.run(lambda llm: llm.model_config.max_model_len) == 256
        params = [{"max_tokens": 60}, {"max_tokens": 20}]
        # Past the draft's context, drafts come from matches in the text.
        tokens, grown = check(engine, plain_llama, random_prompts(180, 5), params, 0.3)
        assert len(tokens[0]) == 60 and grown["misses_not_followed"] > 20
        assert grown["accepted_tokens"] > 30

    def test_a_schedule_stops_drafts_under_load(self, engine, plain_llama):
        _, before = check(engine, plain_llama, random_prompts(3), {})
        crowd, params = random_prompts(*[3] * 32), {"max_tokens": 10}
        with engine.counting() as loaded:
            assert engine.tokens(crowd, params) == plain_llama.tokens(crowd, params)
        assert loaded["lookups"] == loaded["drafts"] == 0
        _, after = check(engine, plain_llama, random_prompts(3), {})
        assert min(before["accepted_tokens"], after["accepted_tokens"]) >= 20

    def test_drafts_resume_for_requests_that_ran_without(self, engine, plain_llama):
        params = [{"max_tokens": 8}] * 11 + [{"max_tokens": 100}]
        _, grown = check(engine, plain_llama, random_prompts(*[3] * 12), params)
        assert grown["accepted_tokens"] > 60

    def test_sleep_and_wake(self, engine, plain_llama):
        """A CPU worker keeps its memory, but the engine pauses and drops its cache."""
        check(engine, plain_llama, random_prompts(40), {})
        assert engine.run(lambda llm: llm.sleep(0) or llm.llm_engine.is_sleeping())
        engine.run(lambda llm: llm.wake_up())
        check(engine, plain_llama, random_prompts(40), {})


@pytest.mark.parametrize(
    ("k", "family", "target_padding", "draft_padding", "slots"),
    [
        (1, "llama", 0, 128, 1),
        (4, "qwen3", 128, 0, 4),
        pytest.param(10, "windowed", 0, 0, 4, marks=pytest.mark.long),
    ],
)
@pytest.mark.slow
def test_context_limit_padding_and_reused_slots(
    tiny, k, family, target_padding, draft_padding, slots
):
    target, draft = (tiny(family, padding=n) for n in (target_padding, draft_padding))
    args = {"max_model_len": 64, "max_num_seqs": slots, "async_scheduling": k == 4}
    with (
        Engine(target, **args) as plain,
        Engine(target, ssd(draft, k), **args) as engine,
    ):
        prompts = random_prompts(3, 8, 30, *range(64 - 2 * k - 2, 64))
        tokens, _ = check(engine, plain, prompts, {"max_tokens": 100})
        for prompt, new in zip(prompts, tokens, strict=True):
            assert len(prompt["prompt_token_ids"]) + len(new) == 64
        if target_padding:  # The draft has no row for it, so it reads another token.
            prompts[2]["prompt_token_ids"][0] = VOCAB + 100
            check(engine, plain, prompts[2:3], {}, acceptance=0.05)


@pytest.mark.long
def test_one_family_drafts_for_another(tiny, plain_llama):
    """Nothing is accepted here, so nearly every step misses, and waits."""

    def shorten_deadline(llm):
        proposer_of(llm)._options = Options(timeout_ms=0.01)

    prompts = random_prompts(5, 9)
    params = {"temperature": 1, "seed": 9, "max_tokens": 100}
    with Engine(
        tiny("llama"), ssd(tiny("qwen3"), options={"fallback": "wait"})
    ) as engine:
        tokens, grown = check(engine, plain_llama, prompts, params, acceptance=0)
        assert grown["timeouts"] == 0 and grown["acceptance"] < 0.5
        # How many drafts now arrive in time is up to the machine.
        engine.run(shorten_deadline)
        assert engine.tokens(prompts, params) == tokens
        assert engine.stats()["timeouts"] > 0


@pytest.mark.long
def test_stock_speculation_still_works_after_ssd_in_the_process(tiny, plain_llama):
    def choose(llm):
        from vllm.v1.worker.gpu import model_runner

        from vllm_ssd.compat.sampler import choose_verifier_with
        from vllm_ssd.worker.parts import verifier_class

        runner = llm.llm_engine.model_executor.driver_worker.model_runner
        choose_verifier_with(verifier_class)
        spec = runner.speculative_config
        made = model_runner.RejectionSampler(runner.sampler, spec, runner.device)
        return type(made).__name__, tokens_of(generate(llm, random_prompts(9), {}))

    spec = {
        "method": "draft_model",
        "model": tiny("llama"),
        "num_speculative_tokens": 3,
    }
    with Engine(tiny("llama"), spec) as stock:
        name, tokens = stock.run(choose)
        assert name == "RejectionSampler"
        assert tokens == plain_llama.tokens(random_prompts(9), {})
        assert stock.metric("vllm:spec_decode_num_accepted_tokens") >= 21
        with pytest.raises(RemoteError, match='not started with "method": "ssd"'):
            stock.stats()


def test_a_drafter_that_cannot_load_fails_the_start(tiny, tmp_path):
    import shutil

    draft = shutil.copytree(tiny("llama"), tmp_path / "draft")
    (draft / "model.safetensors").write_bytes(b"not weights")
    with pytest.raises(
        RemoteError, match=r"drafter failed to load .*draft: Safetensor"
    ):
        Engine(tiny("llama"), ssd(str(draft)))


@pytest.mark.gpu
def test_sleep_that_frees_the_gpu(tiny, plain_llama):
    with Engine(tiny("llama"), ssd(tiny("llama")), enable_sleep_mode=True) as engine:
        check(engine, plain_llama, random_prompts(40), {})
        engine.run(lambda llm: llm.sleep(1) or llm.wake_up())
        check(engine, plain_llama, random_prompts(40), {})


@pytest.mark.gpu
@pytest.mark.parametrize("quantised", ["target", "draft"])
def test_only_one_model_is_quantised(tiny, quantised):
    args = {
        "dtype": "bfloat16",
        "quantization": "fp8" if quantised == "target" else None,
    }
    spec = ssd(tiny("qwen3"), quantization="fp8" if quantised == "draft" else None)
    with (
        Engine(tiny("qwen3"), **args) as plain,
        Engine(tiny("qwen3"), spec, **args) as ours,
    ):
        # Few tokens, since near-ties are common in bfloat16.
        check(ours, plain, random_prompts(9), {"max_tokens": 10}, acceptance=0.1)


@pytest.mark.gpu
def test_an_image(real_draft):
    from PIL import Image

    target, draft = "HuggingFaceTB/SmolVLM-500M-Instruct", DRAFT
    text = "<|im_start|>User:<image>Describe this.<end_of_utterance>\nAssistant:"
    prompt = {"prompt": text, "multi_modal_data": {"image": Image.new("RGB", (64, 64))}}
    args = {"max_model_len": 4096, "kv_cache_memory_bytes": 1 << 30}
    with Engine(target, **args) as plain, Engine(target, ssd(draft), **args) as engine:
        check(engine, plain, [prompt], {}, acceptance=0.05)
