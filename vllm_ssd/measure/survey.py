"""Measures a pair for `plan`: one short trace, and each model's pass times."""

import statistics
import sys
from typing import Any, NamedTuple

from tqdm import tqdm

from vllm_ssd.link.messages import Sampling
from vllm_ssd.measure.contenders import EQUAL, OWN
from vllm_ssd.measure.costs import Costs, Curve, on_gpus
from vllm_ssd.measure.process import Remote
from vllm_ssd.measure.records import Answer, Setting
from vllm_ssd.measure.replay import Text

_MAX_PROMPTS = 16
_CPU_ROWS, _GPU_ROWS = [1, 2, 4, 8, 16, 32], [1, 8, 32, 128, 256]
_ROUNDS = 7  # Over all sizes, so that a slow moment does not bend the curve.


class Survey(NamedTuple):
    trace: list[Text]
    costs: dict[str, Costs]  # By hardware setting. The first is an engine's default.
    width: int  # The K that `ssd` would have.
    has_trees: bool


def survey(
    model: str,
    spec: dict[str, Any],
    engine_args: dict[str, Any],
    prompts: list[list[int]],
    max_tokens: int,
    temperature: float,
) -> Survey:
    """The models are loaded one after the other, so that one GPU is enough."""
    chosen = dict(enumerate(prompts[:: -(-len(prompts) // _MAX_PROMPTS)]))
    needed = max(map(len, chosen.values())) + max_tokens
    args = {"max_model_len": -(-needed // 256) * 256} | engine_args
    args["max_num_seqs"] = _GPU_ROWS[-1]
    print("Loading the target", file=sys.stderr)
    with Remote("vllm_ssd.measure.probes:TargetProbe", model, spec, args) as target:
        (setting,) = target.stream("setting")
        rows = _GPU_ROWS if setting.target_gpus else _CPU_ROWS
        items = target.stream("answer", chosen, len(chosen), max_tokens, temperature)
        answers = (item for item in items if isinstance(item, Answer))
        texts = [
            a for a in tqdm(answers, "  answers", len(chosen)) if len(a.tokens) > 1
        ]
        if not texts:
            raise ValueError(
                "No answer had a second token, so there is nothing to draft."
            )
        timing = target.stream("times", rows * _ROUNDS, prompts[0][:2])
        times = list(tqdm(timing, "  pass times", len(rows) * _ROUNDS))
        alone, beside = (_curve(rows, column) for column in zip(*times, strict=True))
    print("Loading the draft", file=sys.stderr)
    probe = "vllm_ssd.measure.probes:DraftProbe"
    with Remote(probe, setting.load, setting.placement, env=setting.env) as draft:
        trace: list[Text] = []
        for text in sorted(texts):
            sampling = Sampling(temperature, text.prompt)
            trace += draft.stream("guesses", chosen[text.prompt], text.tokens, sampling)
        passes = _curve(rows, list(draft.stream("times", rows * _ROUNDS)))
        if setting.target_gpus:
            stock = _curve(rows, list(draft.stream("stock_times", rows * _ROUNDS)))
            costs = on_gpus(Costs(alone, passes, stock, setting.target_gpus))
        else:
            costs = _on_cores(draft, setting, alone, beside, passes)
    return Survey(trace, costs, setting.load.width, setting.has_trees)


def _on_cores(
    draft: Remote, setting: Setting, alone: Curve, beside: Curve, passes: Curve
) -> dict[str, Costs]:
    """A pass that the target waits for borrows its cores, but is charged as if it did
    not. Handing them over and back takes about as long as they save."""

    def stock_on(cores: set[int], threads: int) -> Curve:
        list(draft.stream("move_to", cores, threads))
        return _curve(_CPU_ROWS, list(draft.stream("stock_times", _CPU_ROWS * _ROUNDS)))

    split = setting.placement
    threads = split.threads + split.target_threads
    stock = stock_on({*split.cores, *split.target_cores}, threads)
    costs = {EQUAL: Costs(alone, passes, stock, 0, split.threads / threads)}
    if split.target_cores:
        stock = stock_on(set(split.target_cores), split.target_threads)
        costs[OWN] = Costs(beside, passes, stock, 0)
    return costs


def _curve(rows: list[int], seconds: Any) -> Curve:
    """`seconds` has a time for each of `rows`, in each round."""
    each = [statistics.median(seconds[at :: len(rows)]) for at in range(len(rows))]
    # Larger passes are extrapolated from the last two, and noise must not make those
    # look free. Past the first few, further rows get no cheaper.
    slope = (each[-2] - each[0]) / (rows[-2] - rows[0])
    each[-1] = max(each[-1], each[-2] + slope * (rows[-1] - rows[-2]))
    return Curve(dict(zip(rows, each, strict=True)))
