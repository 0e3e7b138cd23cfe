"""A node's key is a hash of its text, so both ends of the link know it by one name."""

from collections.abc import Sequence

import numpy as np

from vllm_ssd.tree.compiled import compiled

FIRST_KEY = 0x2545F4914F6CDD1D  # The root's, when a request is sent to a drafter.
MASK = 2**64 - 1
_A, _B, _C = map(
    np.uint64, (0x9E3779B97F4A7C15, 0xD1B54A32D192ED03, 0xBF58476D1CE4E5B9)
)


@compiled
def key_step(token: int, position: int) -> int:
    """What a token adds to its parent's key."""
    mixed = np.uint64(token) * _A + np.uint64(position) * _B
    mixed = (mixed ^ mixed >> np.uint64(31)) * _C
    return mixed ^ mixed >> np.uint64(29)  # type: ignore[return-value]


def key_after(key: int, position: int, tokens: Sequence[int]) -> int:
    """The key that `tokens` lead to, from the node with this key and position."""
    steps = (key_step(token, at) for at, token in enumerate(tokens, position + 1))
    return (key + sum(steps)) & MASK
