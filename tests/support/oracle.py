"""Checks an engine's drafts against the draft model itself, run by Transformers.

Verification hides a broken drafter: the text stays right, and only speed falls. Drafts
are recorded where they leave `propose`, so this does not depend on how they are made.
"""

from functools import cache
from itertools import takewhile
from typing import NamedTuple

import torch

from support.engines import generate, speculator_of, tokens_of
from vllm_ssd_kernels.noise import gumbel_noise

_NEAR_TIE = 1e-2


class Audit(NamedTuple):
    tokens: list[list[int]]
    drafted: int  # Tokens, leaving out filler and each request's first draft.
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


def _is_the_drafts_own(path, *served):
    return (shortfall(_load(path), *served) < _NEAR_TIE).tolist()


def _record(llm, prompts, params):
    speculator, served = speculator_of(llm), []
    propose, states = speculator.propose, speculator._states

    def propose_and_record(batch, *args, **kwargs):
        drafts = propose(batch, *args, **kwargs)
        temperatures, seeds = args[8:10]
        for slot, row in zip(batch.idx_mapping_np, drafts.tolist(), strict=True):
            text = states.all_token_ids.gpu[slot, : states.total_len.gpu[slot]].tolist()
            draft = list(takewhile(text[-1].__ne__, row))
            # Nobody waits for a first draft, so that may be a guess from the text.
            if draft and len(text) > states.prompt_len.np[slot] + 1:
                served.append(
                    (text, draft, float(temperatures[slot]), int(seeds[slot]))
                )
        return drafts

    speculator.propose = propose_and_record
    try:
        return tokens_of(generate(llm, prompts, params)), served
    finally:
        speculator.propose = propose
