"""What to deploy at each load, from a bench's results. See docs/bench.md."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from vllm_ssd.measure import results
from vllm_ssd.measure.contenders import HARDWARE, OWN, to_paste
from vllm_ssd.measure.ratios import Judge, Ratio, fastest
from vllm_ssd.measure.results import WITH_PROMPT, Case, Run


class _Choice(NamedTuple):
    run: Run
    over: list[Ratio]  # Its speed over that of each other kind.
    hardware: str


def verdicts(runs: list[Run]) -> Iterator[str]:
    """One for each load at which two kinds of method ran, from its faster setting."""
    judge, loads = Judge(runs), defaultdict[tuple[str, Case], list[_Choice]](list)
    for case, own in results.cases(runs):
        if choice := _choose(judge, own, case.hardware):
            loads[own[0].prompts_digest, case._replace(hardware="")].append(choice)
    for (_, case), choices in loads.items():
        best = max(choices, key=lambda choice: choice.run.speed())
        yield f"{case.load}: {_describe(best)}"


def _choose(judge: Judge, runs: list[Run], hardware: str) -> _Choice | None:
    """A method must beat each simpler one to be worth deploying."""
    kinds = [run for run in fastest(runs, WITH_PROMPT) if run]
    for at, run in enumerate(kinds):
        simpler = (judge.ratio(run, other, WITH_PROMPT) for other in kinds[at + 1 :])
        if len(kinds) > 1 and all(ratio.is_a_win for ratio in simpler):
            others = [other for other in kinds if other is not run]
            over = [judge.ratio(run, other, WITH_PROMPT) for other in others]
            return _Choice(run, over, hardware)
    return None


def _describe(choice: _Choice) -> str:
    run, over, hardware = choice
    if any(ratio.was_busy for ratio in over):
        return "no verdict, since the machine was busy. Run it again when it is idle."
    if not all(ratio.interval for ratio in over):
        return "no verdict, since one turn gives no interval. Raise --repeats."
    reasons = " and ".join(
        f"ties {ratio.baseline.label}"
        if ratio.is_a_tie
        else f"is {ratio.speed:.2f}x {ratio.baseline.label}"
        for ratio in over
    )
    text = f"use {run.label}. With {HARDWARE[hardware]}, it {reasons}."
    if hardware == OWN and run.devices > over[0].baseline.devices:
        text += (
            f" Per device it is {min(r.per_device or 0 for r in over):.2f}x the best."
        )
    if any(ratio.is_a_tie for ratio in over):
        text += " More prompts or --repeats may settle a tie."
    config = run.speculative_config
    return f"{text}\n  {to_paste(config) if config else 'No --speculative-config.'}"
