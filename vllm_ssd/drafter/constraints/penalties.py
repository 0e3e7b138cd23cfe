"""What a request's options do to its logits, along the path to each node."""

from typing import NamedTuple

import numpy as np

from vllm_ssd.link.messages import Constraints

BANNED = 1e9  # Taken off a logit. With infinity, a row could become NaN.


class Changes(NamedTuple):
    """For each node and token: add the bias, shrink by the scale, take off the rest."""

    tokens: np.ndarray  # [tokens]
    bias: np.ndarray  # [tokens]
    scale: np.ndarray  # [nodes, tokens]
    penalty: np.ndarray  # [nodes, tokens]


class Penalties:
    def __init__(self, given: Constraints, text: list[int], vocab_size: int) -> None:
        """`text` is the request's own list, which grows as tokens are committed."""
        self._given, self._text, self._counted = given, text, given.prompt_len
        self._counts_answer = bool(given.frequency or given.presence)
        self._counts_answer |= given.repetition != 1
        self._bias, self._counts = np.zeros((2, vocab_size), np.float32)
        self._in_prompt, self._is_changed = np.zeros((2, vocab_size), bool)
        prompt = np.array(text[: given.prompt_len] * (given.repetition != 1), np.int64)
        self._in_prompt[prompt[prompt < vocab_size]] = True
        self._bias[list(given.bias)] = list(given.bias.values())
        self._stops = given.stops * (given.min_tokens > 0)
        # [words, longest], with each word at the end of its row and -1 before it.
        longest = max(map(len, given.bad_words), default=1)
        words = [[-1] * (longest - len(word)) + word for word in given.bad_words]
        self._words = np.array(words, np.int64).reshape(-1, longest)
        self._is_changed[[*given.bias, *self._stops, *self._words[:, -1]]] = True
        self._is_changed |= self._in_prompt

    def after(self, paths: np.ndarray) -> Changes:
        """`paths` is [nodes, depth]: the tokens after the text, and then -1."""
        given, (rows, levels) = self._given, (paths >= 0).nonzero()
        self._count_new_tokens()
        is_changed = self._is_changed.copy()
        is_changed[paths[rows, levels]] |= self._counts_answer
        (tokens,) = is_changed.nonzero()
        counts = np.tile(self._counts[tokens], (len(paths), 1))
        if self._counts_answer:
            np.add.at(counts, (rows, tokens.searchsorted(paths[rows, levels])), 1)
        scale = np.where(self._in_prompt[tokens] | (counts > 0), given.repetition, 1)
        penalty = given.frequency * counts + given.presence * (counts > 0)

        depths = (paths >= 0).sum(axis=1)
        is_early = len(self._text) + depths < given.prompt_len + given.min_tokens
        penalty[np.ix_(is_early, tokens.searchsorted(self._stops))] = BANNED
        nodes, words = self._words_begun(paths, depths).nonzero()
        penalty[nodes, tokens.searchsorted(self._words[words, -1])] = BANNED
        return Changes(tokens, self._bias[tokens], scale, penalty)

    def _count_new_tokens(self) -> None:
        new, self._counted = self._text[self._counted :], len(self._text)
        if self._counts_answer:
            np.add.at(self._counts, new, 1)
            self._is_changed[new] = True

    def _words_begun(self, paths: np.ndarray, depths: np.ndarray) -> np.ndarray:
        """[nodes, words]: whether the answer ends with all but a word's last token."""
        starts = self._words[:, :-1]
        size, text = starts.shape[1], self._text
        answer = text[max(self._given.prompt_len, len(text) - size) :]
        before = np.array([-1] * (size - len(answer)) + answer, np.int64)
        whole = np.hstack((np.tile(before, (len(paths), 1)), paths))
        tails = np.take_along_axis(whole, depths[:, None] + np.arange(size), axis=1)
        return ((tails[:, None] == starts) | (starts < 0)).all(axis=2)
