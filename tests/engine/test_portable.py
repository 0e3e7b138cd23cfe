"""Plain vLLM is the other tests' oracle, so here it meets one of its own."""

import os

import pytest
import torch
from psutil import cpu_count
from support.engines import DEFAULTS, Engine, Host, generate, tokens_of
from support.models import random_prompts

from vllm_ssd_kernels import native


@pytest.mark.parametrize("quota", [1.5, None])
def test_threads_keep_within_a_containers_quota(tiny, all_cores, quota):
    if (
        "TRITON_INTERPRET" not in os.environ
        or min(len(all_cores), cpu_count(False)) < 2
    ):
        pytest.skip("needs the portable platform and two cores")
    model = tiny("qwen3")

    def build():
        from vllm import LLM
        from vllm.utils import torch_utils

        del os.environ["OMP_NUM_THREADS"]
        os.sched_setaffinity(0, all_cores)
        torch_utils._cgroup_cpu_limit = lambda: quota
        return LLM(model, **DEFAULTS)

    with Host(build) as host:
        assert (host.run(lambda llm: torch.get_num_threads()) == 1) == bool(quota)


def test_stock_speculation_drafts_on_int8_weights(tiny):
    if "TRITON_INTERPRET" not in os.environ or not native.LANES:
        pytest.skip("needs the portable platform and AVX2")

    def products(llm):
        from vllm_ssd.portable.linear import _products

        def kinds(model):
            packed = (getattr(layer, "cpu_linear", None) for layer in model.modules())
            handles = (int(one.handle) for one in packed if hasattr(one, "handle"))
            return {type(_products[handle]).__name__ for handle in handles}

        return map(kinds, llm.llm_engine.model_executor.driver_worker.models())

    model = tiny("qwen3")
    spec = {"method": "draft_model", "model": model, "num_speculative_tokens": 2}
    with Engine(model, spec, dtype="bfloat16") as engine:
        target, draft = engine.run(lambda llm: list(products(llm)))
    assert draft == {"Int8Linear"} and target and "Int8Linear" not in target


def test_bfloat16_on_a_cpu_with_amx(tiny):
    model = tiny("qwen3")

    def build():
        from vllm import LLM

        torch.cpu._is_amx_tile_supported = lambda: True
        return LLM(model, **DEFAULTS | {"dtype": "bfloat16"})

    with Host(build) as host:
        assert len(tokens_of(host.run(generate, random_prompts(5), {}))[0]) == 32


@pytest.mark.parametrize("family", ["llama", "qwen3", "windowed"])
def test_plain_decoding_equals_transformers(tiny, family):
    from transformers import AutoModelForCausalLM

    prompts = random_prompts(1, 23, 70)
    with Engine(tiny(family), max_num_batched_tokens=32) as engine:
        generated = engine.tokens(prompts, {"max_tokens": 40})
    model = AutoModelForCausalLM.from_pretrained(tiny(family))
    for prompt, new in zip(prompts, generated, strict=True):
        tokens = torch.tensor([prompt["prompt_token_ids"] + new[:-1]])
        assert model(tokens, logits_to_keep=40).logits[0].argmax(-1).tolist() == new
