"""A model that costs nothing: text goes on as it did when it last looked like this."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from vllm_ssd.policy.compiled import compiled

WINDOW = 4096  # Tokens searched, so that a long context costs no more.
TAIL = 16  # Tokens compared. A longer match counts as this long.
_BITS = 14
_MIXER = np.uint64(0x9E3779B97F4A7C15)
# Each text's last `WINDOW` tokens as a ring, and where each hashed n-gram last ended.
_TEXT = np.dtype(
    [("end", "i8"), ("tokens", "i4", WINDOW), ("latest", "i4", 1 << _BITS)]
)
_LENGTHS = np.arange(TAIL + 1)
_FIRST_GUESS = np.maximum(0, _LENGTHS - 0.5) / (_LENGTHS + 2)
_GUESS_WEIGHT, _MEMORY = 4, 1000  # Both are in tokens.


class Found(NamedTuple):
    """What followed each tail's longest earlier match. All are [tails, count]."""

    tokens: np.ndarray
    lengths: np.ndarray  # Of the match that each token follows; 0 where there is none.
    chances: np.ndarray  # That each token is right, if those before it are.


class Matches:
    def __init__(self, texts: int, vocab_size: int) -> None:
        self._texts, self._vocab_size = np.zeros(texts, _TEXT), vocab_size
        self._counts = np.zeros(
            (2, TAIL + 1)
        )  # Right, then tried, by a match's length.
        self._chances = _FIRST_GUESS
        # These compile the loops, which a request must not wait for.
        self.start(0, [0])
        self.find(np.zeros(1, np.int64), np.zeros((1, TAIL), np.int64), 1)

    def start(self, text: int, tokens: list[int]) -> None:
        self._texts[text] = 0, -1, 0
        self._append(text, tokens, np.zeros_like(self._counts))

    def extend(self, texts: Sequence[int], new: Sequence[list[int]]) -> None:
        self._counts *= (1 - 1 / _MEMORY) ** sum(map(len, new))
        for text, tokens in zip(texts, new, strict=True):
            self._append(text, tokens, self._counts)
        right, tried = self._counts
        self._chances = (right + _GUESS_WEIGHT * _FIRST_GUESS) / (tried + _GUESS_WEIGHT)

    def find(self, texts: np.ndarray, tails: np.ndarray, count: int) -> Found:
        """`tails` are [tails, TAIL], and may go on from where their texts end."""
        tokens, lengths = _find(self._texts, texts, tails, count)
        return Found(tokens, lengths, self._chances[lengths])

    def _append(self, text: int, tokens: list[int], counts: np.ndarray) -> None:
        new = np.array(tokens[-WINDOW:], dtype=np.int64)
        _append(self._texts, text, new, self._vocab_size, counts)


def tail_of(tokens: list[int]) -> list[int]:
    return ([-1] * TAIL + tokens[-TAIL:])[-TAIL:]


@compiled
def _longest(text: np.record, tail: np.ndarray, record: bool) -> tuple[int, int]:
    """Where the longest match ends, and its length. It looks where the tail's last
    1, 2, 4, 8 and 16 tokens last ended, and can `record` that they now end here."""
    best, longest, mixed = 0, 0, np.uint64(0)
    for size in range(1, TAIL + 1):
        mixed = (mixed + np.uint64(tail[-size] + 2)) * _MIXER
        if size & (size - 1):
            continue
        bucket = mixed >> np.uint64(64 - _BITS)
        place, length = text.latest[bucket], 0
        if record:
            text.latest[bucket] = text.end
        if place > max(0, text.end - WINDOW + TAIL):
            while length < TAIL and (
                text.tokens[(place - 1 - length) % WINDOW] == tail[-1 - length]
            ):
                length += 1
        if length > longest:
            best, longest = place, length
    return best, longest


@compiled
def _append(
    texts: np.ndarray, index: int, new: np.ndarray, vocab_size: int, counts: np.ndarray
) -> None:
    text, tail = texts[index], np.empty(TAIL, np.int64)
    for token in new:
        for behind in range(1, TAIL + 1):
            tail[-behind] = text.tokens[(text.end - behind) % WINDOW]
        place, length = _longest(text, tail, True)
        counts[0, length] += length > 0 and text.tokens[place % WINDOW] == token
        counts[1, length] += 1
        # A prompt may hold placeholders that are no tokens of the model.
        text.tokens[text.end % WINDOW] = token if token < vocab_size else -1
        text.end += 1


@compiled
def _find(
    texts: np.ndarray, owners: np.ndarray, tails: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray]:
    tokens = np.zeros((len(owners), count), np.int64)
    lengths = np.zeros((len(owners), count), np.int64)
    for row, owner in enumerate(owners):
        text = texts[owner]
        place, length = _longest(text, tails[row], False)
        for ahead in range(count if length else 0):
            # A match near the end is text that repeats with a short period.
            token = text.tokens[(place + ahead % max(1, text.end - place)) % WINDOW]
            if token < 0:
                break
            tokens[row, ahead], lengths[row, ahead] = token, min(length + ahead, TAIL)
    return tokens, lengths
