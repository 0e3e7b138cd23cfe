"""More than one rank, through vLLM's own executors."""

import os

import psutil
import pytest
from support.engines import Engine, is_gone, ssd, wait_for
from support.models import random_prompts
from support.random_trees import hide_in_trees
from support.server import serve

PROMPTS = random_prompts(5, 20, 33, 8)
PARAMS = {"temperature": 1, "seed": 3, "max_tokens": 60}


@pytest.fixture(scope="module", autouse=True)
def two_devices():
    import torch

    if "TRITON_INTERPRET" not in os.environ and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")


@pytest.fixture(scope="module")
def expected(tiny):
    with Engine(tiny("qwen3")) as plain:
        return plain.tokens(PROMPTS, PARAMS)


def drafters(family):
    return [p for p in family if p.name().startswith("VLLM::SSDDraft")]


@pytest.mark.parametrize(
    "args",
    [
        {"tensor_parallel_size": 2, "async_scheduling": True},
        {"tensor_parallel_size": 2, "enable_batch_sharded_sampling": True},
        pytest.param({"pipeline_parallel_size": 2}, marks=pytest.mark.slow),
    ],
    ids=["tensor", "sharded", "pipeline"],
)
def test_ranks_share_one_drafter(tiny, expected, args):
    with Engine(tiny("qwen3"), ssd(tiny("qwen3")), **args) as engine:
        with engine.counting() as grown:
            assert engine.tokens(PROMPTS, PARAMS) == expected
        assert grown["hits"] > 0 and grown["acceptance"] >= 0.98
        assert len(drafters(psutil.Process(engine.pid).children(recursive=True))) == 1
        if "tensor_parallel_size" in args:
            hide_in_trees(engine, PROMPTS, expected)
            with engine.counting() as grown:
                assert engine.tokens(PROMPTS, PARAMS) == expected
            assert grown["accepted_tokens"] > 80


@pytest.mark.gpu  # vLLM gives Ray no CPU workers.
def test_the_ray_executor(tiny, expected):
    pytest.importorskip("ray")
    args = {"tensor_parallel_size": 2, "distributed_executor_backend": "ray"}
    with Engine(tiny("qwen3"), ssd(tiny("qwen3")), **args) as engine:
        with engine.counting() as grown:
            assert engine.tokens(PROMPTS, PARAMS) == expected
        assert grown["hits"] > 0 and grown["acceptance"] >= 0.98


@pytest.mark.slow
def test_each_replica_has_a_drafter_and_both_api_servers_report_it(
    tiny, expected, tmp_path
):
    flags = "--data-parallel-size=2", "--api-server-count=2"
    with serve(tiny("qwen3"), ssd(tiny("qwen3")), tmp_path / "log", *flags) as server:
        for replica in "01":
            answer = server.client.completions.create(
                model=server.model,
                prompt=[prompt["prompt_token_ids"] for prompt in PROMPTS],
                extra_body={"ignore_eos": True, "return_token_ids": True},
                extra_headers={"X-data-parallel-rank": replica},
                **PARAMS,
            )
            assert [choice.token_ids for choice in answer.choices] == expected
        scrapes = [server.samples("vllm:ssd_hits_total") for _ in range(12)]
        assert all(scrape == scrapes[0] for scrape in scrapes)
        assert {s.labels["engine"] for s in scrapes[0] if s.value > 0} == {"0", "1"}
        accepted = server.total("vllm:ssd_accepted_tokens_total")
        in_line = server.total("vllm:ssd_drafted_tokens_total")
        in_line -= server.total("vllm:ssd_side_tokens_total")
        assert accepted >= 0.98 * in_line

        pids = [drafter.pid for drafter in drafters(server.family())]
        assert len(pids) == 2
        server.process.terminate()
        wait_for(lambda: all(map(is_gone, pids)), 30)
