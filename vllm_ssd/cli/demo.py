"""`vllm-ssd demo`: one answer from plain decoding, stock speculation and SSD."""

import argparse
import os
import sys
from contextlib import closing
from typing import TYPE_CHECKING, Any, NamedTuple

from vllm_ssd.cli import arguments
from vllm_ssd.config.options import METHOD
from vllm_ssd.measure.contenders import EQUAL, HARDWARE, OWN, Contender, assign_hardware

if TYPE_CHECKING:
    from vllm_ssd.measure.process import Remote
    from vllm_ssd.measure.records import Piece

_TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
_DRAFT = "HuggingFaceTB/SmolLM2-135M-Instruct"
_PROMPT = "Write a Python function that checks whether a number is prime."
_ENGINE = "vllm_ssd.measure.streaming:StreamingEngine"
_ENGINE_ARGS = {"max_model_len": 2048, "max_num_seqs": 1}
_STOCK_K = 5
_STOCK = f"Stock, K={_STOCK_K}"
_HEADINGS = {
    EQUAL: "Equal hardware. Drafting ahead would slow the target, so hits are few.",
    OWN: "The drafter on its own hardware. It drafts while the target verifies.",
}


class Answer(NamedTuple):
    pieces: list["Piece"]
    hits: int = 0
    lookups: int = 0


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
    from vllm_ssd.measure.download import download
    from vllm_ssd.measure.process import Remote

    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    env = arguments.start_trace(args.trace)
    for model in (args.model, args.draft):
        print(f"Fetching {model}", file=sys.stderr)
        download(model)
    stock = {"method": "draft_model", "num_speculative_tokens": _STOCK_K}
    contenders = [
        Contender("plain", "Plain", None),
        Contender("draft_model", _STOCK, stock | {"model": args.draft}),
        Contender(METHOD, "SSD", {"method": METHOD, "model": args.draft}),
    ]
    field = assign_hardware(contenders, list(HARDWARE), _ENGINE_ARGS)
    answers: dict[str, dict[str, Answer]] = {setting: {} for setting in HARDWARE}
    for one in field.contenders:
        engine = Remote(_ENGINE, args.model, one.config, _ENGINE_ARGS, env=env)
        try:
            with closing(engine):
                _wait_until_built(engine, one)
                for settings in one.hardware:
                    if field.split and one.options is None:
                        list(engine.stream("keep_to", field.split, OWN in settings))
                    answer = _answer(engine, one, settings, args)
                    for setting in settings:
                        answers[setting][one.label] = answer
        except RuntimeError as error:
            if one.label != _STOCK:
                raise RuntimeError(f"{one.label} failed: {error}") from None
            # It refuses some pairs that SSD takes, such as two sizes of vocabulary.
            print(f"Stock speculation is left out: {error}", file=sys.stderr)
    for setting, found in answers.items():
        if "SSD" in found:
            print(f"{_HEADINGS[setting]}\n{summary(found)}\n")


def _wait_until_built(engine: "Remote", contender: Contender) -> None:
    from tqdm import tqdm

    from vllm_ssd.link.lifetime import beating

    models = "the target and its draft" if contender.config else "the target"
    text = f"{contender.label}: loading and compiling {models}"
    with (
        tqdm(desc=text, bar_format="{desc} [{elapsed}]") as clock,
        beating(clock.refresh, 3600),
    ):
        engine.wait_until_built()


def _answer(
    engine: "Remote",
    contender: Contender,
    settings: tuple[str, ...],
    args: argparse.Namespace,
) -> Answer:
    hardware = f", {HARDWARE[settings[0]]}" if len(settings) == 1 else ""
    print(f"\n{contender.label}{hardware} > {args.prompt}\n")
    pieces = []
    for piece in engine.stream("chat", args.prompt, args.max_tokens):
        print(piece.text, end="", flush=True)
        pieces.append(piece)
    print("\n")
    if contender.options is None:
        return Answer(pieces)
    (stats,) = engine.stream("stats")
    return Answer(pieces, stats["hits"], stats["lookups"])


def summary(answers: dict[str, Answer]) -> str:
    """The first answer is plain decoding's. First tokens come from the prompt, and so
    are not counted."""
    if min(len(answer.pieces) for answer in answers.values()) < 2:
        return "The answer was too short to measure."
    lines = [f"{'':12}Tokens a second  Over plain  Tokens a round  Same tokens"]
    measured = []
    for name, (pieces, _, _) in answers.items():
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
    _, hits, lookups = answers["SSD"]
    lines.append(f"Hit rate of SSD: {hits / max(1, lookups):.2f} ({hits} of {lookups})")
    return "\n".join(lines)
