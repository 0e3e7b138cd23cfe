"""Times our kernels against vLLM's at start-up, so that trees never slow a target."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from vllm import SamplingParams

from vllm_ssd.compat.rehearsal import Rehearsal, fits
from vllm_ssd.compat.runner import get_tp_group, gpu_sync_allowed

# Side branches add 19% to 27% to a round's tokens at full width, and less below it.
SIDE_BRANCHES_ADD = 0.1
_CONTEXTS = 256, 8192
_DRAFT = 7
# Rounds go on while trees seem to lose, since a CPU's times vary by more than that.
_LEAST_ROUNDS, _MOST_ROUNDS = 3, 15


class Timing(NamedTuple):
    """The seconds of one request's verification."""

    context: int
    ours: float
    vllms: float

    @property
    def pays(self) -> bool:
        return self.ours <= (1 + SIDE_BRANCHES_ADD) * self.vllms

    def __str__(self) -> str:
        return (
            f"{self.ours * 1e3:.1f} ms against {self.vllms * 1e3:.1f} ms at a context "
            f"of {self.context:,}"
        )


def timings(
    worker: Any, max_tokens: int, use_ours: Callable[[bool], None]
) -> list[Timing]:
    """At a short and a long context. `use_ours` switches the target's kernels."""
    config = worker.vllm_config
    room = config.model_config.max_model_len
    size = min(_DRAFT, config.num_speculative_tokens, max_tokens - 1, room - 4)
    longest = min(_CONTEXTS[1], room - size - 2)
    while longest > 1 and not fits(worker, longest + size + 2):
        longest //= 2
    contexts = max(1, min(_CONTEXTS[0], longest // 4)), longest
    with torch.inference_mode(), gpu_sync_allowed():
        return [_time(worker, context, size, use_ours) for context in contexts]


def _time(
    worker: Any, context: int, size: int, use_ours: Callable[[bool], None]
) -> Timing:
    rehearsal = Rehearsal(worker, context + size + 2, SamplingParams(temperature=0))
    seconds: dict[bool, list[float]] = {False: [], True: []}
    try:
        for rounds in range(1, _MOST_ROUNDS + 1):
            for is_ours, times in seconds.items():
                use_ours(is_ours)
                times.append(rehearsal.seconds_to_decode(context, size))
            # Other work on the machine only ever adds time, and not to both alike.
            timing = Timing(context, min(seconds[True]), min(seconds[False]))
            # All ranks must come to the same verdict.
            timing = get_tp_group().broadcast_object(timing)
            if rounds >= _LEAST_ROUNDS and timing.pays:
                break
    finally:
        rehearsal.finish()
    return timing
