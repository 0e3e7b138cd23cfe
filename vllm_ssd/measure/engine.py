"""An engine under a stopwatch. It lives in a `Remote`."""

import os
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import count
from typing import Any

import psutil
import torch
from vllm import LLM, SamplingParams
from vllm.platforms import current_platform
from vllm.sampling_params import RequestOutputKind

import vllm_ssd
from vllm_ssd.compat.host import cpu_quota
from vllm_ssd.config.options import METHOD
from vllm_ssd.config.placement import Placement, available_cores
from vllm_ssd.measure.records import Answer, Machine
from vllm_ssd.measure.size import flops
from vllm_ssd.worker.cores import TargetCores


class TimedEngine:
    def __init__(self, model: str, spec: dict | None, args: dict[str, Any]) -> None:
        self._cores = max(1, int(min(len(available_cores()), cpu_quota())))
        defaults = {
            "enable_prefix_caching": False,  # Each prompt is sent many times.
            "disable_log_stats": False,  # They count the drafted tokens.
            "use_tqdm_on_load": False,
        }
        self._llm = LLM(model, speculative_config=spec, **defaults | args)
        self._config = self._llm.llm_engine.vllm_config
        self._is_ssd = bool(spec and spec.get("method") == METHOD)
        self._ids = count()
        self._sent: set[tuple[int, ...]] = set()  # Since the prefix cache was empty.
        self.sampling: dict[str, Any] = {}  # Further parameters of every request.
        self._workers: list[psutil.Process] = []
        if current_platform.is_cpu():
            pids = self._llm.collective_rpc(lambda worker: os.getpid())
            self._workers = [psutil.Process(pid) for pid in pids if pid != os.getpid()]

    def machine(self) -> Iterator[Machine]:
        target, spec = self._config.model_config, self._config.speculative_config
        draft = spec and spec.draft_model_config
        shares_gpu = False
        if current_platform.is_cpu():
            device = torch.cpu.get_capabilities().get("cpu_name", "CPU") + " core"
            devices = self._cores
        else:
            device = current_platform.get_device_name()
            devices = self._config.parallel_config.world_size_across_dp
            if self._is_ssd and not spec.ssd_head:
                own = vllm_ssd.stats(self._llm)["drafter_gpus"]
                where = spec.ssd_options.draft_device
                devices, shares_gpu = (
                    devices + own,
                    not (own or where.startswith(("cpu", "tcp"))),
                )
        draft_flops = (
            flops(draft) if draft and draft is not spec.target_model_config else 0
        )
        yield Machine(device, devices, flops(target), draft_flops, shares_gpu)

    def keep_to(self, split: Placement, leave_free: bool) -> Iterator[int]:
        """Keeps a CPU target off a drafter's cores, as ours would, or gives them back.

        Gives the cores that the engine is left with.
        """
        self._llm.collective_rpc(_keep_to, args=(split, leave_free))
        yield split.target_threads if leave_free else self._cores

    def answer(
        self,
        prompts: dict[int, list[int]],  # By the seed that each is sampled with.
        concurrency: int,
        max_tokens: int,
        temperature: float,
        ignore_eos: bool = False,
    ) -> Iterator[Answer | Counter]:
        """Each answer as it ends, and then what the engine counted meanwhile."""
        engine, waiting = self._llm.llm_engine, list(prompts.items())[::-1]
        running: dict[str, tuple[float, Answer]] = {}
        grown: Any = Counter()
        self._forget_if_repeated(set(map(tuple, prompts.values())))
        before, cpu_seconds = self._counters(), self._cpu_seconds()
        began = stepped = time.perf_counter()
        while waiting or running:
            while waiting and len(running) < concurrency:
                (seed, tokens), name = waiting.pop(), str(next(self._ids))
                params = SamplingParams(
                    temperature=temperature,
                    seed=seed,
                    max_tokens=max_tokens,
                    ignore_eos=ignore_eos,
                    output_kind=RequestOutputKind.DELTA,
                    **self.sampling,
                )
                running[name] = time.perf_counter(), Answer(seed, [], [])
                prompt = {"prompt_token_ids": tokens}
                (request,) = engine.renderer.render_cmpl([prompt])
                engine.add_request(name, request, params)
            decoding = all(answer.tokens for _, answer in running.values())
            outputs = engine.step()
            earlier, stepped = stepped, time.perf_counter()
            if decoding:
                grown["decode_seconds"] += stepped - earlier
            for output in outputs:
                sent, answer = running[output.request_id]
                answer.tokens.extend(new := output.outputs[0].token_ids)
                answer.arrivals.append(stepped - sent)
                grown["decode_tokens"] += len(new) * decoding
                if output.finished:
                    yield running.pop(output.request_id)[1]
        grown["seconds"] = time.perf_counter() - began
        grown["target_cpu_seconds"] = self._cpu_seconds() - cpu_seconds
        grown.update(self._counters())
        grown.subtract(before)
        if self._is_ssd and vllm_ssd.stats(self._llm)["estimated_speedup"] is None:
            grown["guessed_estimates"] = 1
        yield grown

    def _forget_if_repeated(self, prompts: set[tuple[int, ...]]) -> None:
        """With prefix caching or `share_answers`, a repeat would replay the first."""
        if prompts & self._sent:
            self._llm.reset_prefix_cache()
            self._sent.clear()
        self._sent |= prompts

    def _cpu_seconds(self) -> float:
        """Of a CPU target: this process and vLLM's workers, but not our drafter."""
        if not current_platform.is_cpu():
            return 0.0
        workers = sum(sum(worker.cpu_times()[:2]) for worker in self._workers)
        return time.process_time() + workers

    def _counters(self) -> dict[str, float]:
        counters: dict[str, float] = defaultdict(float)
        for metric in self._llm.get_metrics():
            if metric.name == "vllm:spec_decode_num_draft_tokens":
                counters["verified_drafts"] += metric.value
        stats = vllm_ssd.stats(self._llm) if self._is_ssd else {}
        counters.update({f"ssd_{name}": n or 0 for name, n in stats.items()})
        if type(current_platform).__name__ == "PortablePlatform":
            from vllm_ssd.portable.kernels import interpreted_launches

            counters["interpreted"] = sum(interpreted_launches().values())
        return counters


def _keep_to(worker: Any, split: Placement, leave_free: bool) -> None:
    ranks = worker.parallel_config.local_world_size
    TargetCores(split, ranks).borrow(not leave_free)
