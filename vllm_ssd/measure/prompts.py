"""Prompts to measure on: ours, or those in a user's file."""

import hashlib
import json
from pathlib import Path
from typing import Any, NamedTuple

Chat = list[dict[str, Any]]

MAX_FILE_BYTES = 64 << 20
_FIELDS = ("messages", "prompt", "turns", "question")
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
    """One prompt a line: text, or a JSON object. The first line says which."""
    if path is None:
        return [_ask(text) for text in BUILT_IN]
    with path.open("rb") as file:
        content = file.read(MAX_FILE_BYTES + 1)
    if len(content) > MAX_FILE_BYTES:
        raise ValueError(f"{path} is over {MAX_FILE_BYTES >> 20} MiB; use part of it.")
    chats: list[Chat] = []
    is_json = path.suffix.lower() in (".jsonl", ".ndjson", ".json")
    for number, raw in enumerate(content.splitlines(), 1):
        try:
            if not (line := raw.decode("utf-8-sig").strip()):
                continue
            is_json |= not chats and line.startswith('{"')
            chats.append(_parse(line) if is_json else _ask(line))
            json.dumps(
                chats[-1], ensure_ascii=False
            ).encode()  # Finds a lone surrogate.
        except UnicodeError:
            raise ValueError(f"{path}, line {number}: not UTF-8 text.") from None
        except ValueError as error:
            raise ValueError(f"{path}, line {number}: {error}.") from None
    if not chats:
        raise ValueError(f"{path} has no prompts.")
    return chats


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


def _parse(line: str) -> Chat:
    try:
        record = json.loads(line)
    except (json.JSONDecodeError, RecursionError) as error:
        reason = getattr(error, "msg", "nested too deeply")
        raise ValueError(f"not one whole JSON object ({reason})") from None
    keys = record.keys() if isinstance(record, dict) else ()
    if not (field := next((name for name in _FIELDS if name in keys), None)):
        raise ValueError(f"not an object with one of the keys {', '.join(_FIELDS)}")
    value = record[field]
    if field == "turns" and isinstance(value, list) and value:
        value = value[0]
    if field != "messages":
        if not (isinstance(value, str) and value.strip()):
            raise ValueError(f"{field!r} holds no text")
        return _ask(value)
    if not (isinstance(value, list) and value and all(map(_is_message, value))):
        raise ValueError(
            "'messages' must list objects with a text 'role' and 'content'"
        )
    return value


def _is_message(value: Any) -> bool:
    keys = ("role", "content")
    return isinstance(value, dict) and all(isinstance(value.get(k), str) for k in keys)


def _ask(text: str) -> Chat:
    return [{"role": "user", "content": text}]
