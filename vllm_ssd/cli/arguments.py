"""The argument types and flags that the commands share."""

import argparse
import json
import math
import os
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from vllm_ssd import trace
from vllm_ssd.measure.contenders import HARDWARE

MAX_K = 64


def whole(most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isdecimal() and len(text) < 12 and 0 < int(text) <= most):
            raise argparse.ArgumentTypeError(
                f"must be a whole number from 1 to {most:,}, not {text!r}"
            )
        return int(text)

    return parse


def number(least: float, most: float) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if not least <= value <= most:
            raise argparse.ArgumentTypeError(
                f"must be a number from {least:g} to {most:g}, not {text!r}"
            )
        return value

    return parse


def json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not JSON: {error}") from None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError(f"must be a JSON object, not {text!r}")
    return value


def output_file(text: str) -> Path:
    path = Path(text).resolve()
    if path.exists() and not path.is_file():
        raise argparse.ArgumentTypeError(f"{text!r} is not a regular file")
    if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise argparse.ArgumentTypeError(f"cannot write in the folder {path.parent}")
    return path


def add_pair(parser: argparse.ArgumentParser, needs_model: bool = False) -> None:
    parser.add_argument("--model", required=needs_model, help="the target")
    parser.add_argument("--draft", help="its draft model or head")
    parser.add_argument(
        "--engine-args",
        type=json_object,
        default={},
        metavar="JSON",
        help="""for vLLM's LLM, such as '{"tensor_parallel_size": 2}'""",
    )


def add_prompts(parser: argparse.ArgumentParser, several: bool = False) -> None:
    parser.add_argument(
        "--prompts",
        type=Path,
        nargs="+" if several else None,
        metavar="FILE",
        help="lines of text, JSON Lines, a JSON array, or a CSV with a prompt column "
        "(default: six built in)",
    )
    parser.add_argument(
        "--max-tokens",
        type=whole(1_000_000),
        default=128,
        metavar="N",
        help="new tokens for each prompt (default: 128)",
    )


def add_json(parser: argparse.ArgumentParser, what: str) -> None:
    parser.add_argument(
        "--json", type=output_file, metavar="OUT", help=f"save {what} as JSON"
    )


def save_json(path: Path | None, content: dict[str, Any]) -> None:
    if path:
        path.write_text(json.dumps({"format": 1} | content, indent=1) + "\n")


def add_hardware(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--hardware",
        nargs="+",
        choices=HARDWARE,
        default=list(HARDWARE),
        help="equal: every method gets the same devices. own: every target does, and "
        "the drafter of ssd gets more (default: both)",
    )


def add_plot(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--plot",
        type=output_file,
        metavar="OUT",
        help="draw the results in a .png, .svg or .pdf",
    )


def check_plot(path: Path | None) -> None:
    if path and path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ValueError(f"--plot must end in .png, .svg or .pdf, not {path.name!r}.")
    if path and not find_spec("matplotlib"):
        raise ValueError("--plot needs matplotlib: uv pip install matplotlib")


def add_trace(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--trace",
        type=output_file,
        metavar="OUT",
        help="write a timeline of the target and the drafter, for ui.perfetto.dev",
    )


def start_trace(path: Path | None) -> dict[str, str]:
    """The environment that makes an engine write to it."""
    if path is None:
        return {}
    path.write_text("[\n")
    return {trace.SWITCH: str(path)}


def add_sweep(
    parser: argparse.ArgumentParser, flag: str, kind: Any, default: list, text: str
) -> None:
    shown = f" (default: {' '.join(map(str, default))})" if default else ""
    parser.add_argument(
        flag, type=kind, nargs="+", default=default, metavar="N", help=text + shown
    )
