"""Shows the logits at each place where an answer leaves that of plain vLLM.

The reference is plain vLLM with one request at once.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import harness

from vllm_ssd.measure import prompts
from vllm_ssd.measure.process import Remote

_LOADS, _CANDIDATES = (1, 8), 5


class Token(NamedTuple):
    id: int
    logits: dict[int, float]  # Of the likeliest candidates, by id.


class Logits:
    """An engine that answers greedily. It lives in a `Remote`."""

    def __init__(self, model: str, spec: dict[str, Any] | None) -> None:
        from vllm import LLM

        self._llm = LLM(
            model,
            speculative_config=spec,
            logprobs_mode="raw_logits",
            enable_prefix_caching=False,
            max_model_len=512,
            max_num_seqs=max(_LOADS),
        )

    def answers(
        self, asked: list[list[int]], load: int, max_tokens: int
    ) -> Iterator[list[Token]]:
        from vllm import SamplingParams

        params = SamplingParams(
            temperature=0, max_tokens=max_tokens, logprobs=_CANDIDATES
        )
        for first in range(0, len(asked), load):
            batch = [{"prompt_token_ids": one} for one in asked[first:][:load]]
            for output in self._llm.generate(batch, params, use_tqdm=False):
                (answer,) = output.outputs
                yield [
                    Token(token, {key: one.logprob for key, one in found.items()})
                    for token, found in zip(
                        answer.token_ids, answer.logprobs, strict=True
                    )
                ]


def compare(reference: list[list[Token]], answers: list[list[Token]]) -> None:
    drift = 0.0
    for number, both in enumerate(zip(reference, answers, strict=True)):
        for place, (wanted, found) in enumerate(zip(*both, strict=False)):
            shared = wanted.logits.keys() & found.logits.keys()
            drift = max(
                drift, *(abs(wanted.logits[n] - found.logits[n]) for n in shared)
            )
            if wanted.id != found.id:
                theirs, own = (
                    [one.logits.get(token.id) for token in (wanted, found)]
                    for one in (wanted, found)
                )
                print(
                    f"  Answer {number} differs at token {place}. The two tokens have "
                    f"logits {theirs} in the reference, and {own} here."
                )
                break
    print(f"  On the same text, a candidate's logit differs by at most {drift}.")


def count_ties(answers: list[list[Token]]) -> None:
    tops = [
        sorted(token.logits.values(), reverse=True)[:2]
        for answer in answers
        for token in answer
    ]
    ties = sum(first == second for first, second in tops)
    print(f"The two highest logits are equal at {ties} of {len(tops)} tokens.")


def main() -> None:
    args = harness.parser(__doc__).parse_args()
    chats = [prompts.ask(text) for text in harness.mixed_set(args.prompts, args.each)]
    asked, reference = prompts.tokenize(chats, args.model, {}), None
    for spec in (None, {"method": "ssd", "model": args.draft}):
        with Remote("near_ties:Logits", args.model, spec) as engine:
            for load in _LOADS:
                answers = list(engine.stream("answers", asked, load, args.max_tokens))
                if reference:
                    print(f"{'ssd' if spec else 'Plain'}, {load} at once:", flush=True)
                    compare(reference, answers)
                else:
                    reference = answers
                    count_ties(reference)


if __name__ == "__main__":
    main()
