"""Prompts to measure on: ours, or those in a user's file."""

import hashlib
import json
from pathlib import Path
from typing import Any, NamedTuple

from vllm_ssd.measure.prompt_files import Chat, ask, read

BUILT_IN = (
    "Explain to a new employee why code review matters, and how to do it kindly.",
    "Write a Python function that merges two sorted lists, with a docstring.",
    "A tank holds 240 litres. One pipe fills it at 12 litres a minute, while a leak "
    "drains 4 litres a minute. How long does it take to fill? Show each step.",
    "Write a short story about a lighthouse keeper who finds a letter.",
    "Add type hints and comments to this code:\n\ndef count_words(lines):\n"
    "    counts = {}\n    for line in lines:\n        for word in line.split():\n"
    "            counts[word] = counts.get(word, 0) + 1\n    return counts",
    "Mia buys 3 notebooks at 4 dollars each and 5 pens at 2 dollars each, and pays "
    "with a 50 dollar note. How much change does she get? Show each step.",
)


class PromptSet(NamedTuple):
    name: str
    digest: str  # Saved runs are compared only if this is the same.
    size: int
    tokens: list[list[int]]  # Those past `size` are for loads that need more.


def load_sets(
    paths: list[Path], concurrency: int, model: str, engine_args: dict[str, Any]
) -> list[PromptSet]:
    """Every file is read before a tokenizer is sought, so that a bad one fails soon."""
    named = [(path.stem, load(path)) for path in paths] or [("built-in", load(None))]
    return [
        PromptSet(
            name,
            hashlib.sha256(json.dumps(chats).encode()).hexdigest()[:16],
            len(chats),
            tokenize(at_least(concurrency, chats), model, engine_args),
        )
        for name, chats in named
    ]


def load(path: Path | None) -> list[Chat]:
    return read(path) if path else [ask(text) for text in BUILT_IN]


def at_least(count: int, chats: list[Chat]) -> list[Chat]:
    """Reuses prompts, with a number. True copies would all hit and miss together."""
    more = []
    for number in range(len(chats), count):
        *earlier, last = chats[number % len(chats)]
        more.append([*earlier, last | {"content": f"({number + 1}) {last['content']}"}])
    return chats + more


def tokenize(
    chats: list[Chat], model: str, engine_args: dict[str, Any]
) -> list[list[int]]:
    """Through the model's chat template, if it has one."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(
        engine_args.get("tokenizer", model),
        revision=engine_args.get("tokenizer_revision", engine_args.get("revision")),
        trust_remote_code=engine_args.get("trust_remote_code", False),
    )
    if not tokenizer.chat_template:
        return [tokenizer.encode("\n".join(m["content"] for m in c)) for c in chats]
    prompts = []
    for number, chat in enumerate(chats, 1):
        try:
            prompts.append(
                tokenizer.apply_chat_template(
                    chat, add_generation_prompt=True, tokenize=True, return_dict=False
                )
            )
        except Exception as error:  # A template may raise anything.
            raise ValueError(
                f"The chat template refuses prompt {number}: {error}"
            ) from None
    return prompts
