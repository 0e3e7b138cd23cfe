"""Turns vLLM's new request into the one that the drafter follows."""

from vllm import SamplingParams

from vllm_ssd.compat.grammars import grammar_of
from vllm_ssd.compat.runner import NewRequestData, RequestState
from vllm_ssd.link.messages import Constraints, Grammar, Sampling, Scope
from vllm_ssd.link.request import Request
from vllm_ssd.sources.caps import cap_of, end_of


def request_of(
    new: NewRequestData, slot: int, states: RequestState, branches: bool
) -> Request:
    # The numbers may be NumPy's, which msgspec does not encode.
    params, tokens = new.sampling_params, list(map(int, new.prefill_token_ids))
    sampling = Sampling(
        float(params.temperature),
        None if params.seed is None else int(params.seed),
        int(params.top_k) if 0 < params.top_k < states.vocab_size else 0,
        float(params.top_p),
        float(params.min_p),
    )
    prompt_len = int(states.prompt_len.np[slot])
    # Our scheduler stamps these two, and vLLM's warm-up requests have neither.
    scope = getattr(new, "ssd_scope", Scope())
    after = getattr(new, "ssd_grammar_after", [])
    return Request(
        tokens,
        sampling,
        scope,
        started=len(tokens) > prompt_len,
        branches=branches,
        constraints=_constraints(params, prompt_len, states.vocab_size, after),
        cap=cap_of(params, states.num_speculative_steps),
        end=end_of(params, prompt_len, states.max_model_len),
    )


def _constraints(
    params: SamplingParams, prompt_len: int, vocab_size: int, after: list[int]
) -> Constraints | None:
    def known(tokens: list[int] | set[int] | None) -> list[int]:
        return [int(token) for token in tokens or () if 0 <= token < vocab_size]

    bias, grammar = params.logit_bias or {}, grammar_of(params)
    found = Constraints(
        prompt_len,
        float(params.repetition_penalty),
        float(params.frequency_penalty),
        float(params.presence_penalty),
        {token: float(bias[token]) for token in known(list(bias))},
        list(filter(None, map(known, params.bad_words_token_ids or ()))),
        int(params.min_tokens),
        known(params.all_stop_token_ids),
        known(params.allowed_token_ids),
        Grammar(*grammar, after) if grammar else None,
    )
    return found if found.has_penalties or found.allowed or found.grammar else None
