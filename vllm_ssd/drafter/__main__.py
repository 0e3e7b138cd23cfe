"""The drafter process. Only the supervisor starts it."""

import gc
import os
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress

from vllm_ssd.link.channel import Listener
from vllm_ssd.link.lifetime import end_with_parent
from vllm_ssd.link.messages import Failed, Load, Loading


def main(worker_pid: str, folder: str, heartbeat_fd: str, cores: str) -> None:
    # Before any slow import: even a loading or stopped drafter goes with its worker.
    end_with_parent(int(worker_pid))
    if cores:
        os.sched_setaffinity(0, map(int, cores.split(",")))
    os.set_inheritable(int(heartbeat_fd), False)

    def beat() -> bool:
        with suppress(BlockingIOError):
            os.write(int(heartbeat_fd), b".")
        return True

    listener = Listener(folder)
    while not (messages := listener.receive(60)):
        pass
    client, load = messages[0]
    listener.send(client, Loading())
    try:
        _serve(load, listener, client, beat)
    except Exception as error:
        traceback.print_exc()
        listener.send(client, Failed(f"{type(error).__name__}: {error}"))
        listener.close(linger=1)


def _serve(
    load: Load, listener: Listener, client: bytes, beat: Callable[[], bool]
) -> None:
    gc.disable()  # Collecting during vLLM's imports would slow every restart.
    from setproctitle import setproctitle

    setproctitle("VLLM::SSDDrafter")
    from vllm_ssd.drafter.start import started

    gc.freeze()
    gc.enable()
    with started(load, listener, client) as (drafter, ready):
        drafter.follow([(client, load)])
        listener.send(client, ready)
        drafter.run(beat)


if __name__ == "__main__":
    main(*sys.argv[1:])
    os._exit(1)  # It serves until it fails. There is nothing to save.
