"""Makes the tables of docs/benchmarks.md: `ssd` against the best stock method.

Stock's methods and K are swept on half of the prompts. The best of them then races
`ssd` in fresh engines, which take turns. Each result is kept in the folder, so a run
that is interrupted goes on where it stopped.
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import harness
from projections import show_projections

from vllm_ssd.config.options import METHOD
from vllm_ssd.measure import results, saved
from vllm_ssd.measure.contenders import EQUAL, OWN
from vllm_ssd.measure.ratios import Judge, Ratio, fastest
from vllm_ssd.measure.results import DECODING, WITH_PROMPT, Case, Run, Timing

_HEADS_TARGET = "HuggingFaceTB/SmolLM2-360M-Instruct"
# Under load, three engines with the default cache would not fit in 24 GB.
_CACHE = "--engine-args", json.dumps({"kv_cache_memory_bytes": 1 << 30})


class Suite(NamedTuple):
    """The rows that share one sweep of stock."""

    has_head: bool
    prompts: str
    each: int  # From each file.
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


SUITES = {
    "model": Suite(False, "mixed", 4, temperatures=(0, 1), hardware=(EQUAL, OWN)),
    "model-load": Suite(False, "mixed", 11, loads=(4, 16)),
    "head": Suite(True, "mixed", 4, temperatures=(0, 1)),
    "head-edits": Suite(True, "edits", 12),
    "head-load": Suite(True, "mixed", 11, loads=(16,)),
}


class Row(NamedTuple):
    suite: Suite
    case: Case
    runs: list[Run]
    ours: Run
    stock: Run

    def ratio(self, run: Run, baseline: Run, timing: Timing | None = None) -> Ratio:
        judge = Judge(self.runs, self.runs)
        return judge.ratio(run, baseline, timing or self.suite.timing)


def bench(args: argparse.Namespace, name: str, *flags: Any) -> list[Run]:
    path, unfinished = args.folder / f"{name}.json", args.folder / "unfinished.json"
    if not path.exists():
        given = *flags, "--together", 3, "--json", unfinished
        if harness.run("bench", args, *map(str, given)):
            raise SystemExit(f"An engine failed in {name}.")
        unfinished.rename(path)
    return saved.load(path).runs


def measure(given: argparse.Namespace, name: str) -> Iterator[Row]:
    suite, args = SUITES[name], argparse.Namespace(**vars(given))
    if suite.has_head:
        args.model, args.draft = _HEADS_TARGET, given.head
    args.sets, args.each = [suite.prompts], -(-suite.each // 2)
    cache = _CACHE if suite.is_loaded else ()
    swept = bench(
        *(args, f"{name}-sweep", "--methods", "draft_model", "suffix", "--repeats", 1),
        *("--temperature", *suite.temperatures, "--concurrency", *suite.loads),
        *("--hardware", *suite.hardware, *cache),
    )
    args.each = suite.each
    for case, candidates in results.cases(swept):
        best = fastest(candidates, suite.timing).stock
        assert best and best.speculative_config
        runs = bench(
            args,
            f"{name}-{case.temperature:g}-{case.concurrency}-{case.hardware}",
            *_contenders(suite, best.speculative_config),
            *("--temperature", case.temperature, "--concurrency", case.concurrency),
            *("--hardware", case.hardware, "--repeats", 1 + suite.is_loaded, *cache),
        )
        stock = next(run for run in runs if run.is_stock)
        ours = next(run for run in runs if run.method == METHOD)
        yield Row(suite, case, runs, ours, stock)


def _contenders(suite: Suite, stock: dict[str, Any]) -> list[str]:
    if "model" in stock:  # Or `bench` would try both ways to sample a draft.
        stock = {"draft_sample_method": "greedy"} | stock
    configs = [stock, {"method": METHOD}]
    if not (suite.is_loaded or suite.has_head):
        # Stock's draft model has no CPU graph, so ours is also raced without one.
        configs.append({"method": METHOD, "enforce_eager": True})
    flags = ["--methods", "plain"] if suite.is_loaded else ["--methods"]
    return flags + [f"--speculative-config={json.dumps(one)}" for one in configs]


def _setting(row: Row) -> dict[str, Any]:
    return {
        "Draft": "Head" if row.suite.has_head else "Model",
        "Prompts": row.case.prompts,
        "Requests": row.case.concurrency,
        "Temperature": f"{row.case.temperature:g}",
        "Hardware": row.case.hardware,
    }


def _speeds(row: Row) -> dict[str, Any]:
    ours, stock, timing = row.ours, row.stock, row.suite.timing
    eager = [run for run in row.runs if "enforce_eager" in run.label]
    plain = fastest(row.runs, timing).plain
    return {
        "Best stock": stock.label.partition(" suffix_decoding")[0],
        "Its tok/s": f"{stock.speed(timing):.1f}",
        "`ssd`'s": f"{ours.speed(timing):.1f}",
        "Over stock": _with_interval(row.ratio(ours, stock)),
        "With an eager draft": "".join(
            f"{row.ratio(run, stock).speed:.2f}x" for run in eager
        ),
        "Over plain": _with_interval(row.ratio(ours, plain)) if plain else "",
    }


def _causes(row: Row) -> dict[str, Any]:
    ours, stock = row.ours, row.stock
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
    if ratio.was_busy or not ratio.interval:
        return f"{ratio.speed:.2f}x (not firm)"
    return "{:.2f}x ({:.2f} to {:.2f})".format(ratio.speed, *ratio.interval)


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
