"""`vllm-ssd doctor`: what would stop SSD here, and how to mend it."""

import argparse
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from vllm_ssd.cli import arguments
from vllm_ssd.cli.doctor import installation
from vllm_ssd.cli.doctor.deployment import Deployment
from vllm_ssd.cli.doctor.finding import FAIL, SKIP, Finding
from vllm_ssd.measure.errors import explain


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("doctor", help="check the installation and a pair")
    arguments.add_pair(parser)
    parser.add_argument(
        "--speculative-config",
        type=arguments.json_object,
        default={},
        metavar="JSON",
        help="the one that you serve with, be it for ssd or for a stock method",
    )
    parser.add_argument(
        "--config", type=Path, metavar="YAML", help="that of `vllm serve --config`"
    )
    arguments.add_json(parser, "the findings")
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> int:
    has_target = bool(args.model or args.config)
    if not has_target and (args.draft or args.speculative_config or args.engine_args):
        raise ValueError("Name the target too, with --model or --config.")
    if args.json and args.config and args.json == args.config.resolve():
        raise ValueError("--json and --config must be different files.")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    failed, findings = False, []
    for name, check in _checks(args, has_target):
        try:
            verdict, text = (
                (SKIP, "Mend the failure above first.") if failed else check()
            )
        except Exception as error:
            verdict, text = FAIL, explain(error)
        failed |= verdict == FAIL
        print(f"{verdict:5}{name:11}{text}", flush=True)
        findings.append({"check": name, "verdict": verdict.lower(), "text": text})
    arguments.save_json(args.json, {"findings": findings})
    if not has_target:
        print("Give --model to check a target, and what would draft for it.")
    return int(failed)


def _checks(
    args: argparse.Namespace, has_target: bool
) -> Iterator[tuple[str, Callable[[], Finding]]]:
    yield from installation.CHECKS.items()
    if has_target:
        yield from Deployment(args).checks()
