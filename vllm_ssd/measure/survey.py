"""Measures a pair for `plan`: one short trace, and each model's pass times."""

import statistics
import sys
from typing import Any, NamedTuple

from tqdm import tqdm

from vllm_ssd.link.messages import Sampling
from vllm_ssd.measure.forecast import Curve, Forecast
from vllm_ssd.measure.process import Remote
from vllm_ssd.measure.records import Answer, Guesses

_MAX_PROMPTS = 16
_CPU_ROWS, _GPU_ROWS = [1, 4, 8, 16, 32], [1, 8, 32, 128, 256]


class Survey(NamedTuple):
    trace: list[Guesses]
    forecast: Forecast
    target_gpus: int  # 0 on a CPU.


def survey(
    model: str,
    spec: dict[str, Any],
    engine_args: dict[str, Any],
    prompts: list[list[int]],
    max_tokens: int,
    temperature: float,
    candidates: int,
) -> Survey:
    """The models are loaded one after the other, so that one GPU is enough."""
    chosen = dict(enumerate(prompts[:: -(-len(prompts) // _MAX_PROMPTS)]))
    needed = max(map(len, chosen.values())) + max_tokens
    args = {"max_model_len": -(-needed // 256) * 256} | engine_args
    args["max_num_seqs"] = _GPU_ROWS[-1]
    print("Loading the target", file=sys.stderr)
    probe = "vllm_ssd.measure.probes:TargetProbe"
    with Remote(probe, model, spec, args) as target:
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
        timing = target.stream("times", rows, prompts[0][:2])
        times = list(tqdm(timing, "  pass times", len(rows)))
    print("Loading the draft", file=sys.stderr)
    probe = "vllm_ssd.measure.probes:DraftProbe"
    with Remote(probe, setting.load, setting.cores, env=setting.env) as draft:
        trace: list[Guesses] = []
        for text in texts:
            sampling = Sampling(temperature, text.prompt)
            trace += draft.stream(
                "guesses", chosen[text.prompt], text.tokens, sampling, candidates
            )
        draft_times = list(draft.stream("times", rows))
    forecast = Forecast(
        Curve({n: alone for n, (alone, _) in zip(rows, times, strict=True)}),
        Curve(dict(zip(rows, draft_times, strict=True))),
        min(1.0, statistics.median(alone / beside for alone, beside in times)),
    )
    return Survey(trace, forecast, setting.target_gpus)
