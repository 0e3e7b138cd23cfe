"""`vllm-ssd demo`: one answer from plain decoding, stock speculation and SSD."""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vllm_ssd.cli import arguments

if TYPE_CHECKING:
    from vllm_ssd.measure.records import Piece

_TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
_DRAFT = "HuggingFaceTB/SmolLM2-135M-Instruct"
_PROMPT = "Write a Python function that checks whether a number is prime."
_ENGINE = "vllm_ssd.measure.streaming:StreamingEngine"
_ENGINE_ARGS = {"max_model_len": 2048, "max_num_seqs": 1}
_STOCK_K = 5
_STOCK = f"Stock, K={_STOCK_K}"


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "demo",
        help="answer one prompt with plain decoding, stock speculation and SSD",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    parser.add_argument("--model", default=_TARGET, help="the target")
    parser.add_argument("--draft", default=_DRAFT, help="the draft model")
    parser.add_argument("--prompt", default=_PROMPT, help="what to ask")
    parser.add_argument(
        "--max-tokens",
        type=arguments.whole(1_000_000_000),
        default=160,
        help="new tokens",
    )
    arguments.add_trace(parser)
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> None:
    from vllm_ssd.measure.process import Remote

    env = arguments.start_trace(args.trace)
    for model in (args.model, args.draft):
        _download(model)
    stock = {"method": "draft_model", "num_speculative_tokens": _STOCK_K}
    methods = {
        "Plain": None,
        _STOCK: stock | {"model": args.draft},
        "SSD": {"method": "ssd", "model": args.draft},
    }
    answers: dict[str, list[Piece]] = {}
    for name, spec in methods.items():
        print(f"{name}: loading and compiling; allow a minute or two.", file=sys.stderr)
        try:
            with Remote(_ENGINE, args.model, spec, _ENGINE_ARGS, env=env) as engine:
                print(f"\n{name} > {args.prompt}\n")
                pieces = engine.stream("chat", args.prompt, args.max_tokens)
                answers[name] = list(_shown(pieces))
                if name == "SSD":
                    (stats,) = engine.stream("stats")
        except RuntimeError as error:
            if name != _STOCK:
                raise
            # It refuses some pairs that SSD takes, such as two sizes of vocabulary.
            print(f"Stock speculation is left out: {error}", file=sys.stderr)
    print(summary(answers, stats["hits"], stats["lookups"]))


def _shown(pieces: Iterator["Piece"]) -> Iterator["Piece"]:
    for piece in pieces:
        print(piece.text, end="", flush=True)
        yield piece
    print("\n")


def summary(answers: dict[str, list["Piece"]], hits: int, lookups: int) -> str:
    """The first answer is plain decoding's. First tokens come from the prompt, and so
    are not counted."""
    if min(map(len, answers.values())) < 2:
        return "The answer was too short to measure."
    lines = [f"{'':12}Tokens a second  Over plain  Tokens a round  Same tokens"]
    measured = []
    for name, pieces in answers.items():
        count = sum(len(piece.tokens) for piece in pieces[1:])
        speed = count / (pieces[-1].time - pieces[0].time)
        tokens = [token for piece in pieces for token in piece.tokens]
        measured.append((speed, tokens))
        plain_speed, plain_tokens = measured[0]
        lines.append(
            f"{name:12}{speed:15.1f}{speed / plain_speed:11.2f}x"
            f"{count / (len(pieces) - 1):16.2f}"
            f"{'yes' if tokens == plain_tokens else 'no':>13}"
        )
    lines.append(f"Hit rate of SSD: {hits / max(1, lookups):.2f} ({hits} of {lookups})")
    return "\n".join(lines)


def _download(model: str) -> None:
    if not Path(model).exists():
        from huggingface_hub import snapshot_download

        print(f"Fetching {model}", file=sys.stderr)
        snapshot_download(
            model,
            allow_patterns=["*.json", "*.txt", "*.jinja", "*.safetensors"],
            ignore_patterns=["*/*"],
        )
