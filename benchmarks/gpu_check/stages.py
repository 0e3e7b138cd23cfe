"""Runs one timed stage, and appends each figure to a file as soon as it is known."""

import json
import os
import sys
import time
from importlib.metadata import version
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from vllm.platforms import current_platform

from benchmarks.gpu_check import kernels, serve, setting
from benchmarks.gpu_check.setting import BRANCHES, CONTEXT, DEVICE, Figures, K, wall_us
from vllm_ssd.compat.platform import replace_cuda_streams
from vllm_ssd.link.messages import Load, Sampling

_MAX_LEN = 2 * CONTEXT + 256
_ENGINE: dict[str, Any] = {"load_format": "dummy", "max_model_len": _MAX_LEN}


def drafter_round() -> Figures:
    from vllm_ssd.drafter.engine import DraftEngine
    from vllm_ssd.drafter.state import Branch, Request
    from vllm_ssd.drafter.static import StaticModel
    from vllm_ssd.link.table import Outcome
    from vllm_ssd.policy.budget import Budget
    from vllm_ssd.worker.launch import draft_backend

    args = _ENGINE | {"model": setting.checkpoint(setting.DRAFT)}
    args |= {"max_num_batched_tokens": 512, "max_num_seqs": 16}
    args |= {"compilation_config": {"cudagraph_mode": "NONE"}}
    if setting.ON_GPU:
        args |= {"gpu_memory_utilization": 0.1, "attention_backend": draft_backend(0)}
    load = Load(args, {}, 1, K, BRANCHES, 1 << 30, setting.VOCAB, False, False)
    engine = DraftEngine(load)
    assert engine.has_branch_attention
    model, request = (
        StaticModel(load, engine),
        Request(0, 1, [1] * CONTEXT, Sampling(1, 0)),
    )
    request.draft, request.cached = [2] * K, CONTEXT - 1
    request.blocks = list(range(1, CONTEXT // engine.block_size + 2))
    miss = Branch(request, Outcome(1, CONTEXT - 1, 0, 3), 0, False, K, [])
    with torch.inference_mode():
        yield {"round_us": wall_us(lambda: model.predict([request], Budget(BRANCHES)))}
        yield {"answer_to_a_miss_us": wall_us(lambda: model.grow([miss]))}


def look_up() -> Figures:
    """What a hit adds to a step in each form, with the branch already in the table."""
    from vllm_ssd.compat.runner import RequestState
    from vllm_ssd.link.client import DrafterClient
    from vllm_ssd.link.table import Entry, Outcome, Table
    from vllm_ssd.options import Options
    from vllm_ssd.trace import Trace
    from vllm_ssd.worker.look_up import HostLookUp, StreamLookUp

    states = RequestState(1, 64, 64, K, setting.VOCAB, DEVICE)
    states.total_len.gpu.fill_(2)
    zero = torch.zeros(1, dtype=torch.int64, device=DEVICE)
    batch: Any = SimpleNamespace(
        num_reqs=1,
        idx_mapping=zero,
        idx_mapping_np=np.zeros(1, dtype=np.intp),
        num_draft_tokens_per_req=None,
    )
    step = batch, (zero + 1).int(), zero[None], zero, K
    for form in (HostLookUp, StreamLookUp):
        table = Table.create(1, BRANCHES, K)
        table.publish(0, 0, Outcome(1, 1, 0, 0), Entry([5] * K, True, True))
        no_drafter: Any = SimpleNamespace(table=table, connection=None, restarts=0)
        client = DrafterClient(no_drafter, Options(), setting.VOCAB, Trace("target"))
        link, host, device = form(client, states, DEVICE), [], []
        link.add(0, [0], Sampling(), b"")
        for _ in range(200):
            link.stats()  # Lets the link's thread finish.
            client.add(0, 1, [0], Sampling())  # Back to the same outcome.
            tokens, host_us, device_us = _time_behind_a_pass(link.drafts, step)
            assert tokens.tolist() == [[5] * K]
            host.append(host_us)
            device.append(device_us)
        link.close()
        medians = (round(float(np.median(times)), 1) for times in (host, device))
        yield {form.__name__: dict(zip(("host_us", "added_us"), medians, strict=True))}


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

    spec = {"method": "ssd", "model": setting.checkpoint(setting.DRAFT)}
    # With random weights little is accepted, and "auto" would stop speculating.
    steady = {"budget": BRANCHES, "fallback": "wait", "draft_threshold": 0}
    options = {"num_speculative_tokens": K, "speculator_options": steady}
    llm = LLM(
        setting.checkpoint(setting.TARGET),
        speculative_config=spec | options,
        skip_tokenizer_init=True,
        max_num_seqs=1,
        max_num_batched_tokens=CONTEXT,
        kv_cache_memory_bytes=2 << 30 if setting.ON_GPU else None,
        **_ENGINE,
    )
    prompt = {"prompt_token_ids": list(range(CONTEXT))}
    for tokens in (8, 128):  # The first fills the prefix caches.
        params = SamplingParams(
            seed=0, max_tokens=tokens, ignore_eos=True, detokenize=False
        )
        before, began = vllm_ssd.stats(llm), time.perf_counter()
        llm.generate(prompt, params, use_tqdm=False)
        seconds, after = time.perf_counter() - began, vllm_ssd.stats(llm)
    counts = ("lookups", "hits", "late", "timeouts", "wait_seconds", "accepted_tokens")
    grown = {name: after[name] - before[name] for name in counts}
    assert after["drafts"] > 0 and after["restarts"] == 0
    yield grown | {
        "step_us": round(seconds / grown["lookups"] * 1e6),
        "gpus": torch.cuda.device_count(),
        "note": "Random weights: true times, but no true acceptance or hit rate.",
    }


def main(stage: str, path: str) -> None:
    if current_platform.is_cpu():
        replace_cuda_streams()
    stages = {
        "serve": serve.run,
        "kernels": kernels.run,
        "round": drafter_round,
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
