"""What `plan` needs to know of each model. Each probe lives in a `Remote`."""

import os
import statistics
import timeit
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import Any

from msgspec.structs import replace
from vllm.platforms import current_platform

from vllm_ssd.compat.host import device_seconds
from vllm_ssd.config.options import Options
from vllm_ssd.config.placement import Placement, place
from vllm_ssd.drafter.sizes import BLOCK_SIZE
from vllm_ssd.link.messages import Load, Sampling
from vllm_ssd.measure.engine import TimedEngine
from vllm_ssd.measure.records import Answer, Setting
from vllm_ssd.measure.replay import Text
from vllm_ssd.tree.grower import CHILDREN

_TIMED_PASSES = 2


class TargetProbe(TimedEngine):
    def __init__(self, model: str, spec: dict[str, Any], args: dict[str, Any]) -> None:
        from vllm.engine.arg_utils import EngineArgs

        from vllm_ssd.compat.attention import expected_obstacle
        from vllm_ssd.config import chains, heads
        from vllm_ssd.sources.model import launch
        from vllm_ssd.worker.host import describe_host

        # First, so that a pair that cannot work is refused before the target loads.
        config = EngineArgs(
            model, speculative_config=spec, **args
        ).create_engine_config()
        if config.speculative_config.ssd_head:
            raise ValueError(
                "plan is for a standalone draft model, and this pair drafts from "
                f"{heads.describe(config.speculative_config)}. bench can race that."
            )
        self._placement = Placement(gpu=0)
        if current_platform.is_cpu():
            host = describe_host(config, config.device_config.device)
            self._placement = place("auto", host)
        self._setting = Setting(
            replace(launch.load_message(config, self._placement), options=Options()),
            launch.environment(self._placement),
            self._placement,
            0 if current_platform.is_cpu() else config.parallel_config.world_size,
            not (chains.reason(config) or expected_obstacle(config)),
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
    def __init__(self, load: Load, placement: Placement) -> None:
        import torch

        from vllm_ssd.portable.cores import CoreSwitch

        if placement.cores:
            os.sched_setaffinity(0, placement.cores)
            torch.set_num_threads(placement.threads)
        self._cores = CoreSwitch()
        from vllm_ssd.drafter.model.engine import DraftEngine
        from vllm_ssd.drafter.model.model import DraftModel

        self._load, self._engine = load, DraftEngine(load)
        self._inference = torch.inference_mode()
        self._inference.__enter__()  # For the rest of the process's life.
        self._model, self._length = DraftModel(load, self._engine), 0
        blocks = -(-self._model.limits.max_len // BLOCK_SIZE)
        self._model.table.put(0, 0, list(range(1, 1 + blocks)))

    def guesses(
        self, prompt: list[int], answer: list[int], sampling: Sampling
    ) -> Iterator[Text]:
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
            tops.append(noised_topk(logits, *noise, CHILDREN, ones * SHARPNESS))
        self._length = len(text) - 1
        tokens, log_probs = (
            torch.cat(column)[len(prompt) :] for column in zip(*tops, strict=True)
        )
        yield Text(text, tokens.cpu().numpy(), log_probs.exp().double().cpu().numpy())

    def move_to(self, cores: set[int], threads: int) -> Iterator[None]:
        self._cores.use((cores, threads))
        yield None

    def times(self, rows: list[int]) -> Iterator[float]:
        """A pass over so many nodes, at the end of the last text read."""
        for count in rows:
            nodes = min(count, self._model.max_nodes)
            run = partial(self._model.dry_run, nodes, nodes, context=self._length)
            yield _median_seconds(run) * count / nodes

    def stock_times(self, rows: list[int]) -> Iterator[float]:
        """The same as stock runs it. On a GPU that is the device's time alone, since
        its host runs ahead. On a CPU it is vLLM's own backend, with no graph."""
        device = self._engine.device
        for count in rows:
            if device.type == "cpu":
                yield _median_seconds(partial(self._run_sequences, count))
            else:
                nodes = min(count, self._model.max_nodes)
                run = partial(self._model.dry_run, nodes, nodes, context=self._length)
                yield device_seconds(run, device) * count / nodes

    def _run_sequences(self, count: int) -> None:
        """Only one row gets logits, since most rows of stock's first pass need none."""
        import torch

        zeros = torch.zeros(count, dtype=torch.int64)
        table = torch.tensor(self._model.table.blocks[:1]).repeat(count, 1)
        lengths = list(range(count + 1)), [self._length + 1] * count
        inputs = zeros, zeros + self._length, zeros, table
        self._engine.logits(self._engine.run_sequences(*inputs, *lengths)[-1:]).argmax()


def _median_seconds(function: Callable[[], None]) -> float:
    return statistics.median(
        timeit.repeat(function, number=1, repeat=1 + _TIMED_PASSES)
    )
