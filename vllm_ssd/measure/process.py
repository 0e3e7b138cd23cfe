"""An object in a process of its own, so that each engine starts and ends clean."""

import multiprocessing
import os
import signal
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection
from pkgutil import resolve_name
from typing import Any, Self

import psutil

from vllm_ssd.link.lifetime import end_with_parent
from vllm_ssd.measure.errors import explain

_ITEM, _DONE, _ERROR = range(3)
_QUIET = {"VLLM_LOGGING_LEVEL": "ERROR", "TOKENIZERS_PARALLELISM": "false"}


class Remote:
    def __init__(
        self, factory: str, *args: Any, env: Mapping[str, str] | None = None
    ) -> None:
        """Builds `module:name`(*args) there, so that only the child imports it."""
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(
            target=_serve, args=(theirs, os.getpid(), env or {}, factory, args)
        )
        self._process.start()
        theirs.close()

    def wait_until_built(self) -> None:
        """A `with` block calls this. Until then, several can be built at once."""
        list(self._replies())

    def stream(self, method: str, *args: Any) -> Iterator[Any]:
        """What that generator method yields."""
        with suppress(ConnectionError):  # The replies say how it ended.
            self._pipe.send((method, args))
        return self._replies()

    def close(self) -> None:
        if self._process.is_alive():
            family = psutil.Process(self._process.pid).children(recursive=True)
            self._process.terminate()  # So that vLLM removes its shared memory.
            self._process.join(10)
            self._process.kill()
            for member in psutil.wait_procs(family, timeout=2)[1]:
                with suppress(psutil.NoSuchProcess):
                    member.kill()
        self._process.join()
        self._pipe.close()

    def __enter__(self) -> Self:
        try:
            self.wait_until_built()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _replies(self) -> Iterator[Any]:
        while True:
            try:
                kind, value = self._pipe.recv()
            except (EOFError, ConnectionError):
                self._process.join(5)
                code = self._process.exitcode
                hint = ", as when memory runs out" if code == -signal.SIGKILL else ""
                raise RuntimeError(
                    f"its process ended with code {code}{hint}"
                ) from None
            if kind == _ERROR:
                raise RuntimeError(value)
            if kind == _DONE:
                return
            yield value


def _serve(
    pipe: Connection, parent: int, env: Mapping[str, str], factory: str, args: tuple
) -> None:
    end_with_parent(parent)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent ends it.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    os.dup2(2, 1)  # Standard output is for the results.
    os.environ.update(_QUIET | os.environ | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"})
    os.environ.update(env)
    try:
        held = resolve_name(factory)(*args)
        while True:
            pipe.send((_DONE, None))
            method, args = pipe.recv()
            for item in getattr(held, method)(*args):
                pipe.send((_ITEM, item))
    except Exception as error:
        # It is already ending, and the parent's signal would break an exit handler.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        pipe.send((_ERROR, explain(error)))
