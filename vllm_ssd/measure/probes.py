"""What `plan` needs to know of each model. Each probe lives in a `Remote`."""

import os
import statistics
import time
from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from typing import Any

from msgspec.structs import replace
from vllm.platforms import current_platform

from vllm_ssd.config.options import Options
from vllm_ssd.drafter.sizes import BLOCK_SIZE
from vllm_ssd.link.messages import Load, Sampling
from vllm_ssd.measure.engine import TimedEngine
from vllm_ssd.measure.records import Answer, Guesses, Setting

_TIMED_PASSES = 5


class TargetProbe(TimedEngine):
    def __init__(self, model: str, spec: dict[str, Any], args: dict[str, Any]) -> None:
        from vllm.engine.arg_utils import EngineArgs

        from vllm_ssd.config.placement import Placement, place
        from vllm_ssd.sources.model import launch
        from vllm_ssd.worker.host import describe_host

        # First, so that a pair that cannot work is refused before the target loads.
        config = EngineArgs(
            model, speculative_config=spec, **args
        ).create_engine_config()
        self._placement = Placement(gpu=0)
        if current_platform.is_cpu():
            host = describe_host(config, config.device_config.device)
            self._placement = place("auto", host)
        self._setting = Setting(
            replace(launch.load_message(config, self._placement), options=Options()),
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
        from vllm_ssd.drafter.model.engine import DraftEngine
        from vllm_ssd.drafter.model.model import DraftModel

        self._load, self._engine = load, DraftEngine(load)
        self._inference = torch.inference_mode()
        self._inference.__enter__()  # For the rest of the process's life.
        self._model, self._length = DraftModel(load, self._engine), 0
        blocks = -(-self._model.limits.max_len // BLOCK_SIZE)
        self._model.table.put(0, 0, list(range(1, 1 + blocks)))

    def guesses(
        self, prompt: list[int], answer: list[int], sampling: Sampling, count: int
    ) -> Iterator[Guesses]:
        """What the draft makes of each token of the target's answer but the first."""
        import torch

        from vllm_ssd_kernels.noised_topk import SHARPNESS, noised_topk

        text, engine = prompt + answer, self._engine
        if len(text) > self._model.limits.max_len:
            raise ValueError(
                f"The drafter has no room for a text of {len(text)} tokens."
            )
        tensor, tops = partial(torch.tensor, device=engine.device), []
        table = tensor(self._model.table.blocks[:1])
        for start in range(0, len(text), engine.max_tokens):
            chunk = tensor(text[start : start + engine.max_tokens])
            at, ones = (
                start + torch.arange(len(chunk)).to(chunk),
                torch.ones_like(chunk),
            )
            lengths = [0, len(chunk)], [start + len(chunk)]
            hidden = engine.run_sequences(chunk, at, at + BLOCK_SIZE, table, *lengths)
            logits = engine.logits(hidden)[:, : self._load.vocab_size]
            noise = ones * sampling.temperature, ones * (sampling.seed or 0), at
            tops.append(noised_topk(logits, *noise, count, ones * SHARPNESS))
        self._length = len(text) - 1
        tokens, log_probs = (
            torch.cat(column)[len(prompt) :] for column in zip(*tops, strict=True)
        )
        columns = tokens[:, 0], log_probs[:, 0], tokens, log_probs
        lists = [column.tolist() for column in columns]
        yield Guesses._make((answer[1:], *lists, (*prompt, answer[0])))

    def times(self, rows: list[int]) -> Iterator[float]:
        """A pass over so many nodes, at the end of the last text read."""
        for count in rows:
            nodes, seconds = min(count, self._model.max_nodes), []
            for _ in range(2 * _TIMED_PASSES):
                began = time.perf_counter()
                self._model.dry_run(nodes, nodes, context=self._length)
                seconds.append((time.perf_counter() - began) * count / nodes)
            yield statistics.median(seconds)
