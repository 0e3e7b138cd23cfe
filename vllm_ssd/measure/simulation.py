"""Projects speeds by replaying a trace of the pair. See docs/planning.md."""

from collections.abc import Sequence
from functools import cache

import numpy as np

from vllm_ssd.config.options import Options
from vllm_ssd.measure.costs import CPU_LOOK_UP, GPU_LOOK_UP, Costs
from vllm_ssd.measure.projection import Speed
from vllm_ssd.measure.replay import VOCAB, Profile, Replay, Situation, Text
from vllm_ssd.tree.matches import TAIL, Matches, tail_of

_NO_DEADLINE = 3_600_000
_LEAD_IN_STEPS = 60  # The rule has found its setting by then.
_LEAST_STEPS, _TIMES_THE_TRACE = 150, 3
_LONGEST_MATCH = 64
_GPU_NOISE, _CPU_NOISE = 0.02, 0.05
_RARE_WAITS = 0.01  # As a share of the time.


class Simulation:
    def __init__(
        self, costs: Costs, trace: Sequence[Text], shape: str, max_tokens: int
    ) -> None:
        self.costs, self._trace, self._shape = costs, trace, shape
        self._max_tokens = max_tokens
        # For each answer, how many tokens each stock method gets right from each place.
        self._runs = {
            "draft_model": list(map(_drafted_runs, trace)),
            "suffix": list(map(_matched_runs, trace)),
        }
        self.ssd = cache(self.ssd)  # type: ignore[method-assign]

    def stock(self, load: float, k: int) -> dict[str, float]:
        seconds = {
            "draft_model": self.costs.stock_round(load, k),
            "suffix": self.costs.step(load * (k + 1)),
        }
        return {
            method: _tokens_a_round(runs, k) / seconds[method]
            for method, runs in self._runs.items()
        }

    def ssd(self, load: int, k: int, budget: int | None, replicas: int) -> Speed:
        options = Options(
            budget=budget or "auto", shape=self._shape, timeout_ms=_NO_DEADLINE
        )
        longest = max(len(text.tokens) for text in self._trace)
        sizes = load, longest + 4 * k
        replay = Replay(self._profile(replicas), options, k, sizes=sizes)
        replay.enter(Situation(self._trace, load, max_tokens=self._max_tokens))
        for _ in range(_LEAD_IN_STEPS):
            replay.step()
        replay.tokens, replay.steps, replay.seconds = 0, 0, 0.0
        (counters := replay.client.counters).reset()
        enough = _TIMES_THE_TRACE * sum(len(text.probs) for text in self._trace)
        while replay.steps < _LEAST_STEPS or replay.tokens < enough:
            replay.step()
        return Speed(
            float(replay.tokens / load / replay.seconds),
            replay.tokens / load / replay.steps,
            counters.hits / max(1, counters.lookups),
            bool(counters.wait_seconds > _RARE_WAITS * replay.seconds),
            replicas * counters.drafter_tokens / max(1, counters.drafter_passes),
        )

    def _profile(self, replicas: int) -> Profile:
        costs, is_gpu = self.costs, self.costs.gpus > 0
        return Profile(
            costs.step,
            lambda rows: costs.our_pass(replicas * rows),
            GPU_LOOK_UP if is_gpu else CPU_LOOK_UP,
            costs.share,
            is_gpu,
            _GPU_NOISE if is_gpu else _CPU_NOISE,
        )


def _drafted_runs(text: Text) -> list[int]:
    truth, runs = text.tokens[text.prompt_len + 1 :], [0]
    for token, guesses in reversed(list(zip(truth, text.candidates, strict=False))):
        runs.append(runs[-1] + 1 if guesses[0] == token else 0)
    return runs[:0:-1]


def _matched_runs(text: Text) -> list[int]:
    matches, tokens, runs = Matches(VOCAB), text.tokens, []
    matches.start(0, tokens[: text.prompt_len])
    for end in range(text.prompt_len + 1, len(tokens)):
        matches.extend([0], [tokens[end - 1 : end]])
        tail = np.array([tail_of(tokens[:end][-TAIL:])])
        found = matches.find(np.zeros(1, np.int64), tail, _LONGEST_MATCH)
        truth = tokens[end:][:_LONGEST_MATCH]
        is_right = (found.tokens[0, : len(truth)] == truth) & (
            found.chances[0, : len(truth)] > 0
        )
        runs.append(int(is_right.cumprod().sum()))
    return runs


def _tokens_a_round(answers: list[list[int]], k: int) -> float:
    rounds = 0
    for runs in answers:
        place = 0
        while place < len(runs):
            place, rounds = place + min(runs[place], k) + 1, rounds + 1
    return sum(map(len, answers)) / rounds
