"""Runs each contender in a fresh engine, on the same prompts."""

import sys
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

from tqdm import tqdm

from vllm_ssd.measure.contenders import EQUAL, OWN, Contender, Field
from vllm_ssd.measure.process import Remote
from vllm_ssd.measure.prompts import PromptSet
from vllm_ssd.measure.records import Answer, Machine
from vllm_ssd.measure.results import Run, figures

ENGINE = "vllm_ssd.measure.engine:TimedEngine"
_WARM_UP_TOKENS = 16


@dataclass
class Settings:
    model: str
    max_tokens: int
    concurrencies: list[int]
    temperatures: list[float]
    repeats: int
    together: int  # Engines that are loaded at once, and take turns.
    engine_args: dict[str, Any]
    env: dict[str, str]


class _Load(NamedTuple):
    prompt_set: int
    temperature: float
    concurrency: int


Hardware = tuple[str, ...]


class _Entrant(NamedTuple):
    remote: Remote
    machine: Machine


class Race:
    """A contender is known by its index, since ours has one label in both settings."""

    def __init__(self, field: Field, sets: list[PromptSet], settings: Settings) -> None:
        self._contenders, self._split = field
        self._sets, self._settings = sets, settings
        loads = product(range(len(sets)), settings.temperatures, settings.concurrencies)
        hardware = dict.fromkeys(h for one in self._contenders for h in one.hardware)
        self._events = list(product([_Load(*load) for load in loads], hardware))
        self._runs = {
            (index, load, hardware): self._new_run(one, load, hardware)
            for index, one in enumerate(self._contenders)
            for load, hardware in self._events
            if hardware in one.hardware and (load.temperature or not one.only_sampled)
        }
        self.runs = list(self._runs.values())
        self._plain: dict[_Load, dict[int, list[int]]] = {}
        self._engines: dict[int, _Entrant] = {}

    def run(self, save: Callable[[], None]) -> None:
        """An engine that fails is recorded, and the others go on."""
        size, indices = self._settings.together, range(len(self._contenders))
        for first in indices[::size]:
            with ExitStack() as stack:
                self._start(indices[first:][:size], stack)
                save()
                for repeat, event in product(
                    range(self._settings.repeats), self._events
                ):
                    self._repeat(repeat, *event)
                    save()
            self._engines.clear()

    def _new_run(self, contender: Contender, load: _Load, hardware: Hardware) -> Run:
        prompts, split = self._sets[load.prompt_set], self._split
        return Run(
            contender.method,
            contender.label,
            contender.config,
            load.concurrency,
            load.temperature,
            hardware=list(hardware),
            prompts=prompts.name,
            prompts_digest=prompts.digest,
            target_cores=split.target_threads if split and OWN in hardware else None,
        )

    def _start(self, indices: range, stack: ExitStack) -> None:
        """The engines load at once, but none is warmed up until all have loaded.

        Otherwise `ssd` would time its first steps on a busy machine, and back off.
        """
        loading = {}
        for index in indices:
            loading[index] = self._launch(index)
            stack.callback(loading[index].close)
        for index, remote in list(loading.items()):
            try:
                remote.wait_until_built()
            except RuntimeError as error:
                self._fail(index, error)
                del loading[index]
        for index, remote in loading.items():
            try:
                self._engines[index] = _Entrant(remote, self._warm_up(remote))
            except RuntimeError as error:
                self._fail(index, error)

    def _launch(self, index: int) -> Remote:
        contender, settings = self._contenders[index], self._settings
        number = f"[{index + 1}/{len(self._contenders)}]"
        print(f"{number} Starting {contender.label}", file=sys.stderr)
        longest = max(len(tokens) for one in self._sets for tokens in one.tokens)
        args = {
            "max_model_len": -(-(longest + settings.max_tokens) // 256) * 256,
            "max_num_seqs": max(settings.concurrencies),
        } | settings.engine_args
        return Remote(ENGINE, settings.model, contender.config, args, env=settings.env)

    def _warm_up(self, remote: Remote) -> Machine:
        settings = self._settings
        for temperature, load in product(settings.temperatures, settings.concurrencies):
            ends = {n: one[-8:] for n, one in enumerate(self._sets[0].tokens[:load])}
            list(remote.stream("answer", ends, load, _WARM_UP_TOKENS, temperature))
        (machine,) = remote.stream("machine")
        return machine

    def _share_out_cores(self, index: int, hardware: Hardware) -> None:
        """Our method does this itself, and has an engine for each setting."""
        if self._split and self._contenders[index].options is None:
            remote, machine = self._engines[index]
            (cores,) = remote.stream("keep_to", self._split, OWN in hardware)
            self._engines[index] = _Entrant(remote, machine._replace(devices=cores))

    def _repeat(self, repeat: int, load: _Load, hardware: Hardware) -> None:
        racing = [n for n in self._engines if (n, load, hardware) in self._runs]
        if not racing:
            return
        prompt_set, (_, temperature, concurrency) = self._sets[load.prompt_set], load
        prompts = dict(
            enumerate(prompt_set.tokens[: max(prompt_set.size, concurrency)])
        )
        turns = [prompts] if concurrency > 1 else [{n: p} for n, p in prompts.items()]
        answers: dict[int, list[Answer]] = {index: [] for index in racing}
        counters: dict[int, Counter] = {index: Counter() for index in racing}
        request = concurrency, self._settings.max_tokens, temperature
        title = f"  {prompt_set.name}, T={temperature:g}, {concurrency} at once"
        title += f", {' and '.join(hardware)} hardware"
        total = len(prompts) * len(racing)
        with tqdm(
            total=total, desc=f"{title}, repeat {repeat + 1}", unit="answer"
        ) as bar:
            for turn, index in product(turns, racing):
                if index not in self._engines:
                    continue
                try:
                    self._share_out_cores(index, hardware)
                    remote = self._engines[index].remote
                    for item in remote.stream("answer", turn, *request):
                        if isinstance(item, Answer):
                            answers[index].append(item)
                            bar.update()
                        else:
                            counters[index].update(item)
                except RuntimeError as error:
                    self._fail(index, error)
        length = sum(map(len, prompts.values()))
        for index in filter(self._engines.__contains__, racing):
            run, machine = (
                self._runs[index, load, hardware],
                self._engines[index].machine,
            )
            if run.speculative_config is None:
                tokens = {answer.prompt: answer.tokens for answer in answers[index]}
                self._plain.setdefault(load, tokens)
            run.device, run.devices = machine.device, machine.devices
            run.shares_gpu, plain = machine.shares_gpu, self._plain.get(load)
            if not self._split and self._contenders[index].options is not None:
                run.hardware = [EQUAL if machine.shares_gpu else OWN]
            run.repeats.append(
                figures(answers[index], counters[index], length, machine, plain)
            )

    def _fail(self, index: int, error: Exception) -> None:
        print(f"{self._contenders[index].label} failed: {error}", file=sys.stderr)
        self._engines.pop(index, None)
        for (contender, _, _), run in self._runs.items():
            if contender == index and len(run.repeats) < self._settings.repeats:
                run.error = str(error)
