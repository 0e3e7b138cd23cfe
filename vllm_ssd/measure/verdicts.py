"""What to deploy at each load, from a bench's results. See docs/bench.md."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from vllm_ssd.measure import results
from vllm_ssd.measure.contenders import HARDWARE, NO_CORPUS, OWN, to_paste
from vllm_ssd.measure.ratios import Judge, Ratio, fastest
from vllm_ssd.measure.results import WITH_PROMPT, Case, Run


class _Choice(NamedTuple):
    run: Run
    over: list[Ratio]  # Its speed over that of each other kind.
    hardware: str


def verdicts(runs: list[Run]) -> Iterator[str]:
    """One for each load at which two kinds of method ran."""
    loads = defaultdict[tuple[str, Case], dict[str, list[Run]]](dict)
    for case, own in results.cases(runs):
        loads[own[0].prompts_digest, case._replace(hardware="")][case.hardware] = own
    failed = ", ".join(dict.fromkeys(run.label for run in runs if run.error))
    for (_, case), settings in loads.items():
        judge = Judge([run for own in settings.values() for run in own], runs)
        choices = [_choose(judge, own, name) for name, own in settings.items()]
        if choices := [choice for choice in choices if choice.over]:
            equal, apart = choices[0], choices[-1]
            # A win over a baseline that was kept off some cores would mean nothing.
            is_better = judge.ratio(apart.run, equal.run, WITH_PROMPT).is_a_win
            yield f"{case.load}: {_describe(apart if is_better else equal, failed)}"


def _choose(judge: Judge, runs: list[Run], hardware: str) -> _Choice:
    """The simplest of plain, stock and `ssd` that neither of the others beats."""
    kinds = [run for run in reversed(fastest(runs, WITH_PROMPT)) if run]
    for run in kinds:
        others = (other for other in reversed(kinds) if other is not run)
        over = [judge.ratio(run, other, WITH_PROMPT) for other in others]
        if all(ratio.speed >= 1 or ratio.is_a_tie for ratio in over):
            return _Choice(run, over, hardware)
    return _Choice(runs[0], [], hardware)  # Only lossy runs were measured.


def _describe(choice: _Choice, failed: str) -> str:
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
    if failed:
        text += f" This leaves out {failed}, which failed."
    config = dict(run.speculative_config or {})
    if NO_CORPUS not in run.label:  # It was only set so that repeats are fair.
        config.pop(NO_CORPUS, None)
    return f"{text}\n  {to_paste(config) if config else 'No --speculative-config.'}"
