"""Checks an engine's drafts against the draft model itself, run by Transformers.

Verification hides a broken drafter: the text stays right, and only speed falls. Drafts
are recorded where they leave `propose`, so this does not depend on how they are made.
"""

from functools import cache
from typing import NamedTuple

import torch

from support.engines import generate, proposer_of, tokens_of
from vllm_ssd_kernels.noise import gumbel_noise

_NEAR_TIE = 1e-2


class Audit(NamedTuple):
    tokens: list[list[int]]
    drafted: int  # Tokens, leaving out filler and what a match may have given.
    fidelity: float  # The share of those that the draft model would have drafted.


def audit(engine, draft, prompts, params):
    """For requests that are greedy, or sampled with nothing but a temperature."""
    tokens, served = engine.run(_record, prompts, params)
    right = [ok for one in served for ok in _is_the_drafts_own(draft, *one)]
    return Audit(tokens, len(right), sum(right) / max(1, len(right)))


def scores(model, tokens, temperature, seed, rows=1):
    """vLLM's sampling rule at the last positions, with nothing cached."""
    with torch.no_grad():
        logits = model(torch.tensor([tokens]), logits_to_keep=rows).logits[0]
    if not temperature:
        return logits
    positions = torch.arange(len(tokens) - rows, len(tokens))
    seeds = torch.full_like(positions, seed)
    return logits / temperature + gumbel_noise(seeds, positions, logits.shape[1])


def shortfall(model, text, draft, temperature, seed):
    """For each draft token, how far its score is below that of the model's choice."""
    all_scores = scores(model, text + draft[:-1], temperature, seed, len(draft))
    return all_scores.amax(dim=1) - all_scores[range(len(draft)), draft]


@cache
def _load(path):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)


def _is_the_drafts_own(path, text, draft, *noise):
    """A token that follows an earlier match may be the text's, and is not judged."""
    right = (shortfall(_load(path), text, draft, *noise) < _NEAR_TIE).tolist()
    whole = text + draft
    return [
        ok
        for at, ok in enumerate(right, len(text))
        if whole[at - 1] not in whole[: at - 1]
    ]


def _record(llm, prompts, params):
    proposer, served = proposer_of(llm), []
    propose = proposer.propose

    def propose_and_record(batch, *args):
        _, drafts, counts = result = propose(batch, *args)
        for one, tokens, count in zip(batch, drafts.rows["token"], counts, strict=True):
            request = proposer.requests[one.slot]
            if draft := tokens[1 : 1 + count][~request.draft["is_side"]].tolist():
                noise = request.sampling.temperature, one.seed
                served.append((list(request.tokens), draft, *noise))
        return result

    proposer.propose = propose_and_record
    try:
        return tokens_of(generate(llm, prompts, params)), served
    finally:
        del proposer.propose
