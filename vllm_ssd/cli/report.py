"""`vllm-ssd report`: the tables and the plot, from what `bench --json` saved."""

import argparse
from pathlib import Path
from typing import Any

from vllm_ssd.cli import arguments


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("report", help="merge and show saved bench results")
    parser.add_argument(
        "files", type=Path, nargs="+", metavar="FILE", help="from bench --json"
    )
    arguments.add_plot(parser)
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> None:
    from vllm_ssd.measure import plots, report, saved

    arguments.check_plot(args.plot)
    if args.plot in (path.resolve() for path in args.files):
        raise ValueError("--plot would overwrite one of the results.")
    merged = saved.merge(map(saved.load, args.files))
    for results in merged:
        report.show(results)
    if args.plot:
        plots.draw(args.plot, merged)
