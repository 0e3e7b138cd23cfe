"""What the child processes send back."""

from typing import NamedTuple

from vllm_ssd.config.placement import Placement
from vllm_ssd.link.messages import Load


class Answer(NamedTuple):
    prompt: int
    tokens: list[int]
    arrivals: list[float]  # Of each output, in seconds since the request was sent.


class Piece(NamedTuple):
    """One output of a streamed answer."""

    time: float
    tokens: list[int]
    text: str


class Machine(NamedTuple):
    """What an engine runs on, and what a token through each model costs it."""

    device: str
    devices: int  # GPUs; on a CPU, cores.
    target_flops: int
    draft_flops: int
    shares_gpu: bool = False  # The SSD drafter has none of its own.


class Setting(NamedTuple):
    """How an engine of this pair would start its drafter."""

    load: Load
    env: dict[str, str]
    placement: Placement
    target_gpus: int
    has_trees: bool
