"""From the draft's probabilities and the text's matches to what the target will do.

Candidates are sorted into cells, by the draft's probability and by how they stand to
the match. Each cell counts how often its candidates were right against how often that
was expected, and corrects the next ones by that ratio.
"""

from typing import NamedTuple

import numpy as np

from vllm_ssd.tree.compiled import compiled
from vllm_ssd.tree.matches import TAIL

_EDGES = np.array([0.003, 0.01, 0.03, 0.08, 0.16, 0.3, 0.45, 0.6, 0.75, 0.87, 0.95])
# A candidate's kind is 0 if no match bears on it. The token that follows a match has a
# kind from 1 to 5, by the match's length, and a long match's rivals have the last kind.
_KIND_OF_LENGTH = np.array([length.bit_length() for length in range(TAIL + 1)])
_LONG, _RIVAL = 3, 6
# The first guess at a matched token's odds is (probability + _ADDED) * _BOOST.
_BOOST = np.array([1, 1.2, 1.6, 2.5, 4, 6, 1])
_ADDED = np.array([0, 0.005, 0.01, 0.02, 0.03, 0.03, 0])
_CELLS = len(_BOOST) * (len(_EDGES) + 1)
_GUESS_WEIGHT = 3
_MEMORY, _REQUEST_MEMORY = 1500, 32  # In tokens.
_LEAST, _MOST = 1e-4, 0.99


class Evidence(NamedTuple):
    """What is known of each node's candidates. Both are [nodes, candidates]."""

    probs: np.ndarray
    kinds: np.ndarray


@compiled
def merge(
    tokens: np.ndarray,  # [nodes, candidates], best first
    probs: np.ndarray,
    matched: np.ndarray,  # [nodes], the token that follows each node's match
    lengths: np.ndarray,  # [nodes], 0 where there is no match
) -> np.ndarray:
    """Gives each candidate's kind. A matched token that is none replaces the last."""
    kinds = np.zeros(tokens.shape, np.int64)
    for row, length in enumerate(lengths):
        kind, absent = _KIND_OF_LENGTH[length], length > 0
        for rank in range(tokens.shape[1]):
            is_last = rank == tokens.shape[1] - 1
            if absent and is_last and tokens[row, rank] != matched[row]:
                tokens[row, rank], probs[row, rank] = matched[row], 0
            if not probs[row, rank] > 0:  # A broken model gives NaN.
                probs[row, rank] = 0
            if absent and tokens[row, rank] == matched[row]:
                kinds[row, rank], absent = kind, False
            elif kind >= _LONG:
                kinds[row, rank] = _RIVAL
    return kinds


@compiled
def lead_with_matches(
    tokens: np.ndarray, chances: np.ndarray, probs: np.ndarray, kinds: np.ndarray
) -> None:
    """Put a matched token first where it is likelier than the draft's own choice."""
    for row in range(len(tokens)):
        for rank in range(1, tokens.shape[1]):
            if 0 < kinds[row, rank] < _RIVAL and chances[row, rank] > chances[row, 0]:
                for ids in (tokens[row], kinds[row]):
                    ids[0], ids[rank] = ids[rank], ids[0]
                for odds in (chances[row], probs[row]):
                    odds[0], odds[rank] = odds[rank], odds[0]


class Chances:
    def __init__(self, requests: int) -> None:
        self._right, self._expected = np.zeros((2, _CELLS))
        self._ratios = np.ones(_CELLS)
        # The same two counts for each request's first candidates.
        self._records = np.zeros((requests, 2))
        self._reliability = np.ones(requests)

    def start(self, request: int) -> None:
        self._records[request], self._reliability[request] = 0, 1

    def __call__(self, requests: np.ndarray, evidence: Evidence) -> np.ndarray:
        """The chance that the target picks each candidate, if it reaches the node."""
        guess, cells = _first_guess(self._reliability[requests], *evidence)
        return _corrected(guess, cells, self._ratios)

    def observe(
        self, requests: np.ndarray, evidence: Evidence, right: np.ndarray
    ) -> None:
        """`right` marks the candidate that the target picked, if it picked one."""
        guess, cells = _first_guess(self._reliability[requests], *evidence)
        # A request's factor is measured against the uncorrected probabilities. So a
        # useless draft lowers those factors, which forget quickly, and not the cells.
        own = evidence.probs[:, 0]
        fading = (1 - 1 / _REQUEST_MEMORY) ** np.bincount(requests)
        self._records[: len(fading)] *= fading[:, None]
        np.add.at(self._records, requests, np.column_stack((right[:, 0], own)))
        # A request's own record counts only as far as luck cannot explain it.
        hits, expected = self._records[requests].T
        luck, expected = np.sqrt(hits) + 0.3, np.maximum(expected, 1e-6)
        least, most = (hits - luck) / expected, (hits + luck) / expected
        self._reliability[requests] = np.clip(1, least, most)

        kept, cells = (1 - 1 / _MEMORY) ** len(requests), cells.ravel()
        self._right = kept * self._right + np.bincount(cells, right.ravel(), _CELLS)
        self._expected *= kept
        self._expected += np.bincount(cells, guess.ravel(), _CELLS)
        self._ratios = (self._right + _GUESS_WEIGHT) / (self._expected + _GUESS_WEIGHT)


@compiled
def _first_guess(
    reliability: np.ndarray, probs: np.ndarray, kinds: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each candidate's chance before correction, and its cell."""
    guess, cells = np.empty(probs.shape), np.empty(probs.shape, np.int64)
    for row in range(len(probs)):
        total = 1.0
        for rank, kind in enumerate(kinds[row]):
            prob = min(probs[row, rank] * reliability[row], 1.0)
            guess[row, rank] = (prob + _ADDED[kind]) * _BOOST[kind]
            total += guess[row, rank] - prob
            cells[row, rank] = kind * (len(_EDGES) + 1)
            for edge in _EDGES:
                cells[row, rank] += probs[row, rank] > edge
        for rank in range(probs.shape[1]):
            guess[row, rank] /= total
    return guess, cells


@compiled
def _corrected(
    chances: np.ndarray, cells: np.ndarray, ratios: np.ndarray
) -> np.ndarray:
    for row, own in enumerate(chances):
        total = 0.0
        for rank, guess in enumerate(own):
            own[rank] = max(guess * ratios[cells[row, rank]], _LEAST) * (guess > 0)
            total += own[rank]
        for rank in range(len(own)):
            own[rank] /= max(1.0, total / _MOST)
    return chances
