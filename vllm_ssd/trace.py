"""A timeline of both processes, in the Chrome trace format that Perfetto opens.

Setting `VLLM_SSD_TRACE` to a file turns it on. Each event is one appended line, so
the order of the lines is the order in which the events happened.
"""

import json
import os
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

SWITCH = "VLLM_SSD_TRACE"


class Trace:
    """One lane of the timeline."""

    def __init__(self, lane: str) -> None:
        self._lane, self._open = lane, set[str]()
        self._path = os.environ.get(SWITCH)
        if self._path:
            with open(self._path, "a") as file:
                if file.tell() == 0:
                    file.write("[\n")  # The format makes the closing bracket optional.
        self._write("M", "process_name", {"name": lane})

    @property
    def is_on(self) -> bool:
        return bool(self._path)

    def begin(self, name: str, **args: Any) -> None:
        self._open.add(name)
        self._write("B", name, args)

    def end(self, name: str) -> None:
        if name in self._open:
            self._open.remove(name)
            self._write("E", name, {})

    def mark(self, name: str, **args: Any) -> None:
        self._write("i", name, args)

    def span(self, name: str, **args: Any) -> AbstractContextManager[None]:
        return self._span(name, args) if self._path else nullcontext()

    @contextmanager
    def _span(self, name: str, args: dict[str, Any]) -> Iterator[None]:
        self.begin(name, **args)
        try:
            yield
        finally:
            self.end(name)

    def _write(self, phase: str, name: str, args: dict[str, Any]) -> None:
        if self._path:
            pid, now = os.getpid(), time.monotonic_ns() // 1000
            event = {"ph": phase, "name": name, "cat": self._lane, "ts": now}
            event |= {"pid": pid, "tid": pid, "args": args}
            with open(self._path, "a") as file:
                file.write(json.dumps(event) + ",\n")


def read(path: str | Path) -> list[dict[str, Any]]:
    lines = Path(path).read_text().splitlines()
    return [json.loads(line[:-1]) for line in lines if line.endswith("},")]
