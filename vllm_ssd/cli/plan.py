"""`vllm-ssd plan`: whether SSD will pay, from a short trace and no race."""

import argparse
from typing import TYPE_CHECKING, Any

from vllm_ssd.cli import arguments
from vllm_ssd.cli.arguments import MAX_K, number, whole
from vllm_ssd.config.options import MAX_BUDGET, METHOD
from vllm_ssd.measure.contenders import EQUAL, OWN, to_paste
from vllm_ssd.measure.costs import Costs, Curve, on_gpus
from vllm_ssd.measure.formula import GIVEN_BUDGET, Formula
from vllm_ssd.measure.projection import Projection

if TYPE_CHECKING:
    from vllm_ssd.measure.survey import Survey

# What the formula tries unless it is told otherwise.
_FORMULA_LENGTHS, _FORMULA_BUDGETS = [2, 3, 5, 7], [4, 16]
_FORMULA = (
    "This is the SSD paper's formula, for chains and a drafter on its own hardware. It "
    "leaves out trees, matches in the text and the rule. To project this product, give "
    "--model and --draft, and no --acceptance."
)
_REPLAY = (
    "This is a replay of the real rule on a trace of your models, with trees and "
    "matches as the engine would have them. Take a gain of under 15% as a tie."
)


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("plan", help="predict whether SSD will pay")
    arguments.add_pair(parser)
    arguments.add_prompts(parser)
    parser.add_argument("--temperature", type=number(0, 2), default=0.0, metavar="T")
    arguments.add_sweep(
        parser,
        "-k",
        whole(MAX_K),
        [],
        "draft lengths (default: stock's are swept, and ssd has its own)",
    )
    arguments.add_hardware(parser)
    parser.add_argument(
        "--shape",
        choices=("tree", "chain"),
        help="what ssd has verified (default: tree; with --acceptance, chain)",
    )
    arguments.add_sweep(
        parser, "--budget", whole(MAX_BUDGET), [], "budgets, besides auto"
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
        "--drafter-host-ms",
        help="what our drafter adds to that pass, and stock does not",
        **times,
    )
    given.add_argument(
        "--acceptance",
        type=number(0, 1),
        metavar="A",
        help="of each draft token; the paper's formula then replaces the replay",
    )
    given.add_argument(
        "--hit-rate",
        type=number(0, 1),
        default=0.86,
        metavar="P",
        help=f"with --acceptance, at a budget of {GIVEN_BUDGET} (default: 0.86)",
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
    from vllm_ssd.measure import plan_tables
    from vllm_ssd.measure.report import make_console

    _check(args)
    is_formula, console = args.acceptance is not None, make_console()
    projections = _by_formula(args) if is_formula else _by_replay(args)
    baselines = dict(args.baseline)
    loads = sorted({*args.concurrency, *baselines})
    console.print(_FORMULA if is_formula else _REPLAY, end="\n\n")
    settings = {}
    for hardware, projection in projections.items():
        rows = settings[hardware] = [projection.at(n, baselines.get(n)) for n in loads]
        plan_tables.show_setting(console, hardware, projection, rows)
    hardware = next(iter(settings))
    config = _config(args, hardware, projections[hardware], loads[0])
    saved: dict[str, Any] = {"loads": settings[hardware], "speculative_config": config}
    saved |= {"hardware": hardware, "settings": settings, "is_formula": is_formula}
    if args.replicas:
        if OWN not in projections:
            raise ValueError("--replicas needs a core to spare for the drafter.")
        counts = sorted(set(args.replicas))
        saved["fleets"] = fleets = [projections[OWN].fleet(loads[0], n) for n in counts]
        plan_tables.show_fleets(console, projections[OWN], fleets)
    if not all(row["fastest"] for row in settings[hardware]):
        console.print(
            "A load with ? is past the largest pass that was timed, so its speeds are "
            "guesses. Give --target-ms and --draft-ms a ROWS:MS point that far out."
        )
    if any(times and len(times) == 1 for times in (args.target_ms, args.draft_ms)):
        console.print("A lone time is taken for any number of rows.")
    print(f"\nThe best of ssd for {loads[0]} at once:\n  {to_paste(config)}")
    arguments.save_json(args.json, saved)


def _check(args: argparse.Namespace) -> None:
    is_formula = args.acceptance is not None
    if args.json and args.prompts and args.json == args.prompts.resolve():
        raise ValueError("--json and --prompts must be different files.")
    if args.shape == "tree" and is_formula:
        raise ValueError(
            "--shape tree needs a trace of --model and --draft: --acceptance says "
            "nothing of the draft's second choices."
        )
    if OWN not in args.hardware and (is_formula or args.replicas):
        raise ValueError(
            "--acceptance and --replicas are for a drafter on hardware of its own, so "
            f"--hardware must include {OWN}."
        )
    if not (
        (args.model and args.draft) or (is_formula and args.target_ms and args.draft_ms)
    ):
        raise ValueError(
            "plan needs --model and --draft, or else --target-ms, --draft-ms and "
            "--acceptance."
        )


def _by_formula(args: argparse.Namespace) -> dict[str, Projection]:
    found = _costs(args, None if args.target_ms and args.draft_ms else _survey(args))
    costs = found.get(OWN) or found[EQUAL]
    if not args.drafter_host_ms:
        costs = costs._replace(drafter_host=Curve({1: 0.0}))
    lengths, budgets = args.k or _FORMULA_LENGTHS, args.budget or _FORMULA_BUDGETS
    formula = Formula(costs, args.acceptance, args.hit_rate)
    return {
        OWN: Projection(formula, lengths, lengths, [None, *budgets], costs.gpus > 0)
    }


def _by_replay(args: argparse.Namespace) -> dict[str, Projection]:
    from vllm_ssd.measure.simulation import Simulation
    from vllm_ssd.measure.sweep import LENGTHS

    found = _survey(args)
    shape = args.shape or ("tree" if found.has_trees else "chain")
    projections = {
        hardware: Projection(
            Simulation(costs, found.trace, shape, args.max_tokens),
            args.k or LENGTHS,
            args.k or [found.width],
            [None, *args.budget],
            hardware == OWN and costs.gpus > 0,
        )
        for hardware, costs in _costs(args, found).items()
        if hardware in args.hardware
    }
    if not projections:
        raise ValueError(f"The drafter has no core to spare. Use --hardware {EQUAL}.")
    return projections


def _survey(args: argparse.Namespace) -> "Survey":
    from vllm_ssd.measure import prompts
    from vllm_ssd.measure.survey import survey

    tokens = prompts.tokenize(prompts.load(args.prompts), args.model, args.engine_args)
    spec = {"method": METHOD, "model": args.draft}
    request = args.max_tokens, args.temperature
    return survey(args.model, spec, args.engine_args, tokens, *request)


def _costs(args: argparse.Namespace, found: "Survey | None") -> dict[str, Costs]:
    """What was measured, with the user's figures in its place."""
    points = {"step": args.target_ms, "drafter_host": args.drafter_host_ms}
    points |= {"draft_pass": args.draft_ms, "stock_pass": args.draft_ms}
    given: dict[str, Any] = {n: Curve(dict(ms)) for n, ms in points.items() if ms}
    settings = found.costs if found else {}
    if args.target_ms and args.draft_ms:  # They are another machine's, which has GPUs.
        gpus = max([1, *(costs.gpus for costs in settings.values())])
        settings = on_gpus(Costs(**given, gpus=gpus))
    if args.target_gpus:
        given["gpus"] = args.target_gpus
    return {name: costs._replace(**given) for name, costs in settings.items()}


def _config(
    args: argparse.Namespace, hardware: str, projection: Projection, load: int
) -> dict[str, Any]:
    best, has_gpus = projection.best(load), projection.projector.costs.gpus > 0
    options: dict[str, Any] = {"budget": best.budget} if best.budget else {}
    if args.shape == "chain":
        options["shape"] = "chain"
    if hardware == EQUAL and has_gpus:
        options["draft_device"] = "cuda:0"
    if hardware == OWN and not has_gpus:
        options["borrow_cores"] = False
    config = {"method": METHOD, "model": args.draft or "DRAFT"}
    config["num_speculative_tokens"] = best.k
    return config | ({"speculator_options": options} if options else {})
