"""A model that costs nothing: text goes on as it did when it last looked like this.

It searches a request's whole text, and the recent answers that have its scope.
"""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from vllm_ssd.tree.compiled import compiled

TAIL = 16  # Tokens compared. A longer match counts as this long.
ANSWER_TOKENS = 1 << 20  # Those of recent answers that are kept, at 28 bytes each.
_LEAST_SHARED = 4  # A shorter match in another answer is mostly chance.
_LEAST_ROOM, _BUCKETS = 2048, 4  # The table has this many buckets for each token.
_MIXER = np.uint64(0x9E3779B97F4A7C15)
_LENGTHS = np.arange(TAIL + 1)
_FIRST_GUESS = np.maximum(0, _LENGTHS - 0.5) / (_LENGTHS + 2)
_GUESS_WEIGHT, _MEMORY = 4, 1000  # Both are in tokens.


class Found(NamedTuple):
    """What followed each tail's longest earlier match. All are [tails, count]."""

    tokens: np.ndarray
    lengths: np.ndarray  # Of the match that each token follows; 0 where there is none.
    chances: np.ndarray  # That each token is right, if those before it are.


class _Ring:
    """Tokens with -1 between texts, and where each hashed n-gram last ended."""

    def __init__(self, room: int) -> None:
        self.tokens, self.end = np.full(room, -1, np.int32), 0
        self.latest = np.zeros(_BUCKETS * room, np.int32)

    def write(self, tokens: np.ndarray, scope: int = 0) -> None:
        _write(self.tokens, self.latest, self.end, tokens, scope)
        self.end = (self.end + len(tokens)) % len(self.tokens)


class _Text(_Ring):
    """One request's ring, which is replaced by a larger one before it is full."""

    def __init__(self, tokens: np.ndarray, scope: int, answer_at: int) -> None:
        super().__init__(max(_LEAST_ROOM, 2 << len(tokens).bit_length()))
        self.scope, self.answer_at = scope, answer_at
        self.write(tokens)


class Matches:
    def __init__(self, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self._texts: dict[int, _Text] = {}
        self._answers = ring = _Ring(ANSWER_TOKENS)
        self._scopes = np.zeros(len(ring.tokens), np.int64)  # Each token's.
        self._shared = ring.tokens, ring.latest, self._scopes
        self._counts = np.zeros((2, TAIL + 1))  # Right, then tried, by match length.
        # These compile the loops, which a request must not wait for.
        self.start(0, [0])
        self.extend([0], [[]])
        self.find(np.zeros(1, np.int64), np.zeros((1, TAIL), np.int64), 1)

    def start(self, text: int, tokens: list[int], scope: bytes = b"") -> None:
        """Texts see each other's answers only if they have a scope, and the same."""
        number = int.from_bytes(scope[:8], signed=True)
        known = np.array(tokens, np.int64)
        known[known >= self._vocab_size] = -1  # A prompt may hold placeholders.
        self._texts[text] = _Text(known.astype(np.int32), number, len(tokens))

    def extend(self, texts: Sequence[int], new: Sequence[list[int]]) -> None:
        self._counts *= (1 - 1 / _MEMORY) ** sum(map(len, new))
        for name, tokens in zip(texts, new, strict=True):
            text, added = self._texts[name], np.array(tokens, np.int32)
            if 2 * (text.end + len(added)) >= len(text.tokens):
                whole = np.concatenate((text.tokens[: text.end], added))
                self._texts[name] = _Text(whole, text.scope, text.answer_at)
            else:
                _learn(*self._sources(text), added, self._counts)
                text.end += len(added)
        right, tried = self._counts
        self._chances = (right + _GUESS_WEIGHT * _FIRST_GUESS) / (tried + _GUESS_WEIGHT)

    def end(self, name: int) -> None:
        """The answer is kept with the end of its prompt, in place of the oldest."""
        text, ring = self._texts.pop(name), self._answers
        if text.scope and text.end > text.answer_at:
            first = max(0, text.answer_at - TAIL, text.end - len(ring.tokens) // 4)
            kept = text.tokens[first : text.end + 1]  # The last is -1.
            self._scopes.put(ring.end + np.arange(len(kept)), text.scope, mode="wrap")
            ring.write(kept, text.scope)

    def find(self, texts: np.ndarray, tails: np.ndarray, count: int) -> Found:
        """`tails` are [tails, TAIL], and may go on from where their texts end."""
        found, first = np.zeros((2, len(texts), count), np.int64), 0
        for name, rows in groupby(texts.tolist()):
            last = first + len(list(rows))
            _find(*self._sources(self._texts[name]), tails, first, last, found)
            first = last
        return Found(found[0], found[1], self._chances[found[1]])

    def _sources(self, text: _Text) -> tuple[np.ndarray, np.ndarray, int, tuple, int]:
        return text.tokens, text.latest, text.end, self._shared, text.scope


def tail_of(tokens: list[int]) -> list[int]:
    return [-1] * (TAIL - len(tokens)) + tokens[-TAIL:]


@compiled
def _mixed(mixed: np.uint64, token: int) -> np.uint64:
    return (mixed + np.uint64(token + 2)) * _MIXER


@compiled
def _bucket(mixed: np.uint64, latest: np.ndarray) -> int:
    return int(mixed >> np.uint64(32)) & (len(latest) - 1)


@compiled
def _write(
    ring: np.ndarray, latest: np.ndarray, end: int, new: np.ndarray, scope: int
) -> None:
    """Each place is recorded under the 1, 2, 4, 8 and 16 tokens before it."""
    wrap = len(ring) - 1
    for place in range(end, end + len(new)):
        mixed = np.uint64(scope)
        for size in range(1, TAIL + 1):
            mixed = _mixed(mixed, ring[(place - size) & wrap])
            if not size & (size - 1) and new[place - end] >= 0:
                latest[_bucket(mixed, latest)] = place & wrap
        ring[place & wrap] = new[place - end]


@compiled
def _longest(
    ring: np.ndarray, latest: np.ndarray, tail: np.ndarray, scope: int
) -> tuple[int, int]:
    """Where the longest match ends, and its length."""
    best, longest, mixed = 0, 0, np.uint64(scope)
    for size in range(1, TAIL + 1):
        mixed = _mixed(mixed, tail[-size])
        if size & (size - 1):
            continue
        place, length = latest[_bucket(mixed, latest)], 0
        while length < TAIL and (
            0 <= tail[-1 - length] == ring[(place - 1 - length) & (len(ring) - 1)]
        ):
            length += 1
        if length > longest:
            best, longest = place, length
    return best, longest


@compiled
def _follow(
    own: np.ndarray,
    latest: np.ndarray,
    end: int,
    shared: tuple,
    scope: int,
    tail: np.ndarray,
    tokens: np.ndarray,
) -> int:
    """Fill `tokens` with what followed the best match. Gives that match's length."""
    place, length = _longest(own, latest, tail, 0)
    # A match near the end is text that repeats with a short period.
    ring, period = own, max(1, end - place)
    if scope:
        answers, their_latest, scopes = shared
        theirs, longer = _longest(answers, their_latest, tail, scope)
        is_better = longer == TAIL or longer >= max(length + 1, _LEAST_SHARED)
        if is_better and scopes[theirs] == scope:
            ring, place, length, period = answers, theirs, longer, len(tokens)
    for ahead in range(len(tokens)):
        tokens[ahead] = ring[(place + ahead % period) & (len(ring) - 1)]
    return length


@compiled
def _learn(
    own: np.ndarray,
    latest: np.ndarray,
    end: int,
    shared: tuple,
    scope: int,
    new: np.ndarray,
    counts: np.ndarray,
) -> None:
    """Write the new tokens, and count how many of them a match foretold."""
    tail, guess = np.empty(TAIL, np.int64), np.empty(1, np.int64)
    for index, token in enumerate(new):
        for behind in range(1, TAIL + 1):
            tail[-behind] = own[end + index - behind]
        length = _follow(own, latest, end + index, shared, scope, tail, guess)
        counts[0, length] += length > 0 and guess[0] == token
        counts[1, length] += 1
        _write(own, latest, end + index, new[index : index + 1], 0)


@compiled
def _find(
    own: np.ndarray,
    latest: np.ndarray,
    end: int,
    shared: tuple,
    scope: int,
    tails: np.ndarray,
    first: int,
    last: int,
    found: np.ndarray,  # [2, tails, count], to be set: the tokens, then the lengths
) -> None:
    for row in range(first, last):
        tokens, lengths = found[0, row], found[1, row]
        length = _follow(own, latest, end, shared, scope, tails[row], tokens)
        for ahead in range(len(tokens)):
            if tokens[ahead] < 0 or not length:
                tokens[ahead] = length = 0
            else:
                lengths[ahead] = min(length + ahead, TAIL)
