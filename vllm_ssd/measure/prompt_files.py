"""Reads a user's prompts: lines of text, JSON Lines, a JSON array or a table."""

import csv
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

Chat = list[dict[str, Any]]
# Where each prompt is, such as "line 3", and its text or JSON object.
Records = Iterator[tuple[str, Any]]

MAX_FILE_BYTES = 64 << 20
_FIELDS = ("messages", "prompt", "turns", "question")
_COLUMNS = ("prompt", "question")
_DELIMITERS = ",;\t"
_MAX_TITLE_LINES = 20


class _Unreadable(ValueError):
    def __init__(self, place: str, cause: str) -> None:
        super().__init__(f"{place}: {cause}")


def read(path: Path) -> list[Chat]:
    with path.open("rb") as file:
        content = file.read(MAX_FILE_BYTES + 1)
    if len(content) > MAX_FILE_BYTES:
        raise ValueError(f"{path} is over {MAX_FILE_BYTES >> 20} MiB; use part of it.")
    try:
        records = _records(_lines(content), path.suffix.lower())
        chats = [_chat(place, record) for place, record in records]
    except _Unreadable as error:
        raise ValueError(f"{path}, {error}.") from None
    if not chats:
        raise ValueError(f"{path} has no prompts.")
    return chats


def ask(text: str) -> Chat:
    return [{"role": "user", "content": text}]


def _lines(content: bytes) -> list[str]:
    lines = []
    for number, raw in enumerate(content.splitlines(), 1):
        if b"\0" in raw:
            raise _Unreadable(f"line {number}", "not UTF-8 text, since it has a NUL")
        try:
            lines.append(raw.decode("utf-8-sig"))
        except UnicodeError:
            raise _Unreadable(f"line {number}", "not UTF-8 text") from None
    return lines


def _records(lines: list[str], suffix: str) -> Records:
    """The content says which format it has, and failing that the name does."""
    text = "\n".join(lines)
    if re.match(r"\s*\[" if suffix == ".json" else r'\s*\[\s*[{"]', text):
        return _array(text)
    filled = [(n, line.strip()) for n, line in enumerate(lines, 1) if line.strip()]
    if suffix in (".jsonl", ".ndjson", ".json") or re.match(r'\s*\{\s*"', text):
        return ((f"line {n}", _json(line, n)) for n, line in filled)
    return _table(lines, suffix in (".csv", ".tsv")) or _text(filled)


def _json(text: str, first_line: int, what: str = "object") -> Any:
    try:
        return json.loads(text)
    except (json.JSONDecodeError, RecursionError) as error:
        line = first_line + getattr(error, "lineno", 1) - 1
        reason = getattr(error, "msg", "nested too deeply")
        raise _Unreadable(
            f"line {line}", f"not one whole JSON {what} ({reason})"
        ) from None


def _array(text: str) -> Records:
    for number, record in enumerate(_json(text, 1, "array"), 1):
        yield f"item {number}", record


def _text(filled: list[tuple[int, str]]) -> Records:
    for number, line in filled:
        if re.match(rf'\{{\s*"({"|".join(_FIELDS)})"\s*:', line):
            raise _Unreadable(
                f"line {number}", "JSON among lines of text; keep to one of the two"
            )
        yield f"line {number}", line


def _table(lines: list[str], is_named_so: bool) -> Records | None:
    """None if there is no header and each line can be taken as it is."""
    for start, line in enumerate(lines[: _MAX_TITLE_LINES if is_named_so else 1]):
        for delimiter in _DELIMITERS:
            names = [cell.strip(' "').lower() for cell in line.split(delimiter)]
            if {*names} & {*_COLUMNS} and (is_named_so or len(names) > 1):
                return _column(lines, start, delimiter)
    for number, line in enumerate(lines if is_named_so else (), 1):
        if line.startswith('"') or any(mark in line for mark in _DELIMITERS):
            raise _Unreadable(
                f"line {number}",
                "a table with no column named prompt. Name one so, or rename the file "
                "to .txt if each line is a prompt",
            )
    return None


def _column(lines: list[str], start: int, delimiter: str) -> Records:
    csv.field_size_limit(MAX_FILE_BYTES)
    rows = csv.reader(
        (f"{line}\n" for line in lines[start:]),
        delimiter=delimiter,
        skipinitialspace=True,
        strict=True,
    )
    try:
        header = [cell.strip().lower() for cell in next(rows)]
        name = next((name for name in _COLUMNS if name in header), _COLUMNS[0])
        if header.count(name) != 1:
            raise csv.Error(f"there must be one column named {name}")
        for row in rows:
            if any(cell.strip() for cell in row[len(header) :]):
                raise csv.Error(
                    f"more cells than columns; quote text with {delimiter!r}"
                )
            if any(cell.strip() for cell in row):
                cells = dict(zip(header, row, strict=False))
                yield f"line {start + rows.line_num}", cells.get(name, "").strip()
    except csv.Error as error:
        raise _Unreadable(f"line {start + rows.line_num}", str(error)) from None


def _chat(place: str, record: Any) -> Chat:
    if isinstance(record, str):
        record = {"prompt": record}
    keys = record.keys() if isinstance(record, dict) else ()
    if not (field := next((name for name in _FIELDS if name in keys), None)):
        raise _Unreadable(
            place, f"not an object with one of the keys {', '.join(_FIELDS)}"
        )
    value = record[field]
    if field == "turns" and isinstance(value, list) and value:
        value = value[0]
    if field != "messages":
        if not (isinstance(value, str) and value.strip()):
            raise _Unreadable(place, f"{field!r} holds no text")
        value = ask(value)
    if not (isinstance(value, list) and value and all(map(_is_message, value))):
        raise _Unreadable(
            place, "'messages' must list objects with a text 'role' and 'content'"
        )
    try:
        json.dumps(value, ensure_ascii=False).encode()  # Finds a lone surrogate.
    except UnicodeError:
        raise _Unreadable(place, "not UTF-8 text") from None
    return value


def _is_message(value: Any) -> bool:
    keys = ("role", "content")
    return isinstance(value, dict) and all(isinstance(value.get(k), str) for k in keys)
