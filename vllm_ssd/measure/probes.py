"""What `plan` needs to know of each model. Each probe lives in a `Remote`."""

import os
import statistics
import time
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from vllm.platforms import current_platform

from vllm_ssd.link.messages import Load, Sampling
from vllm_ssd.link.table import Outcome
from vllm_ssd.measure.engine import TimedEngine
from vllm_ssd.measure.records import Answer, Guesses, Setting
from vllm_ssd.options import Options

_TIMED_PASSES = 5


class TargetProbe(TimedEngine):
    def __init__(self, model: str, spec: dict[str, Any], args: dict[str, Any]) -> None:
        from vllm.engine.arg_utils import EngineArgs

        from vllm_ssd.worker import launch
        from vllm_ssd.worker.placement import Placement, place

        # First, so that a pair that cannot work is refused before the target loads.
        config = EngineArgs(
            model, speculative_config=spec, **args
        ).create_engine_config()
        self._placement = Placement(gpu=0)
        if current_platform.is_cpu():
            host = launch.describe_host(config, config.device_config.device)
            self._placement = place("auto", host)
        self._setting = Setting(
            launch.load_message(config, Options(staged=False), self._placement),
            launch.environment(self._placement),
            self._placement.cores,
            0 if current_platform.is_cpu() else config.parallel_config.world_size,
        )
        super().__init__(model, None, args)

    def setting(self) -> Iterator[Setting]:
        yield self._setting

    def times(
        self, rows: list[int], prompt: list[int]
    ) -> Iterator[tuple[float, float]]:
        """A step of so many rows, alone and with the drafter's cores taken away."""
        from vllm_ssd.worker.cores import TargetCores

        cores = TargetCores(self._placement, self._config.parallel_config.world_size)
        for count in rows:
            cores.borrow(True)
            alone = beside = self._step_seconds(count, prompt)
            if self._placement.target_cores:
                cores.borrow(False)
                beside = self._step_seconds(count, prompt)
            elif self._placement.cores:
                beside = float("inf")  # The only core is the drafter's too.
            yield alone, beside
        cores.restore()

    def _step_seconds(self, rows: int, prompt: list[int]) -> float:
        prompts = dict.fromkeys(range(rows), prompt)
        answers = self.answer(prompts, rows, _TIMED_PASSES + 1, 0.0, ignore_eos=True)
        return statistics.median(
            after - before
            for answer in answers
            if isinstance(answer, Answer)
            for before, after in pairwise(answer.arrivals)
        )


class DraftProbe:
    def __init__(self, load: Load, cores: tuple[int, ...]) -> None:
        import torch

        if cores:
            os.sched_setaffinity(0, cores)
            torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))
        from vllm_ssd.drafter.engine import DraftEngine
        from vllm_ssd.drafter.static import make_model

        engine = DraftEngine(load)
        self._inference = torch.inference_mode()
        self._inference.__enter__()  # For the rest of the process's life.
        self._load, self._model = load, make_model(load, engine)

    def guesses(
        self, prompt: list[int], answer: list[int], sampling: Sampling, count: int
    ) -> Iterator[Guesses]:
        """What the draft makes of each token of the target's answer but the first."""
        from vllm_ssd.drafter.state import Request

        model, text = self._model, prompt + answer
        blocks = list(range(1, 2 + len(text) // model.block_size))
        request, parts = Request(0, 1, text, sampling, blocks=blocks), []
        while request.backlog:
            in_prompt = len(prompt) - request.cached
            chunk = min(
                in_prompt if in_prompt > 0 else request.backlog, model.max_tokens
            )
            if in_prompt > 0:
                model.prefill([(request, chunk)])
            else:
                parts.append(model.read(request, chunk, count))
            request.cached += chunk
        self._request = request
        columns = (
            [row for part in column for row in part]
            for column in zip(*parts, strict=True)
        )
        yield Guesses(answer[1:], *columns)

    def times(self, rows: list[int]) -> Iterator[float]:
        """A pass over so many branches, at the end of the last text read."""
        from vllm_ssd.drafter.roster import branch_blocks
        from vllm_ssd.drafter.state import Branch

        request, length = self._request, self._load.draft_len
        first = request.blocks[-1] + 1
        own = list(range(first, first + branch_blocks(self._model.block_size, length)))
        outcome = Outcome(1, max(1, request.cached - length), 0, 0)
        for count in rows:
            branches, seconds = (
                [Branch(request, outcome, 0, True, length, own)] * count,
                [],
            )
            for _ in range(2 * _TIMED_PASSES):
                began = time.perf_counter()
                passes = len(self._model.grow(branches)[0])
                seconds.append((time.perf_counter() - began) / passes)
            yield statistics.median(seconds)
