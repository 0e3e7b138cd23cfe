"""Starts the drafter process, watches it, and starts it again when it fails."""

import logging
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack
from dataclasses import dataclass
from typing import IO, Protocol

from vllm_ssd.link.channel import Channel, LinkError
from vllm_ssd.link.messages import Failed, Load, Loading, Ready

logger = logging.getLogger("vllm.ssd")

DRAFTER_COMMAND = (sys.executable, "-P", "-m", "vllm_ssd.drafter")
# Time is counted in ticks of the watching thread, so that a pause of the whole
# process group, as by Ctrl-Z, does not look like a hung drafter.
_TICK = 0.1
_MIN_HANG_SECONDS = 10.0
_HANG_PASSES = 20
# The first load may download the draft. A restart is measured against it.
_FIRST_LOAD_SECONDS, _MIN_RELOAD_SECONDS, _RELOAD_FACTOR = 3600.0, 120.0, 5
_MIN_BACKOFF, _MAX_BACKOFF = 0.5, 60.0
_PROGRESS_SECONDS = 10.0


class DrafterError(RuntimeError):
    pass


@dataclass
class Connection:
    """A drafter that has loaded. The worker's thread owns the channel from here on."""

    pid: int | None  # None for a drafter that another process started.
    channel: Channel
    ready: Ready
    fault: str | None = None  # Either thread may set it, and the drafter is ended.

    @property
    def patience(self) -> float:
        return hang_seconds(self.ready)


class Connector(Protocol):
    """Keeps up a connection to a drafter, from a thread of its own."""

    connection: Connection | None
    restarts: int


def hang_seconds(ready: Ready) -> float:
    """The silence after which a drafter counts as hung."""
    return max(_MIN_HANG_SECONDS, _HANG_PASSES * ready.slowest_pass)


class Supervisor:
    def __init__(
        self,
        load: Load,
        env: Mapping[str, str],
        cores: Sequence[int],
        command: Sequence[str] = DRAFTER_COMMAND,
    ) -> None:
        self.connection: Connection | None = None
        self.restarts = 0
        self.may_start = threading.Event()
        self.may_start.set()
        self._load, self._env, self._cores, self._command = load, env, cores, command
        self._load_seconds = _FIRST_LOAD_SECONDS
        # Relative paths mean what they did at the start, even after a `chdir`.
        self._cwd = os.path.realpath("/proc/self/cwd")
        self._first_start: Future[Connection] = Future()
        self._began, self._closing = time.monotonic(), threading.Event()
        # The kernel ends the drafter when the thread that started it ends, so every
        # drafter is started from this one.
        self._thread = threading.Thread(target=self._run, name="ssd", daemon=True)
        self._thread.start()

    def wait_until_started(self) -> Connection:
        """Raises the drafter's own error if it cannot load."""
        while not wait([self._first_start], _PROGRESS_SECONDS).done:
            logger.info(
                "SSD drafter is still loading and compiling %s, after %.0f s.",
                *(self._load.engine_args["model"], time.monotonic() - self._began),
            )
        return self._first_start.result()

    def close(self) -> None:
        self._closing.set()
        if threading.current_thread() is not self._thread:
            self._thread.join(timeout=5)

    def _run(self) -> None:
        backoff = _MIN_BACKOFF
        while not self._closing.is_set():
            if not self.may_start.wait(_TICK):
                continue
            try:
                fault, uptime = self._run_one_drafter()
            except Exception as error:
                if not self._first_start.done():
                    self._first_start.set_exception(error)
                    break
                fault, uptime = str(error), 0.0
            if self._closing.is_set():
                break
            if uptime > _MAX_BACKOFF:
                backoff = _MIN_BACKOFF
            logger.warning(
                "SSD drafter is down; decoding goes on with matches alone, and it "
                "restarts in %.1f s. Cause: %s",
                backoff,
                fault,
            )
            self._closing.wait(backoff)
            backoff = min(2 * backoff, _MAX_BACKOFF)

    def _run_one_drafter(self) -> tuple[str, float]:
        """Returns why it ended, and for how many seconds it served."""
        with ExitStack() as stack:
            # Only this user can enter the folder, and it goes once the link is up.
            base = self._env.get("VLLM_RPC_BASE_PATH")
            base = base and os.path.join(self._cwd, base)
            folder = tempfile.TemporaryDirectory(prefix="ssd-", dir=base or None)
            path = stack.enter_context(folder)
            ours, theirs = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
            heartbeat = stack.enter_context(open(ours, "rb", buffering=0))
            with open(theirs, "wb"):
                cores = ",".join(map(str, self._cores))
                process = subprocess.Popen(
                    [*self._command, *map(str, (os.getpid(), path, theirs, cores))],
                    pass_fds=[theirs],
                    env=self._env,
                    cwd=self._cwd if os.path.isdir(self._cwd) else None,
                    stdin=subprocess.DEVNULL,
                    start_new_session=True,  # Ctrl-C is for the engine to handle.
                )
            stack.callback(process.wait)
            stack.callback(process.kill)
            stack.callback(setattr, self, "connection", None)
            connection = self._connect(process, Channel(path), folder.cleanup)
            if self._first_start.done():
                self.restarts += 1
                logger.info("SSD drafter (pid %d) is back.", process.pid)
            self.connection = connection
            if not self._first_start.done():
                self._first_start.set_result(connection)
            return self._watch(process, connection, heartbeat)

    def _connect(
        self, process: subprocess.Popen, channel: Channel, on_link: Callable[[], None]
    ) -> Connection:
        channel.send(self._load)
        cause = f"it took more than {self._load_seconds:.0f} s"
        try:
            for tick in range(int(self._load_seconds / _TICK)):
                if self._closing.is_set():
                    raise LinkError("the engine is shutting down")
                if not self.may_start.is_set():
                    raise LinkError("the engine went to sleep")
                code = process.poll()  # First, so that its last words are heard.
                for message in channel.receive(_TICK):
                    match message:
                        case Loading():
                            on_link()
                        case Failed(error):
                            raise LinkError(error)
                        case Ready():
                            if not self._first_start.done():
                                allowed = _RELOAD_FACTOR * tick * _TICK
                                self._load_seconds = max(_MIN_RELOAD_SECONDS, allowed)
                            return Connection(process.pid, channel, message)
                if code is not None:
                    raise LinkError(_ending(code))
        except LinkError as error:
            cause = str(error)
        channel.close()
        model = self._load.engine_args["model"]
        raise DrafterError(f"The SSD drafter failed to load {model}: {cause}")

    def _watch(
        self, process: subprocess.Popen, connection: Connection, heartbeat: IO[bytes]
    ) -> tuple[str, float]:
        limit, uptime, last_beat = connection.patience, 0.0, 0.0
        while not connection.fault and not self._closing.wait(_TICK):
            uptime += _TICK
            if heartbeat.read(1 << 16):
                last_beat = uptime
            if process.poll() is not None:
                connection.fault = _ending(process.returncode)
            elif uptime - last_beat > limit:
                connection.fault = f"it made no progress for {limit:.0f} s"
        return connection.fault or "", uptime


def _ending(code: int) -> str:
    if code >= 0:
        return f"it exited with code {code}"
    ending = f"it was ended by signal {-code} ({signal.strsignal(-code)})"
    return ending + ", perhaps for lack of memory" * (-code == signal.SIGKILL)
