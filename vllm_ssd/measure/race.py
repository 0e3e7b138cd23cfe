"""Runs each contender in a fresh engine, on the same prompts."""

import sys
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

from tqdm import tqdm

from vllm_ssd.compat.host import cpu_quota
from vllm_ssd.config.placement import available_cores
from vllm_ssd.measure import sweep
from vllm_ssd.measure.contenders import EQUAL, OWN, Contender, Field
from vllm_ssd.measure.process import Remote
from vllm_ssd.measure.prompts import PromptSet
from vllm_ssd.measure.records import Answer, Machine
from vllm_ssd.measure.results import Run, Turn, figures
from vllm_ssd.measure.yardstick import machine_speeds

ENGINE = "vllm_ssd.measure.engine:TimedEngine"
_WARM_UP_TOKENS = 16
_BATCHES_A_TURN = 4
_GPU_HOST_THREADS = 4  # About as many as an engine keeps busy beside a GPU.
_TIMES = ("seconds", "decode_tokens", "decode_seconds")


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
        self._field, self._split = field
        self._sets, self._settings = sets, settings
        loads = product(range(len(sets)), settings.temperatures, settings.concurrencies)
        hardware = dict.fromkeys(h for one in self._field for h in one.hardware)
        self._events = list(product([_Load(*load) for load in loads], hardware))
        self._contenders: list[Contender] = []  # Those that have been entered.
        self._runs: dict[tuple[int, _Load, Hardware], Run] = {}
        self._plain: dict[_Load, dict[int, list[int]]] = {}
        self._engines: dict[int, _Entrant] = {}
        cores = int(min(len(available_cores()), cpu_quota()))
        self._threads = max(1, cores if self._split else min(cores, _GPU_HOST_THREADS))

    @property
    def runs(self) -> list[Run]:
        return list(self._runs.values())

    def run(self, save: Callable[[], None]) -> None:
        """An engine that fails is recorded, and the others go on."""
        entering, size = self._field, self._settings.together
        while entering:
            indices = self._enter(entering)
            for first in range(0, len(indices), size):
                self._race(indices[first:][:size], save)
            entering = sweep.next_contenders(self._contenders, self.runs)

    def _enter(self, contenders: list[Contender]) -> range:
        first = len(self._contenders)
        self._contenders += contenders
        self._runs |= {
            (index, load, hardware): self._new_run(one, load, hardware)
            for index, one in enumerate(contenders, first)
            for load, hardware in self._events
            if hardware in one.hardware and (load.temperature or not one.only_sampled)
        }
        return range(first, len(self._contenders))

    def _race(self, indices: range, save: Callable[[], None]) -> None:
        with ExitStack() as stack:
            self._start(indices, stack)
            save()
            for repeat, event in product(range(self._settings.repeats), self._events):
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
        answers: dict[int, list[Answer]] = {index: [] for index in racing}
        counters: dict[int, Counter] = {index: Counter() for index in racing}
        turns: dict[int, list[Turn]] = {index: [] for index in racing}
        request = concurrency, self._settings.max_tokens, temperature
        title = f"  {prompt_set.name}, T={temperature:g}, {concurrency} at once"
        title += f", {' and '.join(hardware)} hardware, repeat {repeat + 1}"
        before = machine_speeds(self._threads)
        with tqdm(total=len(prompts) * len(racing), desc=title, unit="answer") as bar:
            for (number, turn), index in product(_turns(prompts, concurrency), racing):
                if index not in self._engines:
                    continue
                try:
                    self._share_out_cores(index, hardware)
                    stream = self._engines[index].remote.stream(
                        "answer", turn, *request
                    )
                    for item in stream:
                        if isinstance(item, Answer):
                            answers[index].append(item)
                            bar.update()
                        else:
                            counters[index].update(grown := item)
                except RuntimeError as error:
                    self._fail(index, error)
                    continue
                after = machine_speeds(self._threads)
                tokens = sum(len(one.tokens) for one in answers[index][-len(turn) :])
                times = {name: grown[name] for name in _TIMES}
                machine_speed = min(before.machine, after.machine)
                memory = (before.memory + after.memory) / 2
                turns[index].append(
                    Turn(number, tokens, **times, machine=machine_speed, memory=memory)
                )
                before = after
        length = sum(map(len, prompts.values()))
        for index in filter(self._engines.__contains__, racing):
            run, machine = (
                self._runs[index, load, hardware],
                self._engines[index].machine,
            )
            if run.speculative_config is None:
                texts = {answer.prompt: answer.tokens for answer in answers[index]}
                self._plain.setdefault(load, texts)
            run.device, run.devices = machine.device, machine.devices
            run.shares_gpu, plain = machine.shares_gpu, self._plain.get(load)
            if not self._split and self._contenders[index].options is not None:
                run.hardware = [EQUAL if machine.shares_gpu else OWN]
            run.turns += turns[index]
            run.repeats.append(
                figures(answers[index], counters[index], length, machine, plain)
            )

    def _fail(self, index: int, error: Exception) -> None:
        print(f"{self._contenders[index].label} failed: {error}", file=sys.stderr)
        had_started = self._engines.pop(index, None) is not None
        if index >= len(self._field) and not had_started:
            return  # A K with which an engine cannot start only ends the sweep.
        for (contender, _, _), run in self._runs.items():
            if contender == index and len(run.repeats) < self._settings.repeats:
                run.error = str(error)


def _turns(
    prompts: dict[int, list[int]], concurrency: int
) -> list[tuple[int, dict[int, list[int]]]]:
    """Each turn ends with a batch that drains, so under load it has several batches."""
    size = 1 if concurrency == 1 else _BATCHES_A_TURN * concurrency
    count, each = max(1, len(prompts) // size), list(prompts.items())
    return [(number, dict(each[number::count])) for number in range(count)]
