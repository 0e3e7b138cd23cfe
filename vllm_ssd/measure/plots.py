"""The results as one picture. It needs matplotlib, which is the `plot` extra."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from vllm_ssd.measure import results
from vllm_ssd.measure.contenders import HARDWARE
from vllm_ssd.measure.results import DECODING, Case, Run
from vllm_ssd.measure.saved import Results

Cases = list[tuple[Case, list[Run]]]
Lines = dict[tuple[str, str], list[tuple[float, float, int]]]
_COLUMNS, _PANEL_INCHES = 2, (6.5, 3.6)


def draw(path: Path, merged: list[Results]) -> None:
    from matplotlib import rc_context

    with rc_context({"text.parse_math": False}):
        make_figure(merged).savefig(path, dpi=110)


def make_figure(merged: list[Results]) -> Any:
    """A part for each pair and machine, with only the panels that it has runs for."""
    from matplotlib.figure import Figure

    methods = dict.fromkeys(run.method for one in merged for run in one.runs)
    colours = {method: f"C{n}" for n, method in enumerate(methods)}
    parts = [(one, panels) for one in merged if (panels := [*_panels(one, colours)])]
    if not parts:
        raise ValueError("No run was measured, so there is nothing to plot.")
    columns = min(_COLUMNS, max(len(panels) for _, panels in parts))
    rows = [-(-len(panels) // columns) for _, panels in parts]
    width, height = _PANEL_INCHES
    size = width * columns, height * sum(rows) + 0.6 * len(parts)
    figure = Figure(figsize=size, layout="constrained")
    areas = figure.subfigures(len(parts), squeeze=False, height_ratios=rows)[:, 0]
    for area, count, (one, panels) in zip(areas, rows, parts, strict=True):
        area.suptitle(one.title)
        for number, panel in enumerate(panels, 1):
            # The last panel takes what is left of its row.
            last = count * columns if number == len(panels) else number
            panel(area.add_subplot(count, columns, (number, last)))
    return figure


def _panels(saved: Results, colours: dict[str, str]) -> Iterator[Callable[[Any], None]]:
    groups: dict[tuple[str, str, str], Cases] = defaultdict(list)
    for case, runs in results.cases(saved.runs):
        groups[runs[0].prompts_digest, case.prompts, case.hardware].append((case, runs))
    for (_, prompts, hardware), cases in groups.items():
        where = f"{prompts}, {HARDWARE[hardware]}"
        yield partial(_speed, where, cases, colours)
        if lines := _latency_lines(cases):
            yield partial(_latency, where, lines, colours)
        if lines := _hit_rate_lines(cases):
            yield partial(_hit_rate, where, lines)


def _speed(where: str, cases: Cases, colours: dict[str, str], axes: Any) -> None:
    load = min(case.concurrency for case, _ in cases)
    shown = [run for case, runs in cases if case.concurrency == load for run in runs]
    timing = results.main_timing(shown)
    bars = axes.barh(
        range(len(shown)),
        [run.speed(timing) for run in shown],
        tick_label=[f"{run.label}, T={run.temperature:g}" for run in shown],
        color=[colours[run.method] for run in shown],
    )
    axes.bar_label(bars, fmt="%.1f", padding=2)
    axes.margins(x=0.12)
    axes.invert_yaxis()
    counted = "decoding" if timing is DECODING else "prompts included"
    axes.set(title=where, xlabel=f"tokens a second, {counted}, {load} at once")


def _latency_lines(cases: Cases) -> Lines:
    lines: Lines = defaultdict(list)
    for case, runs in cases:
        for run in results.best_of_each_method(runs):
            if (latency := run.median("ms_per_token")) is not None:
                point = run.speed(), latency, case.concurrency
                lines[run.method, f"T={case.temperature:g}"].append(point)
    return {name: points for name, points in lines.items() if len(points) > 1}


def _latency(where: str, lines: Lines, colours: dict[str, str], axes: Any) -> None:
    for (method, temperature), points in lines.items():
        speeds, latencies, _ = zip(*points, strict=True)
        style = "o-" if temperature == "T=0" else "s--"
        label = f"{method}, {temperature}"
        axes.plot(speeds, latencies, style, color=colours[method], label=label)
        for *point, load in points:
            axes.annotate(load, point, xytext=(4, 4), textcoords="offset points")
    axes.update_datalim([(0, 0)])
    axes.margins(0.12)
    axes.autoscale_view()
    axes.set(xlim=(0, None), ylim=(0, None), xlabel="tokens a second, all requests")
    axes.set(title=f"By load: {where}", ylabel="ms a token, one request")
    axes.legend()


def _hit_rate_lines(cases: Cases) -> Lines:
    lines: Lines = defaultdict(list)
    for case, runs in cases:
        for run in runs:
            options = (run.speculative_config or {}).get("speculator_options")
            budget = options.get("budget") if isinstance(options, dict) else None
            if isinstance(budget, int) and (rate := run.median("hit_rate")) is not None:
                name = run.label.replace(f" budget={budget}", "")
                load = f"T={case.temperature:g}, {case.concurrency} at once"
                lines[name, load].append((budget, rate, case.concurrency))
    return {name: sorted(points) for name, points in lines.items() if len(points) > 1}


def _hit_rate(where: str, lines: Lines, axes: Any) -> None:
    for name, points in lines.items():
        budgets, rates, _ = zip(*points, strict=True)
        axes.plot(budgets, rates, "o-", label=", ".join(name))
    axes.set(title=f"Hit rate: {where}", xlabel="budget", ylabel="hit rate")
    ticks = {point[0] for points in lines.values() for point in points}
    axes.set(ylim=(0, 1), xticks=sorted(ticks))
    axes.legend()
