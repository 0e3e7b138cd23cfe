"""Follows a request's grammar along any path from its committed text."""

import logging
from concurrent.futures import Future
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from vllm_ssd.compat.grammars import Automaton

logger = logging.getLogger("vllm.ssd")

_MOST_SPELLINGS = 64  # With more tokens allowed, they cannot all begin one string.


class Follower:
    def __init__(
        self, compiled: "Future[Automaton]", text: list[int], at: int, after: list[int]
    ) -> None:
        """The grammar holds for `text` from `at` on, once the tokens `after` are past.

        `text` is the request's own list, which grows as tokens are committed.
        """
        self.compiled, self._text, self._at, self._after = compiled, text, at, after
        self._path: list[int] = []  # What the automaton has taken in after `_at`.
        self._is_lost = False

    def mask(self, path: list[int]) -> np.ndarray | None:
        """A bit for each token that may follow the path, or None if any may."""
        try:
            return None if self._is_lost else self._mask(self.compiled.result(), path)
        except Exception as error:  # One request's grammar must not end the drafter.
            logger.error("SSD drafts without a request's grammar: %r", error)
            self._is_lost = True
            return None

    def _mask(self, automaton: "Automaton", path: list[int]) -> np.ndarray | None:
        if self._after:
            self._skip_reasoning()
        if self._after:
            whole = self._text[self._at :] + path
            if (end := _end_of(self._after, whole)) is None:
                return None
            path = whole[end:]
        elif new := self._text[self._at :]:
            # The target kept to another grammar than this, or the grammar is over.
            self._is_lost = not self._go(automaton, new)
            self._at, self._path = len(self._text), []
        is_allowed = not self._is_lost and self._go(automaton, path)
        return automaton.mask() if is_allowed else None

    def forced(self, path: list[int], most: int) -> list[int]:
        """The tokens of the text that must follow the path, each as long as may be."""
        tokens: list[int] = []
        while len(tokens) < most and (mask := self.mask(path + tokens)) is not None:
            if not 0 < np.count_nonzero(mask) <= _MOST_SPELLINGS:
                break
            (allowed,) = np.unpackbits(mask, bitorder="little").nonzero()
            spellings = self.compiled.result().spellings(allowed.tolist())
            longest = max(spellings, key=len)
            if not all(map(longest.startswith, spellings)):
                break
            tokens.append(spellings[longest])
        return tokens

    def _skip_reasoning(self) -> None:
        if (end := _end_of(self._after, self._text[self._at :])) is None:
            self._at = max(self._at, len(self._text) + 1 - len(self._after))
        else:
            self._at, self._after = self._at + end, []

    def _go(self, automaton: "Automaton", path: list[int]) -> bool:
        """False if the grammar refuses the path, or ends on it."""
        shared = min(len(self._path), len(path))
        while self._path[:shared] != path[:shared]:
            shared -= 1
        automaton.take_back(len(self._path) - shared)
        del self._path[shared:]
        for token in path[shared:]:
            if not automaton.take(token):
                return False
            self._path.append(token)
        return not automaton.has_ended


def _end_of(marker: list[int], tokens: list[int]) -> int | None:
    ends = range(len(marker), len(tokens) + 1)
    return next(
        (end for end in ends if tokens[end - len(marker) : end] == marker), None
    )
