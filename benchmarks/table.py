"""Makes the tables of docs/benchmarks.md: `ssd` against the best stock method.

Stock's methods and K are swept on half of the prompts. The best of them then races
`ssd` in fresh engines, which take turns. Each result is kept in the folder, so a run
that is interrupted goes on where it stopped.
"""

import argparse
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import harness
import head
from projections import show_projections

from vllm_ssd.config.options import METHOD
from vllm_ssd.measure import results
from vllm_ssd.measure.contenders import EQUAL, OWN
from vllm_ssd.measure.ratios import Judge, Ratio, fastest
from vllm_ssd.measure.results import DECODING, WITH_PROMPT, Case, Run, Timing
from vllm_ssd.measure.sweep import LENGTHS
from vllm_ssd.portable import GRAPHS_SWITCH

_K = "num_speculative_tokens"
_OURS: dict[str, Any] = {"method": METHOD}
_NEAR = 0.9  # A stock method that is further behind the best one is not swept on.


class Suite(NamedTuple):
    """The rows that share one sweep of stock."""

    has_head: bool
    prompts: str
    each: int  # From each file.
    lengths: tuple[int, ...]  # Stock's sweep starts from these.
    temperatures: tuple[int, ...] = (0,)
    loads: tuple[int, ...] = (1,)
    hardware: tuple[str, ...] = (EQUAL,)

    @property
    def is_loaded(self) -> bool:
        return self.loads != (1,)

    @property
    def timing(self) -> Timing:
        """Under load, prompts share their steps with other requests' tokens."""
        return WITH_PROMPT if self.is_loaded else DECODING

    @property
    def cache_flags(self) -> tuple[str, ...]:
        """Under load, three engines with the default cache would not fit in 24 GB."""
        cache = json.dumps({"kv_cache_memory_bytes": 1 << 30})
        return ("--engine-args", cache) if self.is_loaded else ()


SUITES = {
    "model": Suite(False, "mixed", 4, (3, 5, 7), (0, 1), hardware=(EQUAL, OWN)),
    "model-load": Suite(False, "mixed", 11, (1, 2), loads=(4, 16)),
    "head": Suite(True, "mixed", 4, (2, 3), (0, 1)),
    "head-edits": Suite(True, "edits", 12, (10, 15)),
    "head-load": Suite(True, "mixed", 11, (1, 2), loads=(16,)),
}


class Row(NamedTuple):
    suite: Suite
    case: Case
    runs: list[Run]
    has_graph: bool = True

    @property
    def field(self) -> tuple[Run, Run, Run | None]:
        """Ours, stock, and plain if it was raced."""
        ours, stock, plain = fastest(self.runs, self.suite.timing)
        assert ours and stock
        return ours, stock, plain

    def ratio(self, run: Run, baseline: Run, timing: Timing | None = None) -> Ratio:
        judge = Judge(self.runs, self.runs)
        return judge.ratio(run, baseline, timing or self.suite.timing)


def measure(given: argparse.Namespace, name: str) -> Iterator[Row]:
    suite, args = SUITES[name], argparse.Namespace(**vars(given))
    if suite.has_head:
        args.model, args.draft = head.TARGET, given.head
    args.sets, args.each = [suite.prompts], suite.each
    half = argparse.Namespace(**vars(args) | {"each": -(-suite.each // 2)})
    first = harness.bench_once(
        *(args.folder / f"{name}-sweep.json", half, suite.loads),
        *("--methods", "draft_model", "suffix", "-k", *suite.lengths, "--repeats", 1),
        *("--temperature", *suite.temperatures, "--hardware", *suite.hardware),
        *suite.cache_flags,
    )
    for case, runs in results.cases(first):
        stem = f"{name}-{case.temperature:g}-{case.concurrency}-{case.hardware}"
        configs = [_config(_best_stock(half, stem, suite, case, runs)), _OURS]
        flags = "--repeats", 1 + suite.is_loaded, *suite.cache_flags
        flags += "--methods", *["plain"] * suite.is_loaded
        yield Row(suite, case, _race(args, stem, case, configs, *flags))
        if name == "model" and case.hardware == EQUAL and not case.temperature:
            # Stock's draft model has no CPU graph, so ours is also raced without one.
            with mock.patch.dict(os.environ, {GRAPHS_SWITCH: "0"}):
                runs = _race(args, f"{stem}-no-graph", case, configs, *flags)
            yield Row(suite, case, runs, has_graph=False)


def _best_stock(
    args: argparse.Namespace, stem: str, suite: Suite, case: Case, runs: list[Run]
) -> Run:
    """Races each method that is near the lead against its next K on either side, until
    all of those have been tried."""
    tried = [_config(run) for run in runs]
    while True:
        ranked = sorted(runs, key=lambda run: run.speed(suite.timing))
        least = _NEAR * ranked[-1].speed(suite.timing)
        leaders = {
            run.method: _config(run)
            for run in ranked
            if run.speed(suite.timing) > least
        }
        untried = [
            other
            for config in leaders.values()
            for other in _neighbours(config)
            if other not in tried
        ]
        if not untried:
            return ranked[-1]
        tried += untried
        runs = _race(
            *(args, f"{stem}-sweep-{len(tried)}", case, [*leaders.values(), *untried]),
            *("--methods", "--repeats", 1, *suite.cache_flags),
        )


def _neighbours(config: dict[str, Any]) -> list[dict[str, Any]]:
    place = LENGTHS.index(config[_K])
    return [config | {_K: k} for k in LENGTHS[max(place - 1, 0) : place + 2]]


def _config(run: Run) -> dict[str, Any]:
    """It names the way to sample a draft, or `bench` would try both."""
    assert run.speculative_config
    way = {"draft_sample_method": "greedy"} if "model" in run.speculative_config else {}
    return way | run.speculative_config


def _race(
    args: argparse.Namespace, stem: str, case: Case, configs: list[Any], *flags: Any
) -> list[Run]:
    return harness.bench_once(
        *(args.folder / f"{stem}.json", args, [case.concurrency], *flags),
        *("--temperature", case.temperature, "--hardware", case.hardware),
        *(f"--speculative-config={json.dumps(config)}" for config in configs),
    )


def _setting(row: Row) -> dict[str, Any]:
    model = "Model" if row.has_graph else "Model, with no CPU graph"
    return {
        "Draft": "Head" if row.suite.has_head else model,
        "Prompts": row.case.prompts,
        "Requests": row.case.concurrency,
        "Temperature": f"{row.case.temperature:g}",
        "Hardware": row.case.hardware,
    }


def _speeds(row: Row) -> dict[str, Any]:
    (ours, stock, plain), timing = row.field, row.suite.timing
    return {
        "Best stock": stock.label.partition(" suffix_decoding")[0],
        "Its tok/s": f"{stock.speed(timing):.1f}",
        "`ssd`'s": f"{ours.speed(timing):.1f}",
        "Over stock": _with_interval(row.ratio(ours, stock)),
        "Over plain": _with_interval(row.ratio(ours, plain)) if plain else "",
    }


def _causes(row: Row) -> dict[str, Any]:
    ours, stock, _ = row.field
    ratio = row.ratio(ours, stock)

    def figure(run: Run, name: str) -> str:
        return "" if (value := run.median(name)) is None else f"{value:.2f}"

    return {
        "Decoding": f"{row.ratio(ours, stock, DECODING).speed:.2f}x",
        "With the prompts": f"{row.ratio(ours, stock, WITH_PROMPT).speed:.2f}x",
        "Per core": f"{ratio.per_device:.2f}x",
        "Per FLOP": f"{ratio.per_flop:.2f}x",
        "Tokens a round: stock, `ssd`": ", ".join(
            figure(run, "tokens_per_round") for run in (stock, ours)
        ),
        "Hit rate": figure(ours, "hit_rate"),
        "Share spent waiting": figure(ours, "wait_share"),
    }


def _with_interval(ratio: Ratio) -> str:
    interval = " ({:.2f} to {:.2f})".format(*ratio.interval) if ratio.interval else ""
    return f"{ratio.speed:.2f}x{interval}{', busy' * ratio.was_busy}"


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("folder", type=Path, help="for the results")
    parser.add_argument("--head", help="a folder that `benchmarks.head` has written")
    parser.add_argument("--suites", nargs="*", choices=SUITES, default=list(SUITES))
    parser.set_defaults(max_tokens=64)
    args = parser.parse_args()
    if not args.head and any(SUITES[name].has_head for name in args.suites):
        parser.error("give --head, or only --suites that need none")
    args.folder.mkdir(parents=True, exist_ok=True)
    rows = [row for name in args.suites for row in measure(args, name)]
    for columns in (_speeds, _causes):
        harness.print_table([_setting(row) | columns(row) for row in rows])
    show_projections()


if __name__ == "__main__":
    main()
