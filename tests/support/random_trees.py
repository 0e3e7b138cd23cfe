"""Replaces an engine's drafts by random trees, each with the true text hidden in it.

A real drafter puts the truth on its main line far more often than in a side branch.
"""

import random
from collections import namedtuple

import numpy as np
import pytest

from support.engines import tokens_of
from vllm_ssd.tree.drafts import ROW, Drafts
from vllm_ssd.tree.matches import Found

_VOCAB = 49152
Row = namedtuple("Row", ROW.names)


def compare(engine, plain, prompts, params, tolerance=1e-3, **kwargs):
    """The engine gets plain's answers through side branches. Gives its outputs."""
    theirs = plain.generate(prompts, params, **kwargs)
    read = [{"prompt_token_ids": one.prompt_token_ids} for one in theirs]
    hide_in_trees(engine, read, tokens_of(theirs))
    with engine.counting() as grown:
        ours = engine.generate(prompts, params, **kwargs)
    assert_same(ours, theirs, tolerance)
    assert grown["accepted_tokens"] > sum(map(len, tokens_of(ours))) / 5
    return ours


def assert_same(ours, plains, tolerance=1e-3):
    assert tokens_of(ours) == tokens_of(plains), "The tokens are not plain's."
    for a, b in zip(ours, plains, strict=True):
        pairs = a.outputs[0].logprobs or [], b.outputs[0].logprobs or []
        for row, other in zip(*pairs, strict=True):
            found, expected = (
                {t: v.logprob for t, v in x.items()} for x in (row, other)
            )
            is_close = found == pytest.approx(expected, abs=tolerance)
            assert is_close, f"The logprobs {found} are not plain's {expected}."


def hide_in_trees(engine, prompts, outputs):
    """Each prompt goes on as its output does."""
    texts = [
        prompt["prompt_token_ids"] + list(output)
        for prompt, output in zip(prompts, outputs, strict=True)
    ]
    engine.run(lambda llm: llm.collective_rpc(_plant, args=(texts,)))


def _plant(worker, texts):
    if not (proposer := getattr(worker.model_runner.speculator.source, "proposer", 0)):
        return
    rng = random.Random(0)

    def drafts(slots):
        requests, width = [proposer.requests[slot] for slot in slots], proposer._width
        walks = [_walk(rng, request, texts, width) for request in requests]
        walks = np.array(walks, ROW).reshape(-1, 1 + width)
        nothing = np.zeros((len(walks), width), np.int64)
        caps = np.full(len(walks), width)
        return Drafts(walks, Found(nothing, nothing, nothing * 0.0), 0.0, caps)

    proposer._drafts = drafts


def _walk(rng, request, texts, width):
    known = len(request.tokens)
    text = next((text for text in texts if text[:known] == request.tokens), [])
    truth, tip = text[known:], 0
    rows = [Row(0, 0, 0, 0, 1.0, False, False)]
    for row in range(1, width + 1):
        # The first node is wrong, so whatever is accepted lies in a side branch.
        is_true = truth and row > 1 and request.branches and rng.random() < 0.5
        parent = tip if is_true else rng.randrange(row) if request.branches else row - 1
        token = truth.pop(0) if is_true else _wrong(rng, request)
        taken = [one.token for one in rows[1:] if one.parent == parent]
        if not is_true and token in taken + truth[:1] * (parent == tip):
            token = rng.randrange(_VOCAB)  # Siblings differ.
        tip = row if is_true else tip
        rows.append(Row(token, parent, 0, 0, 1 - row / 100, False, False))
    return rows


def _wrong(rng, request):
    """One of the allowed tokens, so that a penalty would show if it were counted."""
    allowed = request.constraints and request.constraints.allowed
    return rng.choice(allowed) if allowed else rng.randrange(_VOCAB)
