"""What the benchmark scripts share: the sets of prompts, and `vllm-ssd` run on them."""

import argparse
import json
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from vllm_ssd import cli
from vllm_ssd.measure import prompts, saved
from vllm_ssd.measure.results import Run

_FILES = ("mt_bench.jsonl", "humaneval.jsonl", "gsm8k.jsonl")
_EDIT = (
    "Rename the function `{entry_point}` to `solve`, and annotate the type of each "
    "variable. Change nothing else.\n\n```python\n{prompt}{canonical_solution}```"
)
_NOTES = "Some notes, which you may ignore:\n\n{}\n\nNow answer this.\n\n{}"


def parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("prompts", type=Path, help=f"a folder with {', '.join(_FILES)}")
    parser.add_argument("--each", type=int, default=4, help="prompts from each file")
    parser.add_argument("--sets", nargs="+", choices=SETS, default=["mixed"])
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    return parser


def mixed_set(folder: Path, each: int) -> list[str]:
    chats = [chat for name in _FILES for chat in prompts.load(folder / name)[:each]]
    return [chat[0]["content"] for chat in chats]


def code_edits(folder: Path, each: int) -> list[str]:
    """HumanEval's solutions, each with an instruction that leaves most of it as is."""
    lines = (folder / "humaneval.jsonl").read_text("utf-8-sig").splitlines()
    return [_EDIT.format(**json.loads(line)) for line in lines[:each]]


def to_summarise(folder: Path, each: int) -> list[str]:
    chats = prompts.load(folder / "gsm8k.jsonl")[:each]
    return [
        f"Summarise this problem as JSON.\n\n{chat[0]['content']}" for chat in chats
    ]


def in_context(problems: int, folder: Path, each: int) -> list[str]:
    """The mixed set, with GSM8K's last few problems before each prompt."""
    chats = prompts.load(folder / "gsm8k.jsonl")[-problems:]
    notes = "\n".join(chat[0]["content"] for chat in chats)
    return [_NOTES.format(notes, text) for text in mixed_set(folder, each)]


SETS: dict[str, Callable[[Path, int], list[str]]] = {
    "mixed": mixed_set,
    "edits": code_edits,
    "json": to_summarise,
    # With SmolLM2's tokenizer, the prompts have about as many tokens as the name says.
    "400": partial(in_context, 4),
    "4096": partial(in_context, 60),
}


def ssd(base: dict[str, Any] | None = None, k: int = 0, **options: Any) -> list[str]:
    """The flag for one more contender."""
    config: dict[str, Any] = {"method": "ssd"}
    if options := (base or {}) | options:
        config["speculator_options"] = options
    if k:
        config["num_speculative_tokens"] = k
    return ["--speculative-config", json.dumps(config)]


def print_table(rows: list[dict[str, Any]]) -> None:
    """As Markdown. Each row has its cells by heading."""
    if rows:
        print()
        for cells in (rows[0], ["---"] * len(rows[0]), *(row.values() for row in rows)):
            print("|", " | ".join(map(str, cells)), "|")


def run(command: str, args: argparse.Namespace, *flags: str, batch: int = 1) -> int:
    """Prompts that do not fill a batch are left out. Plain decoding's requests end
    together, so they would run in a nearly empty one, which flatters speculation."""
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, f"{name}.jsonl") for name in args.sets]
        for file in files:
            texts = SETS[file.stem](args.prompts, args.each)
            if len(texts) < batch:
                raise SystemExit(
                    f"The set {file.stem} has {len(texts)} prompts, too few for "
                    f"{batch} requests at once. Raise --each."
                )
            texts = texts[: len(texts) // batch * batch]
            file.write_text("\n".join(json.dumps({"prompt": text}) for text in texts))
        pair = ["--model", args.model, "--draft", args.draft]
        work = ["--prompts", *map(str, files), "--max-tokens", str(args.max_tokens)]
        return cli.main([command, *pair, *work, *flags])


def bench_once(
    path: Path, args: argparse.Namespace, loads: Sequence[int], *flags: object
) -> list[Run]:
    """The runs that are saved at `path`, made first if there is no such file."""
    if not path.exists():
        unfinished = path.with_suffix(".unfinished")
        given = *flags, "--concurrency", *loads, "--together", 3, "--json", unfinished
        if run("bench", args, *map(str, given), batch=max(loads)):
            raise SystemExit(f"An engine failed, so {path} was not written.")
        unfinished.rename(path)
    return saved.load(path).runs
