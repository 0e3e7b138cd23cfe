"""`vllm-ssd plan`: whether SSD will pay, from a short trace and no sweep."""

import argparse
import json
import shlex
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from itertools import product
from typing import Any, NamedTuple

from vllm_ssd.cli import arguments
from vllm_ssd.cli.arguments import MAX_K, number, whole
from vllm_ssd.config.options import MAX_BUDGET, METHOD
from vllm_ssd.measure.budget import MAX_AUTO_BUDGET, Budget, auto_budget
from vllm_ssd.measure.cost import tokens_a_round
from vllm_ssd.measure.forecast import MISS_EXPONENT, Curve, Drafting, Forecast

_GIVEN_BUDGET = 16  # The one at which --hit-rate holds.


class _Pair(NamedTuple):
    forecast: Forecast
    drafting: Callable[[int, Budget], Drafting]
    target_gpus: int  # 0 on a CPU.
    trees: Callable[[int, Budget], Drafting] | None = None  # In place of its chains.

    def ssd(self, k: int, budget: Budget) -> Drafting:
        return (self.trees or self.drafting)(k, budget)


class _Choice(NamedTuple):
    speed: float
    waits: bool
    draft_len: int
    budget: int | None  # None is auto.


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("plan", help="predict whether SSD will pay")
    arguments.add_pair(parser)
    arguments.add_prompts(parser)
    parser.add_argument("--temperature", type=number(0, 2), default=0.0, metavar="T")
    arguments.add_sweep(parser, "-k", whole(MAX_K), [2, 3, 5, 7], "draft lengths")
    parser.add_argument(
        "--shape",
        choices=("tree", "chain"),
        help="what ssd has verified (default: tree; with --acceptance, chain)",
    )
    arguments.add_sweep(
        parser, "--budget", whole(MAX_BUDGET), [4, 16], "budgets, besides auto"
    )
    arguments.add_sweep(
        parser, "--concurrency", whole(4096), [1, 2, 4, 16], "requests at once"
    )
    arguments.add_sweep(
        parser, "--replicas", whole(1024), [], "engines that share one drafter"
    )
    given = parser.add_argument_group(
        "figures that you give",
        "Given times replace the measured ones. With both and --acceptance, no model "
        "is loaded.",
    )
    times = {"type": _point, "nargs": "+", "metavar": "[ROWS:]MS"}
    given.add_argument("--target-ms", help="a pass of the target", **times)
    given.add_argument("--draft-ms", help="a pass of the draft model", **times)
    given.add_argument(
        "--acceptance", type=number(0, 1), metavar="A", help="of each draft token"
    )
    given.add_argument(
        "--hit-rate",
        type=number(0, 1),
        default=0.86,
        metavar="P",
        help=f"with --acceptance, at a budget of {_GIVEN_BUDGET} (default: 0.86)",
    )
    given.add_argument(
        "--target-gpus", type=whole(4096), metavar="N", help="those of one replica"
    )
    given.add_argument(
        "--baseline",
        type=_speed,
        nargs="+",
        default=[],
        metavar="[AT_ONCE:]TOK/S",
        help="a speed of all requests that you measured, such as with EAGLE",
    )
    arguments.add_json(parser, "the projection")
    parser.set_defaults(run=_run)


def _point(text: str) -> tuple[int, float]:
    rows, _, milliseconds = text.rpartition(":")
    return whole(1_000_000)(rows or "1"), number(0.001, 1e6)(milliseconds) / 1000


def _speed(text: str) -> tuple[int, float]:
    load, _, speed = text.rpartition(":")
    return whole(4096)(load or "1"), number(0.001, 1e7)(speed)


def _run(args: argparse.Namespace) -> None:
    from vllm_ssd.measure.report import make_console, make_table

    if args.json and args.prompts and args.json == args.prompts.resolve():
        raise ValueError("--json and --prompts must be different files.")
    pair, console = _pair(args), make_console()
    loads = sorted({*args.concurrency, *dict(args.baseline)})
    budgets = [None, *args.budget]
    grid = make_table(
        f"Projected tokens a second for ssd (hit rate), {loads[0]} at once",
        "K",
        "tokens a round",
        *(f"budget {budget or 'auto'}" for budget in budgets),
    )
    for k in args.k:
        habits = [pair.ssd(k, _budget(pair, b, loads[0])) for b in budgets]
        speeds = [loads[0] * pair.forecast.ssd(loads[0], k, one)[0] for one in habits]
        cells = [
            f"{speed:.1f} ({one.hit_rate:.2f})"
            for speed, one in zip(speeds, habits, strict=True)
        ]
        grid.add_row(str(k), f"{habits[0].tokens:.2f}", *cells)
    headings = ["plain", "stock", "ssd", "K", "budget", "a miss"]
    headings += ["spare GPU as\na replica"] * bool(pair.target_gpus)
    headings += ["baseline"] * bool(args.baseline)
    table = make_table(
        "Projected tokens a second, of all requests", "at once", *headings, "fastest"
    )
    projections = [_project(pair, args, load) for load in loads]
    for projection in projections:
        table.add_row(*_cells(projection, bool(args.baseline)))
    console.print(grid, table)
    if not all(projection["fastest"] for projection in projections):
        console.print(
            "A load with ? is past the largest pass that was timed, so its speeds are "
            "guesses. Give --target-ms and --draft-ms a ROWS:MS point that far out."
        )
    fleets = [_fleet(pair, args, loads[0], n) for n in sorted(set(args.replicas))]
    if fleets:
        console.print(_fleet_table(fleets, "GPU" if pair.target_gpus else "device"))
    forecast, best = pair.forecast, _best(pair, args, loads[0])
    console.print(
        f"A pass of one row takes the target {1000 * forecast.target(1):.1f} ms and "
        f"the draft {1000 * forecast.draft(1):.1f} ms. Prompts are not counted."
    )
    if forecast.share < 1:
        console.print(
            f"Beside the drafter, the target keeps {forecast.share:.0%} of its speed."
        )
    if any(times and len(times) == 1 for times in (args.target_ms, args.draft_ms)):
        console.print("A lone time is taken for any number of rows.")
    config = {"method": METHOD, "model": args.draft or "DRAFT"}
    config["num_speculative_tokens"] = best.draft_len
    options = {"budget": best.budget, "shape": args.shape == "chain" and "chain"}
    if options := {name: value for name, value in options.items() if value}:
        config["speculator_options"] = options
    print(f"\nThe best of ssd for {loads[0]} at once:")
    print(f"  --speculative-config {shlex.quote(json.dumps(config))}")
    arguments.save_json(
        args.json,
        {"loads": projections, "speculative_config": config}
        | ({"fleets": fleets} if fleets else {}),
    )


def _pair(args: argparse.Namespace) -> _Pair:
    if args.shape == "tree" and args.acceptance is not None:
        raise ValueError(
            "--shape tree needs a trace of --model and --draft: --acceptance says "
            "nothing of the draft's second choices."
        )
    curves = {"target": args.target_ms, "draft": args.draft_ms}
    given: dict[str, Any] = {n: Curve(dict(ms)) for n, ms in curves.items() if ms}
    if len(given) == 2 and args.acceptance is not None:
        return _Pair(Forecast(**given), partial(_assumed, args), args.target_gpus or 1)
    if not (args.model and args.draft):
        raise ValueError(
            "plan needs --model and --draft, or else --target-ms, --draft-ms and "
            "--acceptance."
        )
    from vllm_ssd.measure import prompts
    from vllm_ssd.measure.survey import survey
    from vllm_ssd.measure.table_replay import replay, replay_trees

    tokens = prompts.tokenize(prompts.load(args.prompts), args.model, args.engine_args)
    spec = {
        "method": METHOD,
        "model": args.draft,
        "num_speculative_tokens": max(args.k),
    }
    trace, forecast, gpus = survey(
        args.model,
        spec,
        args.engine_args,
        tokens,
        args.max_tokens,
        args.temperature,
        1 + max(MAX_AUTO_BUDGET, *args.budget),
    )
    if len(given) == 2:  # They are another machine's, whose drafter has its own GPU.
        given["share"], gpus = 1.0, gpus or 1
    drafting = (
        partial(replay, trace) if args.acceptance is None else partial(_assumed, args)
    )
    trees = None
    if args.acceptance is None and args.shape != "chain":
        trees = cache(partial(replay_trees, trace))
    forecast = replace(forecast, **given)
    return _Pair(forecast, cache(drafting), args.target_gpus or gpus, trees)


def _assumed(args: argparse.Namespace, draft_len: int, budget: Budget) -> Drafting:
    misses = (1 - args.hit_rate) * (budget.branches / _GIVEN_BUDGET) ** -MISS_EXPONENT
    tokens = tokens_a_round(args.acceptance, draft_len)
    return Drafting(tokens, max(0.0, 1 - misses), budget.branches)


def _budget(pair: _Pair, budget: int | None, load: int) -> Budget:
    return Budget(budget) if budget else auto_budget(load, on_cpu=not pair.target_gpus)


def _best(pair: _Pair, args: argparse.Namespace, load: int) -> _Choice:
    choices = [
        _Choice(
            *pair.forecast.ssd(load, k, pair.ssd(k, _budget(pair, budget, load))),
            k,
            budget,
        )
        for k, budget in product(args.k, [None, *args.budget])
    ]
    # A fixed budget does not follow the load, so it has to win by a margin.
    return max(choices, key=lambda one: one.speed * (0.98 if one.budget else 1))


def _project(pair: _Pair, args: argparse.Namespace, load: int) -> dict[str, Any]:
    forecast, best = pair.forecast, _best(pair, args, load)

    def stock(batch: float) -> float:
        return max(
            forecast.stock(batch, k, pair.drafting(k, Budget(1)).tokens) for k in args.k
        )

    speeds = {"plain": forecast.plain(load), "stock": stock(load), METHOD: best.speed}
    if gpus := pair.target_gpus:
        # As part of another replica, the GPU takes its share of the requests.
        batch = max(1.0, load * gpus / (gpus + 1))
        speeds["replica"] = max(forecast.plain(batch), stock(batch))
    totals = {name: load * speed for name, speed in speeds.items()}
    if baseline := dict(args.baseline).get(load):
        totals["baseline"] = baseline
    is_timed = load <= min(forecast.target.most_rows, forecast.draft.most_rows)
    return {
        "concurrency": load,
        "tokens_per_second": totals,
        "num_speculative_tokens": best.draft_len,
        "budget": best.budget or "auto",
        "a_miss_waits": best.waits,
        "fastest": max(totals, key=totals.__getitem__) if is_timed else None,
    }


def _fleet(
    pair: _Pair, args: argparse.Namespace, load: int, replicas: int
) -> dict[str, Any]:
    """The replicas with one drafter, against stock on as many devices in all."""

    def best(count: int) -> _Choice:
        forecast = replace(pair.forecast, share=1.0, replicas=count)
        return _best(pair._replace(forecast=forecast), args, load)

    choice, each = best(replicas), pair.target_gpus or 1
    speeds = _project(pair, args, load)["tokens_per_second"]
    rows = replicas * load * _budget(pair, choice.budget, load).branches
    return {
        "replicas": replicas,
        "concurrency": load,
        "tokens_per_second": load * choice.speed,
        "of_a_drafter_each": choice.speed / best(1).speed,
        "per_device": replicas * load * choice.speed / (replicas * each + 1),
        "stock_per_device": max(speeds["plain"], speeds["stock"]) / each,
        "is_timed": rows <= pair.forecast.draft.most_rows,
    }


def _fleet_table(fleets: list[dict[str, Any]], device: str) -> Any:
    from vllm_ssd.measure.report import make_table

    table = make_table(
        f"Projected tokens a second with one drafter, {fleets[0]['concurrency']} at "
        "once on each replica (? is past the timed passes)",
        *("replicas", "a replica", "of a drafter each", f"a {device}"),
        f"stock, a {device}",
    )
    for fleet in fleets:
        replicas, _, speed, kept, ours, stock, is_timed = fleet.values()
        name = str(replicas) + " ?" * (not is_timed)
        table.add_row(
            name, f"{speed:.1f}", f"{kept:.0%}", f"{ours:.1f}", f"{stock:.1f}"
        )
    return table


def _cells(projection: dict[str, Any], has_baseline: bool) -> list[str]:
    load, speeds, k, budget, waits, fastest = projection.values()
    cells = [f"{speed:.1f}" for speed in speeds.values()]
    cells += ["-"] * (has_baseline and "baseline" not in speeds)
    how = [str(k), str(budget), "waits" if waits else "goes on"]
    verdict = "a replica" if fastest == "replica" else fastest or "?"
    return [str(load), *cells[:3], *how, *cells[3:], verdict]
