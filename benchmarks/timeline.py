"""Says where the time in a `--trace` file went, and draws a stretch of it."""

import argparse
import statistics
from collections import defaultdict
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
    began: float  # Milliseconds.
    ended: float


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", help="of one engine")
    parser.add_argument("--picture", help="a file to draw in")
    parser.add_argument("--first", type=int, default=0, help="look-up to start at")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    spans = read_spans(trace.read(args.trace))
    profile(spans)
    if args.picture:
        marks = [s for s in spans if s.name in _MARKS][args.first :][: args.rounds + 1]
        if len(marks) < 2:
            parser.error("the trace has too few look-ups after --first")
        draw(spans, marks[0].began, marks[-1].began + 1, args.picture)


def read_spans(events: list[dict[str, Any]]) -> list[Span]:
    began, spans = {}, []
    for event in events:
        name, now = event["name"], event["ts"] / 1000
        if event["ph"] in "Bi":
            began[name] = now
        if event["ph"] in "Ei":
            spans.append(Span(name, event["cat"], began[name], now))
    return sorted(spans, key=lambda span: span.began)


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


def draw(spans: list[Span], start: float, end: float, path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 2.3), layout="constrained")
    axes = figure.subplots()
    shown = [span for span in spans if start - 0.01 <= span.began < end - 1.01]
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
        if mark.name in _MARKS and start < mark.began < end:
            text = f"{mark.name}\n▼"
            axes.text(mark.began - start, 1.4, text, ha="center", c=_MARKS[mark.name])
    axes.set_yticks([0, 1], ["drafter", "target"])
    axes.set(xlabel="milliseconds", ylim=(-0.5, 2.1), xlim=(0, 1.02 * (end - start)))
    axes.spines[["top", "right", "left"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=6, frameon=False)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    main()
