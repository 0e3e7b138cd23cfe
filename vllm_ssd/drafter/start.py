"""Loads the draft, and puts a drafter together."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from vllm_ssd.drafter.loop import Drafter
from vllm_ssd.drafter.model.engine import DraftEngine
from vllm_ssd.drafter.model.model import DraftModel
from vllm_ssd.fleet.admission import Door
from vllm_ssd.link.channel import Listener
from vllm_ssd.link.messages import Load, Ready
from vllm_ssd.tree.grower import rehearse


@contextmanager
def started(
    load: Load, listener: Listener, owner: bytes | None
) -> Iterator[tuple[Drafter, Door | None, Ready]]:
    """The drafter must run inside the block, which is in inference mode."""
    engine = DraftEngine(load)
    rehearse()
    with torch.inference_mode():
        model = DraftModel(load, engine)
        slowest_pass = model.warm_up()
        ready = Ready(model.describe(), slowest_pass, model.max_tokens)
        drafter, door = Drafter(load, model, listener), None
        if load.guests:
            door = Door(load, ready, model.limits.max_len, listener, owner)
        yield drafter, door, ready
