"""Ties a process's life to its parent's, and shows the parent that it lives."""

import ctypes
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_PR_SET_PDEATHSIG = 1


def end_with_parent(parent: int) -> None:
    """The kernel then kills this process when the thread that started it ends."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)


@contextmanager
def beating(beat: Callable[[], object], seconds: int) -> Iterator[None]:
    """Another thread beats once a second while the block runs, but no longer."""
    ended = threading.Event()

    def run() -> None:
        for _ in range(seconds):
            if ended.wait(1):
                return
            beat()

    threading.Thread(target=run, daemon=True).start()
    try:
        yield
    finally:
        ended.set()
