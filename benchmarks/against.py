"""Races this checkout's `ssd` against another's, in turns, with the default options."""

import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path
from typing import Any

import harness

# Each checkout runs this with its own package. Its output goes to a spare descriptor,
# since vLLM logs to the standard one.
_ENGINE = """
import json, os, sys
replies = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)
from vllm_ssd.measure.engine import TimedEngine
engine = TimedEngine(*json.loads(input()))
for line in sys.stdin:
    prompts, *rest = json.loads(line)
    *_, grown = engine.answer(dict(enumerate(prompts)), *rest)
    print(json.dumps(grown), file=replies, flush=True)
"""
# For each hardware setting: our options, and the loads.
_SETTINGS = {"equal": ({}, (1, 4, 16)), "own": ({"borrow_cores": False}, (1,))}


def start(checkout: Path, *arguments: Any) -> subprocess.Popen:
    env = os.environ | {"PYTHONPATH": f"{checkout}:{checkout / 'kernels'}"}
    env |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_LOGGING_LEVEL": "ERROR"}
    command, pipe = [sys.executable, "-P", "-c", _ENGINE], subprocess.PIPE
    engine = subprocess.Popen(command, env=env, stdin=pipe, stdout=pipe, text=True)
    print(json.dumps(arguments), file=engine.stdin, flush=True)
    return engine


def ask(engine: subprocess.Popen, *arguments: Any) -> dict[str, float]:
    assert engine.stdout
    print(json.dumps(arguments), file=engine.stdin, flush=True)
    return json.loads(engine.stdout.readline())


def describe(grown: dict[str, float]) -> str:
    """One turn, to show where a difference comes from."""
    names = ["steps", "resting_steps", "drafted_tokens", "accepted_tokens"]
    names += ["drafter_passes", "wait_seconds", "verify_seconds", "step_seconds"]
    figures = {name: grown[f"ssd_{name}"] for name in names}
    figures |= {name: grown[name] for name in ("decode_seconds", "seconds")}
    return ", ".join(f"{name} {value:.4g}" for name, value in figures.items())


def main() -> None:
    from vllm_ssd.measure import prompts

    parser = harness.parser(__doc__)
    parser.add_argument("other", type=Path, help="the other checkout")
    parser.add_argument("--hardware", nargs="+", choices=_SETTINGS, default=_SETTINGS)
    parser.add_argument("--loads", nargs="+", type=int, help="in place of the usual")
    parser.set_defaults(max_tokens=64)
    args = parser.parse_args()
    checkouts = Path(__file__).resolve().parents[1], args.other.resolve()
    chats = [prompts.ask(text) for text in harness.mixed_set(args.prompts, 24)]
    texts = prompts.tokenize(chats, args.model, {})
    # Each turn has prompts from all three files.
    texts = [texts[24 * (n % 3) + n // 3] for n in range(len(texts))]
    for hardware in args.hardware:
        options, loads = _SETTINGS[hardware][0], args.loads or _SETTINGS[hardware][1]
        spec = {"method": "ssd", "model": args.draft, "speculator_options": options}
        sizes = {"max_model_len": 768, "max_num_seqs": max(loads)}
        engines = [start(path, args.model, spec, sizes) for path in checkouts]
        for engine in engines * 2:  # The second time, both have loaded.
            ask(engine, [texts[-1][-8:]], 1, 16, 0.0)
        for load in loads:
            size, turns = (
                (1, 3 * args.each) if load == 1 else (load, 6 if load < 8 else 4)
            )
            totals = [Counter[str]() for _ in engines]
            for turn in range(turns):
                batch = texts[turn * size :][:size]
                for index in (turn % 2, 1 - turn % 2):
                    grown = ask(engines[index], batch, load, args.max_tokens, 0.0)
                    totals[index].update(grown)
                    print(checkouts[index], describe(grown), file=sys.stderr)
            ours, theirs = (
                one["decode_tokens"] / one["decode_seconds"] for one in totals
            )
            whole = totals[1]["seconds"] / totals[0]["seconds"]
            print(
                f"{hardware}, {load} at once: {ours:.1f} tok/s against {theirs:.1f}, "
                f"{ours / theirs:.3f}x; with the prompts {whole:.3f}x",
                flush=True,
            )
        for engine in engines:
            engine.communicate()


if __name__ == "__main__":
    main()
