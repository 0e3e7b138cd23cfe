"""Says where the time in a `--trace` file went, and draws a stretch of each engine."""

import argparse
import statistics
from collections import Counter, defaultdict
from itertools import pairwise
from typing import Any, NamedTuple

from vllm_ssd import trace

_SPANS = {
    "verify": ("target verifies", "#4c78a8"),
    "wait": ("target waits", "#e45756"),
    "pass": ("draft pass", "#54a24b"),
}
_MARKS = {"hit": "#2c7a2c", "late hit": "#b36b00", "miss": "#c22d2d"}


class Span(NamedTuple):
    name: str
    lane: str
    pid: int
    began: float  # Milliseconds.
    ended: float


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", help="of engines that take turns, as in bench")
    parser.add_argument("--picture", help="a file to draw in")
    parser.add_argument("--titles", nargs="+", default=[], help="one for each engine")
    parser.add_argument("--milliseconds", type=int, default=2000)
    args = parser.parse_args()
    engines = by_engine(read_spans(trace.read(args.trace)))
    for spans in engines:
        profile(spans)
    if args.picture:
        starts = [typical_start(spans, args.milliseconds) for spans in engines]
        draw(engines, starts, args.milliseconds, args.titles, args.picture)


def read_spans(events: list[dict[str, Any]]) -> list[Span]:
    began, spans = {}, []
    for event in events:
        name, pid, now = event["name"], event["pid"], event["ts"] / 1000
        if event["ph"] in "Bi":
            began[name, pid] = now
        if event["ph"] in "Ei":
            spans.append(Span(name, event["cat"], pid, began[name, pid], now))
    return sorted(spans, key=lambda span: span.began)


def by_engine(spans: list[Span]) -> list[list[Span]]:
    """A target's drafter is the one whose passes most often follow its spans."""
    followers = defaultdict[int, Counter[int]](Counter)
    for one, following in pairwise(spans):
        if (one.lane, following.lane) == ("target", "drafter"):
            followers[one.pid][following.pid] += 1
    pairs = sorted((pid, seen.most_common(1)[0][0]) for pid, seen in followers.items())
    return [[span for span in spans if span.pid in pair] for pair in pairs]


def profile(spans: list[Span]) -> None:
    """Of the rounds that end in a look-up and begin with one."""
    verifies = [span for span in spans if span.name == "verify"]
    rest = iter(span for span in spans if span.name != "verify")
    totals, hits, rounds, counted = defaultdict[str, float](float), [], 0, False
    span = next(rest, None)
    for verify, following in pairwise(verifies):
        within = []
        while span and span.began < following.began:
            within.append(span)
            span = next(rest, None)
        names = {one.name for one in within}
        steady, counted = counted, bool(names & _MARKS.keys())
        if steady and counted:
            rounds += 1
            totals["whole round"] += following.began - verify.began
            for one in (verify, *within):
                if one.name in _SPANS:
                    totals[_SPANS[one.name][0]] += one.ended - one.began
            hits += [following.began - verify.ended] * ("hit" in names)
    print(f"Milliseconds a round, over {rounds} rounds:")
    for name, total in totals.items():
        print(f"  {name:18}{total / rounds:7.1f}")
    if hits:
        print(f"A hit adds {statistics.median(hits):.2f} ms (median), with tracing.")


def typical_start(spans: list[Span], length: float) -> float:
    """Of a stretch with the usual number of look-ups, and the run's own hit rate."""

    def hit_rate(marks: list[Span]) -> float:
        return statistics.mean(mark.name != "miss" for mark in marks)

    marks = [span for span in spans if span.name in _MARKS]
    stretches = {
        start: [mark for mark in marks if 0 <= mark.began - start < length]
        for start in (first.began for first in marks)
    }
    usual, rate = statistics.median_high(map(len, stretches.values())), hit_rate(marks)
    return min(
        (start for start, own in stretches.items() if len(own) == usual),
        key=lambda start: abs(hit_rate(stretches[start]) - rate),
    )


def draw(
    engines: list[list[Span]],
    starts: list[float],
    length: float,
    titles: list[str],
    path: str,
) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 0.6 + 1.6 * len(engines)), layout="constrained")
    panels = figure.subplots(len(engines), sharex=True, squeeze=False)[:, 0]
    for axes, spans, start in zip(panels, engines, starts, strict=True):
        draw_engine(axes, spans, start, start + length)
    for axes, title in zip(panels, titles, strict=False):
        axes.set_title(title, loc="left")
    panels[-1].set_xlabel("milliseconds")
    legend = panels[0].get_legend_handles_labels()
    figure.legend(*legend, loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, dpi=110)


def draw_engine(axes: Any, spans: list[Span], start: float, end: float) -> None:
    shown = [span for span in spans if start < span.ended and span.began < end]
    for name, (label, colour) in _SPANS.items():
        if bars := [span for span in shown if span.name == name]:
            axes.broken_barh(
                [(bar.began - start, bar.ended - bar.began) for bar in bars],
                ((bars[0].lane == "target") - 0.35, 0.7),
                facecolor=colour,
                edgecolor="white",
                label=label,
            )
    for mark in spans:
        if mark.name in _MARKS and start < mark.began < end - 30:
            text = f"{mark.name}\n▼"
            axes.text(mark.began - start, 1.4, text, ha="center", c=_MARKS[mark.name])
    axes.set_yticks([0, 1], ["drafter", "target"])
    axes.set(ylim=(-0.5, 2.3), xlim=(0, end - start))
    axes.spines[["top", "right", "left"]].set_visible(False)


if __name__ == "__main__":
    main()
