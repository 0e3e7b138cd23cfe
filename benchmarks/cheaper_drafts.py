"""How often the draft would still pick the target's token, if its pass read less.

It is tried with rounded weights, and with only the first part of its vocabulary and the
prompt's own tokens. A tokenizer that merges pairs numbers common tokens first.
"""

import harness
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from vllm_ssd.measure.process import Remote
from vllm_ssd.measure.race import ENGINE
from vllm_ssd.measure.records import Answer

_ROUNDINGS = {"8 bits": (8, None), "4 bits, in groups of 32": (4, 32)}
_SHARES = 1, 1 / 3, 1 / 6  # Of the vocabulary.


def rounded(weight: torch.Tensor, bits: int, group: int | None) -> torch.Tensor:
    groups = weight.reshape(-1, group or weight.shape[1])
    low, high = groups.aminmax(dim=1, keepdim=True)
    step = (high - low) / (2**bits - 1)
    return (((groups - low) / step).round() * step + low).view_as(weight)


@torch.no_grad()
def agreement(
    draft: str, bits: int, group: int | None, texts: list[tuple[list[int], list[int]]]
) -> list[float]:
    model = AutoModelForCausalLM.from_pretrained(draft, dtype=torch.float32)
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight = torch.nn.Parameter(rounded(layer.weight, bits, group))
    right = torch.zeros(len(_SHARES))
    for prompt, answer in texts:
        text = torch.tensor([prompt + answer[:-1]])
        logits = model(text, logits_to_keep=len(answer)).logits[0]
        for index, share in enumerate(_SHARES):
            is_out = torch.arange(logits.shape[1]) >= share * logits.shape[1]
            is_out[prompt] = False
            picked = logits.masked_fill(is_out, -torch.inf).argmax(dim=1)
            right[index] += (picked == torch.tensor(answer)).sum()
    return (right / sum(len(answer) for _, answer in texts)).tolist()


def main() -> None:
    args = harness.parser(__doc__).parse_args()
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    prompts = [
        tokenizer.apply_chat_template(
            [{"role": "user", "content": text}],
            add_generation_prompt=True,
            return_dict=False,
        )
        for text in harness.mixed_set(args.prompts, args.each)
    ]
    engine_args = {"enforce_eager": True, "max_model_len": 512}
    with Remote(ENGINE, args.model, None, engine_args) as target:
        request = dict(enumerate(prompts)), len(prompts), args.max_tokens, 0.0
        answers = [
            a for a in target.stream("answer", *request) if isinstance(a, Answer)
        ]
    texts = [(prompts[answer.prompt], answer.tokens) for answer in answers]
    for name, rounding in _ROUNDINGS.items():
        for share, rate in zip(
            _SHARES, agreement(args.draft, *rounding, texts), strict=True
        ):
            print(f"{name}, {share:.0%} of the vocabulary: {rate:.1%}")


if __name__ == "__main__":
    main()
