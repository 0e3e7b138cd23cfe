"""The results as tables for a terminal."""

from collections.abc import Iterator

from rich import box
from rich.console import Console
from rich.table import Table

from vllm_ssd.advice import advise
from vllm_ssd.measure import results
from vllm_ssd.measure.contenders import HARDWARE, OWN
from vllm_ssd.measure.ratios import Judge, Ratio
from vllm_ssd.measure.results import DECODING, WITH_PROMPT, Run
from vllm_ssd.measure.saved import Results
from vllm_ssd.measure.verdicts import verdicts

_HEADINGS = (
    *("decode\ntok/s", "tok/s", "spread", "per\ndevice", "GFLOP\n/token"),
    *("TTFT ms\np50/p99", "ITL ms\np50/p99", "tokens\n/round", "hit\nrate"),
    *("target\ncores", "same as\nplain"),
)
_CORES_SLACK = 1.05  # CPU time and the clock are not read at the very same moment.
_PIPE_WIDTH = 160


def make_console() -> Console:
    """Names and errors are shown as they are, and never read as markup."""
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = _PIPE_WIDTH
    return console


def make_table(title: str, first: str, *others: str) -> Table:
    table = Table(
        title=title, title_justify="left", box=box.SIMPLE_HEAD, collapse_padding=True
    )
    table.add_column(first, overflow="fold")
    for heading in others:
        table.add_column(heading, justify="right", overflow="fold")
    return table


def show(saved: Results) -> None:
    console = make_console()
    console.print(f"{saved.title}\n")
    for case, runs in results.cases(saved.runs):
        best = results.best_of_each_method(runs)
        title = f"{case.load}, {HARDWARE[case.hardware]}"
        table = make_table(title, "* a method's best", *_HEADINGS)
        for run in runs:
            table.add_row(f"{'*' if run in best else ' '} {run.label}", *_cells(run))
        console.print(table)
        for timing in (DECODING, WITH_PROMPT):
            for ratio in Judge(runs, saved.runs).ratios(timing):
                console.print(f"{timing.name}: {_describe(ratio)}")
        for line in _estimates(best):
            console.print(line)
        console.print()
    notes = (note for run in saved.runs for note in _notes(run, saved.runs))
    for note in dict.fromkeys(notes):
        console.print(note)
    for verdict in verdicts(saved.runs):
        console.print(f"\nVerdict for {verdict}", soft_wrap=True)


def _describe(ratio: Ratio) -> str:
    name = f"stock, {ratio.baseline.label}" if ratio.baseline.is_stock else "plain"
    shares = {"device": ratio.per_device, "FLOP": ratio.per_flop}
    each = ", ".join(f"{n:.2f}x per {unit}" for unit, n in shares.items() if n)
    if ratio.was_busy:
        doubt = "but the machine was busy"
    elif ratio.interval:
        doubt = "from {:.2f}x to {:.2f}x".format(*ratio.interval)
    else:
        doubt = "in only one turn"
    if ratio.is_a_tie:
        return f"{ratio.run.label} ties {name} ({ratio.speed:.2f}x, {doubt}; {each})."
    return f"{ratio.run.label} is {ratio.speed:.2f}x {name} ({doubt}; {each})."


def _estimates(best: list[Run]) -> Iterator[str]:
    """What the engine's own log and metrics would have said."""
    for run in best:
        if speedup := run.median("estimated_speedup"):
            yield f"{run.label} estimated its own decoding at {speedup:.2f}x plain."
            if advice := advise({name: run.median(name) for name in run.repeats[0]}):
                yield advice


def _notes(run: Run, runs: list[Run]) -> Iterator[str]:
    name = run.label + " (own hardware)" * (run.hardware == [OWN])
    twins = (one for one in runs if one.label == run.label and one.repeats)
    if run.shares_gpu and all(one.shares_gpu for one in twins):
        yield f"{name} had no GPU for its drafter, so nothing overlapped."
    if any(run.values("drafter_down")):
        yield f"{name} lost its drafter for a time: it died or was too slow."
    if any(run.values("interpreted_kernels")):
        yield f"{name} ran Triton kernels in the interpreter, which is slow."
    used = max(run.values("target_cores_used"), default=0)
    if run.target_cores and used > _CORES_SLACK * run.target_cores:
        yield (
            f"{name} did not keep its target to {run.target_cores} core(s): it "
            f"used {used:.2f}, so its ratios are not fair."
        )
    if run.error:
        yield f"{name} failed: {run.error}"


def _cells(run: Run) -> list[str]:
    def cell(name: str, form: str, scale: float = 1) -> str:
        value = run.median(name)
        return "-" if value is None else format(value * scale, form)

    same = run.values("same_as_plain")
    return [
        cell("decode_tokens_per_second", ".1f"),
        cell("tokens_per_second", ".1f"),
        "-" if run.spread is None else f"{run.spread:.0%}",
        cell("tokens_per_second_per_device", ".1f"),
        cell("flops_per_token", ".1f", 1e-9),
        cell("ttft_ms_median", ".0f") + "/" + cell("ttft_ms_p99", ".0f"),
        cell("itl_ms_median", ".0f") + "/" + cell("itl_ms_p99", ".0f"),
        cell("tokens_per_round", ".2f"),
        cell("hit_rate", ".2f"),
        cell("target_cores_used", ".2f"),
        f"{min(same):.0f}/{cell('answers', '.0f')}" if same else "-",
    ]
