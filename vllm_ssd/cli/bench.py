"""`vllm-ssd bench`: plain decoding, stock speculation and SSD, on the same prompts."""

import argparse
import os
from dataclasses import asdict
from functools import partial
from itertools import product
from typing import Any

from vllm_ssd.cli import arguments
from vllm_ssd.cli.arguments import MAX_K, whole
from vllm_ssd.config.options import MAX_BUDGET, METHOD, Options
from vllm_ssd.measure.contenders import (
    NO_CORPUS,
    Contender,
    Head,
    assign_hardware,
    head_of,
)

_METHODS = ("plain", "ngram", "suffix", "draft_model", METHOD)
_STOCK = {"method": "draft_model"}
_K, _STOCK_K = "num_speculative_tokens", [3, 5]
# What a method gets unless its --speculative-config says otherwise.
_DEFAULTS: dict[str, dict[str, Any]] = {
    # vLLM verifies K rows even when nothing matched, so a short match beats none.
    "ngram": {"prompt_lookup_min": 1, "prompt_lookup_max": 5},
    # With its memory of earlier answers, it would replay each repeat from the last.
    "suffix": {NO_CORPUS: 0},
}


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "bench", help="compare plain decoding, stock speculation and SSD"
    )
    arguments.add_pair(parser, needs_model=True)
    arguments.add_prompts(parser, several=True)

    sweep = partial(arguments.add_sweep, parser)
    parser.add_argument(
        "--methods",
        nargs="*",
        choices=_METHODS,
        default=_METHODS,
        help="(default: all)",
    )
    arguments.add_hardware(parser)
    parser.add_argument(
        "--speculative-config",
        type=arguments.json_object,
        action="append",
        default=[],
        metavar="JSON",
        help=f"one more contender, at each K unless it has {_K}; may be repeated",
    )
    sweep("-k", whole(MAX_K), [], "draft lengths (default: swept; ssd chooses its own)")
    sweep("--ssd-k", _ssd_k, [], "draft lengths for ssd, or auto, if not those of -k")
    sweep("--budget", whole(MAX_BUDGET), [], "budgets for ssd, in place of auto")
    sweep("--concurrency", whole(4096), [1], "requests at once")
    sweep("--temperature", arguments.number(0, 2), [0], "temperatures")
    parser.add_argument(
        "--repeats", type=whole(1000), default=2, metavar="N", help="(default: 2)"
    )
    parser.add_argument(
        "--together",
        type=whole(64),
        default=1,
        metavar="N",
        help="engines to load at once; they take turns, so that a machine whose speed "
        "drifts treats them alike (default: 1)",
    )
    parser.add_argument(
        "--json",
        type=arguments.output_file,
        metavar="OUT",
        help="save the results as each run ends, for vllm-ssd report",
    )
    arguments.add_plot(parser)
    arguments.add_trace(parser)
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> int:
    from vllm_ssd.measure import plots, prompts, report
    from vllm_ssd.measure.race import Race, Settings
    from vllm_ssd.measure.saved import Results

    _check_files(args)
    contenders(args)  # A bad one is refused before any model is looked for.
    sets = prompts.load_sets(
        args.prompts or [], max(args.concurrency), args.model, args.engine_args
    )
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    field = assign_hardware(_with_heads(args), args.hardware, args.engine_args)
    settings = Settings(
        args.model,
        args.max_tokens,
        list(dict.fromkeys(args.concurrency)),
        list(dict.fromkeys(map(float, args.temperature))),
        args.repeats,
        args.together,
        args.engine_args,
        arguments.start_trace(args.trace),
    )
    race = Race(field, sets, settings)
    recorded: dict[str, Any] = asdict(settings)
    recorded |= {"draft": args.draft, "prompts": sum(one.size for one in sets)}
    recorded["engine_args"].pop("hf_token", None)
    del recorded["env"]

    def save() -> None:
        if args.json:
            Results.of_this_machine(recorded, race.runs).save(args.json)

    try:
        race.run(save)
    finally:
        results = Results.of_this_machine(recorded, race.runs)
        report.show(results)
        if args.plot and any(run.repeats for run in race.runs):
            plots.draw(args.plot, [results])
    return int(any(run.error for run in race.runs))


def _with_heads(args: argparse.Namespace) -> list[Contender]:
    """The contenders, once the checkpoints have said which drafts are heads."""
    find = partial(head_of, args.model, engine_args=args.engine_args)
    head = find({"method": METHOD} | ({"model": args.draft} if args.draft else {}))
    return [
        one._replace(
            is_head=bool(one.config and one.method == METHOD and find(one.config))
        )
        for one in contenders(args, head)
    ]


def contenders(args: argparse.Namespace, head: Head | None = None) -> list[Contender]:
    """Plain decoding comes first, since the others' tokens are compared with its. If
    the draft is a `head`, that stock method takes the place of draft_model."""
    found = [Contender("plain", "plain", None)] if "plain" in args.methods else []
    configs = [{"method": method} for method in args.methods if method != "plain"]
    if head:
        configs = [{"method": head.method} if one == _STOCK else one for one in configs]
    for given in configs + args.speculative_config:
        for config in _variants(given, args, head):
            method = str(config.get("method") or config.get("model"))
            sampled = config.get("draft_sample_method") == "probabilistic"
            if method == METHOD:
                options = Options.parse(config.get("speculator_options"))
                sampled = options.verify == "ratio"
                method += " (lossy)" * (options.accept_top_k > 1)
            sampled &= any(args.temperature)
            label, defaults = _label(config, args.draft), _DEFAULTS.get(method, {})
            if not defaults.keys() & config.keys():
                config = config | defaults
            is_swept = not (args.k or _K in given or config.get("method") == METHOD)
            most = _largest_k(method, head) * is_swept
            found.append(Contender(method, label, config, sampled, sweeps_to=most))
    if not found:
        raise ValueError("Nothing to run: name --methods or a --speculative-config.")
    return list({one.label: one for one in found}.values())


def _variants(
    given: dict[str, Any], args: argparse.Namespace, head: Head | None
) -> list[dict[str, Any]]:
    method = given.get("method")
    extras: list[dict[str, Any]] = [{}]
    if not (method or given.get("model")):
        raise ValueError('A --speculative-config needs a "method" or a "model".')
    stock = head.method if head else "draft_model"
    is_stock_head = bool(head and head.depth and method == stock)
    if args.draft and method in (stock, METHOD):
        given = {"model": args.draft} | given
    if method == METHOD:
        options = given.get("speculator_options") or {}
        if not isinstance(options, dict):
            raise ValueError("speculator_options must be a JSON object.")
        Options.parse(options)
        if args.budget and "budget" not in options:
            extras = [
                {"speculator_options": options | {"budget": n}} for n in args.budget
            ]
    elif ("model" in given or is_stock_head) and "draft_sample_method" not in given:
        extras += [{"draft_sample_method": "probabilistic"}] * any(args.temperature)
    lengths = args.k or _STOCK_K
    if head and is_stock_head:
        lengths = args.k or [max(1, head.depth // 2), head.depth]
    if method == METHOD:
        lengths = args.ssd_k or args.k or [None]
    return [
        ({_K: k} if k else {}) | given | extra for k, extra in product(lengths, extras)
    ]


def _largest_k(method: str, head: Head | None) -> int:
    """A head that drafts a block cannot go past it."""
    if head and head.is_a_block and method == head.method:
        return head.depth
    return MAX_K


def _ssd_k(text: str) -> int | None:
    return None if text == "auto" else whole(MAX_K)(text)


def _label(config: dict[str, Any], draft: str | None) -> str:
    rest = config | (config.get("speculator_options") or {})
    rest.pop("speculator_options", None)
    if draft and rest.get("model") == draft and rest.get("method"):
        del rest["model"]
    words = [str(rest.pop("method", None) or rest.pop("model"))]
    words += [f"K={k}"] if (k := rest.pop(_K, None)) else []
    words += (
        [str(rest.pop("draft_sample_method"))] if "draft_sample_method" in rest else []
    )
    return " ".join(words + [f"{key}={value}" for key, value in rest.items()])


def _check_files(args: argparse.Namespace) -> None:
    given = *(args.prompts or ()), args.json, args.plot, args.trace
    paths = [path.resolve() for path in given if path]
    if len(set(paths)) < len(paths):
        raise ValueError(
            "--prompts, --json, --plot and --trace must be different files."
        )
    arguments.check_plot(args.plot)
