"""The `vllm-ssd` command. Each subcommand imports vLLM only once it runs."""

import argparse
import sys
from importlib.metadata import version

from vllm_ssd.cli import bench, demo, doctor, drafter, plan, report
from vllm_ssd.measure.errors import explain


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="vllm-ssd", description="Speculative speculative decoding for vLLM."
    )
    parser.add_argument(
        "--version", action="version", version=f"vllm-ssd {version('vllm-ssd')}"
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in (demo, bench, report, plan, doctor, drafter):
        command.add_parser(commands)
    args = parser.parse_args(argv)
    try:
        return args.run(args) or 0
    except KeyboardInterrupt:
        return 130
    except (OSError, RuntimeError, ValueError) as error:
        print(f"vllm-ssd: {explain(error)}", file=sys.stderr)
        return 1
