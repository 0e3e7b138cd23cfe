"""The host's work in a step of the worker, and in a pass of the drafter.

Given a checkout of 83f52b5, that and this one take turns.
"""

import argparse
import json
import statistics
import sys
from contextlib import ExitStack
from pathlib import Path
from subprocess import PIPE, Popen
from typing import Any

from benchmarks.host_work.rig import Round

_ROOT, _TURNS, _ROUNDS = Path(__file__).parents[2], 5, 40


def start(parts: str, checkout: Path) -> Popen:
    command = [sys.executable, "-m", "benchmarks.host_work.probe", parts, str(checkout)]
    return Popen(command, cwd=_ROOT, stdin=PIPE, stdout=PIPE, text=True)


def in_turns(probes: list[Popen], **arguments: Any) -> list[list[Round]]:
    rounds: list[list[Round]] = [[] for _ in probes]
    for _ in range(_TURNS):
        for probe, own in zip(probes, rounds, strict=True):
            assert probe.stdout
            print(json.dumps([_ROUNDS, arguments]), file=probe.stdin, flush=True)
            own += map(Round._make, json.loads(probe.stdout.readline()))
    return rounds


def report(what: str, seconds: list[list[float]]) -> None:
    ours, *others = (1000 * statistics.median(own) for own in seconds)
    against = "".join(f", against {ms:.2f} ({ours / ms:.2f}x)" for ms in others)
    print(f"{what}: {ours:.2f} ms{against}", flush=True)


def seconds_for(rows: int, one: Round) -> float:
    """Of the drafter's whole time in a round, messages included, the share of so many
    rows."""
    nodes, seconds = map(sum, zip(*one.passes, strict=True))
    return (one.following + seconds) * rows / nodes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("released", type=Path, nargs="?", help="a checkout of 83f52b5")
    released = parser.parse_args().released
    with ExitStack() as stack:
        probes = [stack.enter_context(start("current", _ROOT))]
        if released:
            probes.append(stack.enter_context(start("released", released.resolve())))
        for requests in (1, 8, 32):
            rounds = in_turns(probes, requests=requests)
            idle = [[one.idle for one in own if one.idle] for own in rounds]
            report(f"From an outcome to the next launch, {requests} request(s)", idle)
        # With a fixed budget every pass is full.
        for requests, budget, rows in ((1, 32, 32), (64, 4, 1024)):
            rounds = in_turns(probes, requests=requests, budget=budget, fallback="skip")
            seconds = [[seconds_for(rows, one) for one in own] for own in rounds]
            report(f"The drafter, for {rows} rows over {requests} request(s)", seconds)


if __name__ == "__main__":
    main()
