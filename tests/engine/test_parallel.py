"""More than one rank, through vLLM's own executors."""

import os

import psutil
import pytest
from support.engines import Engine, is_gone, ssd, wait_for
from support.models import random_prompts
from support.random_trees import hide_in_trees
from support.server import serve

pytestmark = pytest.mark.slow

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
        pytest.param(
            {"tensor_parallel_size": 2, "async_scheduling": True},
            marks=pytest.mark.long,
        ),
        {"tensor_parallel_size": 2, "enable_batch_sharded_sampling": True},
        pytest.param({"pipeline_parallel_size": 2}, marks=pytest.mark.long),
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


def book_twice(llm):
    from vllm_ssd.worker.ray_gpu import book_gpu

    return llm.collective_rpc(
        lambda worker: worker.rank or [book_gpu(bool), book_gpu(bool)]
    )[0]


@pytest.mark.long
def test_the_ray_executor(tiny, expected, monkeypatch):
    ray = pytest.importorskip("ray")
    args = {"tensor_parallel_size": 2, "distributed_executor_backend": "ray"}
    on_cpu = "TRITON_INTERPRET" in os.environ
    if on_cpu:  # Ray would not count GPUs that this hides.
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    cluster = ray.init(num_gpus=3 if on_cpu else None, include_dashboard=False)
    env = {"RAY_ADDRESS": cluster["gcs_address"]}
    try:
        with Engine(tiny("qwen3"), ssd(tiny("qwen3")), env, **args) as engine:
            with engine.counting() as grown:
                assert engine.tokens(PROMPTS, PARAMS) == expected
            assert grown["hits"] > 0 and grown["acceptance"] >= 0.98
            if on_cpu:  # Only a GPU's worker books one by itself.
                assert engine.run(book_twice) == ["2", None]
    finally:
        ray.shutdown()


@pytest.mark.long
@pytest.mark.parametrize("count", [2, 1], ids=["a drafter each", "one for both"])
def test_replicas_and_both_api_servers(tiny, expected, tmp_path, count):
    named = f"cpu:{max(os.sched_getaffinity(0))}"
    spec = ssd(tiny("qwen3"), options={"draft_device": named} if count == 1 else None)
    flags = "--data-parallel-size=2", "--api-server-count=2"
    with serve(tiny("qwen3"), spec, tmp_path / "log", *flags) as server:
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
        assert len(pids) == count
        server.process.terminate()
        wait_for(lambda: all(map(is_gone, pids)), 30)
