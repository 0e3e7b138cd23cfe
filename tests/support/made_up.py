"""Endless made-up texts, and a draft model that often guesses them right."""

from functools import cache

import numpy as np

from vllm_ssd.measure.replay import MAX_LEN, RecordedModel
from vllm_ssd.tree.grower import CHILDREN

VOCAB = 1_000_000


@cache
def text(seed):
    """The target's tokens, and at each position the draft's guesses for the next."""
    rng = np.random.default_rng(seed)
    first = rng.beta(1.2, 0.4, (MAX_LEN, 1)).clip(0.1, 0.98)
    probs = np.hstack((first, (1 - first) * 0.35 * 0.5 ** np.arange(CHILDREN - 1)))
    guesses = rng.integers(VOCAB, size=(MAX_LEN, CHILDREN + 1))
    ranks = (rng.random((MAX_LEN, 1)) > probs.cumsum(axis=1)).sum(axis=1)
    return [0, *guesses[range(MAX_LEN), ranks].tolist()], guesses[:, :-1], probs


def model_for(load, is_gpu):
    return RecordedModel(load, is_gpu, lambda seed, at: [x[at] for x in text(seed)[1:]])
