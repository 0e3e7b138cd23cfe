"""What the child processes send back."""

from typing import NamedTuple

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
    cores: tuple[int, ...]
    target_gpus: int


class Guesses(NamedTuple):
    """The draft's view of each token of a text, given the true text before it."""

    truth: list[int]
    drafted: list[int]
    log_prob: list[float]  # Its confidence in the drafted token.
    candidates: list[list[int]]
    log_probs: list[list[float]]
    before: tuple[int, ...] = ()  # The prompt, and the first token of its answer.
