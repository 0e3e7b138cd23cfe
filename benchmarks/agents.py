"""Answers under a JSON schema, and answers given before. Other flags go to `bench`."""

import argparse
from collections import Counter
from typing import Any

import harness

from vllm_ssd.measure import race
from vllm_ssd.measure.engine import TimedEngine


def _object(**properties: Any) -> dict[str, Any]:
    required = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties} | required


_TEXT = {"type": "string"}
_QUANTITY = _object(description=_TEXT, value={"type": "number"}, unit=_TEXT)
_SCHEMA = _object(
    topic=_TEXT,
    difficulty={"enum": ["easy", "medium", "hard"]},
    known_quantities={"type": "array", "items": _QUANTITY},
    question_asked=_TEXT,
)


class SchemaEngine(TimedEngine):
    def __init__(self, *args: Any) -> None:
        from vllm.sampling_params import StructuredOutputsParams

        super().__init__(*args)
        self.sampling["structured_outputs"] = StructuredOutputsParams(json=_SCHEMA)


def recall(args: argparse.Namespace) -> int:
    from vllm import LLM, SamplingParams

    import vllm_ssd

    spec = {"method": "ssd", "model": args.draft}
    llm = LLM(args.model, speculative_config=spec, max_model_len=1024, max_num_seqs=1)
    params = SamplingParams(temperature=0, max_tokens=args.max_tokens)
    turns = {"first": "ours", "again": "ours", "under another salt": "theirs"}
    totals = {turn: Counter[str]() for turn in turns}
    llm.generate("Hello", params, use_tqdm=False)
    for text in harness.mixed_set(args.prompts, args.each):
        chat = [{"role": "user", "content": text}]
        prompt = llm.get_tokenizer().apply_chat_template(
            chat, add_generation_prompt=True, tokenize=False
        )
        for turn, salt in turns.items():
            before = vllm_ssd.stats(llm)
            llm.generate({"prompt": prompt, "cache_salt": salt}, params, use_tqdm=False)
            after = vllm_ssd.stats(llm)
            for key in ("drafter_passes", "steps", "step_seconds"):
                totals[turn][key] += after[key] - before[key]
    for turn, total in totals.items():
        print(f"{turn}:", ", ".join(f"{n:.0f} {key}" for key, n in total.items()))
    return 0


def main() -> int:
    parser = harness.parser(__doc__)
    parser.add_argument("--recall", action="store_true", help="count repeats' passes")
    parser.set_defaults(sets=["json"])
    args, flags = parser.parse_known_args()
    if args.recall:
        return recall(args)
    race.ENGINE = "agents:SchemaEngine"
    return harness.run("bench", args, *flags)


if __name__ == "__main__":
    raise SystemExit(main())
