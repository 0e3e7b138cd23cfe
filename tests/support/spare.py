"""Starts an engine's first drafter from a fork, which has already imported vLLM.

That import is half of a tiny engine's start. Restarts, servers, workers in other
processes and the tests of supervision all start the drafter as the product does.
"""

import multiprocessing
import os
import subprocess
from multiprocessing import reduction
from types import SimpleNamespace

from vllm_ssd.link import supervisor
from vllm_ssd.link.lifetime import end_with_parent


class Spare:
    """To be made before the engine, while the process is still clean."""

    def __init__(self):
        context, self._owner = multiprocessing.get_context("fork"), os.getpid()
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_wait, args=(theirs, self._owner))
        self._process.start()
        self.pid = self._process.pid
        self.kill, self.wait = self._process.kill, self._process.join
        supervisor.subprocess = SimpleNamespace(
            Popen=self._start, DEVNULL=subprocess.DEVNULL
        )

    def poll(self):
        return self._process.exitcode

    returncode = property(poll)

    def _start(self, command, **kwargs):
        supervisor.subprocess = subprocess
        if os.getpid() != self._owner:
            return subprocess.Popen(command, **kwargs)
        self._pipe.send((command[-4:], dict(kwargs["env"])))
        reduction.send_handle(self._pipe, *kwargs["pass_fds"], self.pid)
        return self


def _wait(pipe, parent):
    from vllm_ssd.drafter.__main__ import main

    end_with_parent(parent)
    (worker, address, _, cores), env = pipe.recv()
    os.environ.clear()
    os.environ.update(env)
    main(worker, address, str(reduction.recv_handle(pipe)), cores)
    os._exit(1)
