"""The drafter process. Only the supervisor starts it."""

import gc
import os
import socket
import sys
import traceback

from vllm_ssd.link.channel import Channel, ChannelClosed
from vllm_ssd.link.lifetime import end_with_parent
from vllm_ssd.link.messages import Failed, Load, Ready, ToDrafter


def main(worker_pid: str, channel_fd: str, table_fd: str, cores: str) -> int:
    # Before any slow import: even a loading or stopped drafter goes with its worker.
    end_with_parent(int(worker_pid))
    if cores:
        os.sched_setaffinity(0, map(int, cores.split(",")))
    for fd in (channel_fd, table_fd):
        os.set_inheritable(int(fd), False)
    channel = Channel(socket.socket(fileno=int(channel_fd)), ToDrafter)
    try:
        while not (messages := channel.receive(60)):
            pass
        _serve(messages[0], channel, int(table_fd))
    except ChannelClosed:
        return 0
    except Exception as error:
        traceback.print_exc()
        channel.send(Failed(f"{type(error).__name__}: {error}"))
    return 1


def _serve(load: Load, channel: Channel, table_fd: int) -> None:
    gc.disable()  # Collecting during vLLM's imports would slow every restart.
    from setproctitle import setproctitle

    setproctitle("VLLM::SSDDrafter")
    import torch

    from vllm_ssd.drafter.engine import DraftEngine
    from vllm_ssd.drafter.loop import Drafter
    from vllm_ssd.drafter.static import StaticModel, make_model
    from vllm_ssd.link.table import Table

    gc.freeze()
    gc.enable()
    engine = DraftEngine(load)
    table = Table(table_fd, *load.table_shape)
    with torch.inference_mode():
        model = make_model(load, engine)
        slowest_pass = model.warm_up()
        tokens = engine.num_blocks * engine.block_size
        memory = f"{engine.kv_bytes / 2**30:.2f} GiB of KV cache ({tokens:,} tokens)"
        if not engine.has_branch_attention:
            memory += ", and without branch attention"
        elif isinstance(model, StaticModel):
            memory += ", and its round in CUDA graphs"
        drafter = Drafter(load, model, table, channel)
        channel.send(Ready(memory, slowest_pass))
        drafter.run()


if __name__ == "__main__":
    os._exit(main(*sys.argv[1:]))  # There is nothing to save, and teardown is slow.
