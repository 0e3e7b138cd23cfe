"""Runs one timed stage, and appends each figure to a file as soon as it is known."""

import json
import os
import sys
import time
from functools import partial
from importlib.metadata import version
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from vllm.platforms import current_platform

from benchmarks.gpu_check import kernels, serve, setting, todays_kernels
from benchmarks.gpu_check.setting import CONTEXT, DEVICE, Figures, K, wall_us
from vllm_ssd.compat.platform import replace_cuda_streams
from vllm_ssd.config.options import Options
from vllm_ssd.link.messages import Load, Sampling

_MAX_LEN = 2 * CONTEXT + 256
_ENGINE: dict[str, Any] = {"load_format": "dummy", "max_model_len": _MAX_LEN}


def drafter_pass() -> Figures:
    from vllm_ssd.drafter.model.engine import DraftEngine
    from vllm_ssd.drafter.model.model import DraftModel
    from vllm_ssd.sources.model.launch import draft_backend

    args = _ENGINE | {"model": setting.checkpoint(setting.DRAFT)}
    args |= {"max_num_batched_tokens": 512, "max_num_seqs": 16}
    args |= {"compilation_config": {"cudagraph_mode": "NONE"}}
    if setting.ON_GPU:
        args |= {"gpu_memory_utilization": 0.1, "attention_backend": draft_backend(0)}
    load = Load(args, Options(), 1, K, 1 << 30, setting.VOCAB, False)
    model = DraftModel(load, DraftEngine(load))
    assert model.mixes_rows
    model.table.put(0, 0, list(range(1, CONTEXT // setting.PAGE + 2)))
    with torch.inference_mode():
        model.warm_up()
        for nodes in (1, 32, 256):
            one_pass = partial(model.dry_run, nodes, nodes, context=CONTEXT)
            yield {f"pass_of_{nodes}_us": wall_us(one_pass)}


def look_up() -> Figures:
    """What a hit adds to a step, with the draft already in the worker's copy."""
    from vllm_ssd.compat.runner import RequestState
    from vllm_ssd.control.rule import Setting
    from vllm_ssd.link.client import DrafterClient, Request
    from vllm_ssd.sources.model.proposer import Proposer
    from vllm_ssd.sources.model.source import ModelSource
    from vllm_ssd.sources.source import Outcome, Wanted
    from vllm_ssd.trace import Trace
    from vllm_ssd.tree.copy import NODE
    from vllm_ssd.tree.keys import FIRST_KEY, key_after
    from vllm_ssd.tree.matches import Matches

    states = RequestState(1, 64, 64, K, setting.VOCAB, DEVICE)
    states.total_len.gpu.fill_(2)
    zero = torch.zeros(1, dtype=torch.int64, device=DEVICE)
    batch: Any = SimpleNamespace(
        num_reqs=1,
        num_tokens=1,
        req_ids=["0"],
        has_structured_output_reqs=False,
        has_prefill=False,
        idx_mapping=zero,
        idx_mapping_np=np.zeros(1, dtype=np.intp),
        num_draft_tokens_per_req=None,
        num_scheduled_tokens=np.ones(1),
        num_computed_prefill_tokens_np=np.ones(1),
        prefill_len_np=np.ones(1),
    )
    no_drafter: Any = SimpleNamespace(connection=None, restarts=0)
    proposer = Proposer(
        DrafterClient(no_drafter, setting.VOCAB),
        Options(),
        Setting(K, 32, False, True, 0.0, 192, 192),
        Matches(setting.VOCAB),
        Trace("target"),
    )
    source, host, device = ModelSource(states, DEVICE, proposer), [], []

    def step() -> torch.Tensor:
        return source.draft(Outcome(batch, (zero + 1).int(), zero), K, Wanted()).tokens

    chain = np.zeros(K, NODE)
    chain["key"] = [key_after(FIRST_KEY, 0, [0] + [5] * depth) for depth in range(K)]
    chain["position"], chain["choice"] = 1 + np.arange(K), 5
    chain["tokens"][:, 0], chain["chances"][:, 0] = 5, 0.9
    source._drafted.add(0)
    for _ in range(200):
        proposer.add(0, request := Request([0], Sampling(), started=True))
        request.tree.add(chain, setting.VOCAB)
        tokens, host_us, device_us = _time_behind_a_pass(step, ())
        assert tokens.tolist() == [[5] * K]
        host.append(host_us)
        device.append(device_us)
    medians = (round(float(np.median(times)), 1) for times in (host, device))
    yield dict(zip(("host_us", "added_us"), medians, strict=True))


def _time_behind_a_pass(
    function: Any, args: tuple
) -> tuple[torch.Tensor, float, float]:
    """The host's time, and how much later the device is free than without the call."""
    if setting.ON_GPU:
        before, after = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(4_000_000)  # Cycles: a pass that the host runs ahead of.
        before.record()
    began = time.perf_counter()
    result = function(*args)
    host_us = (time.perf_counter() - began) * 1e6
    if not setting.ON_GPU:
        return result, host_us, host_us
    after.record()
    after.synchronize()
    return result, host_us, before.elapsed_time(after) * 1e3


def whole_engine() -> Figures:
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    from vllm import LLM, SamplingParams

    import vllm_ssd

    spec: dict[str, Any] = {"method": "ssd", "model": setting.checkpoint(setting.DRAFT)}
    spec["draft_load_config"] = {"load_format": "dummy"}
    # K, the batch and the cache keep their defaults, so that the warm-up takes as much
    # memory as a user's does.
    llm = LLM(
        setting.checkpoint(setting.TARGET),
        speculative_config=spec,
        skip_tokenizer_init=True,
        **_ENGINE,
    )
    config = llm.llm_engine.vllm_config
    cache = config.cache_config
    yield {
        "k": config.num_speculative_tokens,
        "max_num_seqs": config.scheduler_config.max_num_seqs,
        "kv_tokens": cache.num_gpu_blocks * cache.block_size,
    }
    prompt = {"prompt_token_ids": list(range(CONTEXT))}
    for tokens in (8, 128):  # The first fills the prefix caches.
        # Greedy text from random weights repeats itself, so matches keep it drafting.
        params = SamplingParams(
            temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False
        )
        before, began = vllm_ssd.stats(llm), time.perf_counter()
        llm.generate(prompt, params, use_tqdm=False)
        seconds, after = time.perf_counter() - began, vllm_ssd.stats(llm)
    counts = (
        *("steps", "resting_steps", "lookups", "hits", "late", "timeouts"),
        *("wait_seconds", "drafted_tokens", "accepted_tokens"),
    )
    grown = {name: after[name] - before[name] for name in counts}
    assert llm.collective_rpc(_has_trees) == [True], "The target verifies chains."
    assert after["drafts"] > 0 and after["restarts"] == 0
    yield grown | {
        "step_us": round(seconds / max(1, grown["steps"]) * 1e6),
        "gpus": torch.cuda.device_count(),
        "note": "Random weights: true times, but no true acceptance or hit rate.",
    }


def _has_trees(worker: Any) -> bool:
    return worker.model_runner.rejection_sampler.trees is not None


def main(stage: str, path: str) -> None:
    if current_platform.is_cpu():
        replace_cuda_streams()
    stages = {
        "serve": serve.with_a_draft_model,
        "head": serve.with_a_head,
        "kernels": kernels.run,
        "todays_kernels": todays_kernels.run,
        "round": drafter_pass,
        "look_up": look_up,
        "engine": whole_engine,
    }
    # vLLM's answer takes no CUDA context, which would hold memory that a server wants.
    device = (
        current_platform.get_device_name() if setting.ON_GPU else "CPU, small shapes"
    )
    versions = {name: version(name) for name in ("vllm", "torch", "triton")}
    with open(path, "a") as file:
        print(json.dumps({"device": device, **versions}), file=file, flush=True)
        for figures in stages[stage]():
            print(json.dumps(figures), file=file, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
