"""The drafter process. Only the supervisor starts it."""

import gc
import os
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress

from vllm_ssd.link.channel import Listener
from vllm_ssd.link.lifetime import end_with_parent
from vllm_ssd.link.messages import Failed, Load, Loading, Ready


def main(worker_pid: str, address: str, heartbeat_fd: str, cores: str) -> None:
    # Before any slow import: even a loading or stopped drafter goes with its worker.
    end_with_parent(int(worker_pid))
    if cores:
        os.sched_setaffinity(0, map(int, cores.split(",")))
    os.set_inheritable(int(heartbeat_fd), False)

    def beat() -> None:
        with suppress(BlockingIOError):
            os.write(int(heartbeat_fd), b".")

    listener = Listener(address)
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
    load: Load, listener: Listener, client: bytes, beat: Callable[[], None]
) -> None:
    gc.disable()  # Collecting during vLLM's imports would slow every restart.
    from setproctitle import setproctitle

    setproctitle("VLLM::SSDDrafter")
    import torch

    from vllm_ssd.drafter.engine import DraftEngine
    from vllm_ssd.drafter.loop import Drafter
    from vllm_ssd.drafter.model import DraftModel
    from vllm_ssd.policy.grower import rehearse

    gc.freeze()
    gc.enable()
    engine = DraftEngine(load)
    rehearse()
    with torch.inference_mode():
        model = DraftModel(load, engine)
        slowest_pass = model.warm_up()
        drafter = Drafter(load, model, listener)
        drafter.seen[client] = 1
        listener.send(client, Ready(model.describe(), slowest_pass, model.max_tokens))
        drafter.run(beat)


if __name__ == "__main__":
    main(*sys.argv[1:])
    os._exit(1)  # It serves until it fails. There is nothing to save.
