"""How often a draft's first choice is accepted at temperature 1, under each verifier.

The ratio test's rate is the most that any exact verifier gets from one drawn token.
Coupled verification is tried with the draft's logits scaled before the noise is added.
"""

import harness
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

_SCALES = 0.8, 0.9, 1.0, 1.1, 1.2, 1.5
_DRAWS = 500  # Of the noise, at each position.
_CANDIDATES = 256  # The tokens that either model finds likeliest.


def coupled_rate(target: Tensor, draft: Tensor, scale: float) -> float:
    """Both hold logits by position. Every scale meets the same noise."""
    torch.manual_seed(0)
    likeliest = target.log_softmax(1).maximum(draft.log_softmax(1)).topk(_CANDIDATES)
    target, draft = (one.gather(1, likeliest.indices) for one in (target, draft))
    agreed = 0.0
    for _ in range(_DRAWS):
        noise = -torch.empty_like(target).exponential_().log()
        is_same = (target + noise).argmax(1) == (scale * draft + noise).argmax(1)
        agreed += is_same.float().mean().item()
    return agreed / _DRAWS


@torch.no_grad()
def main() -> None:
    args = harness.parser(__doc__).parse_args()
    texts = harness.mixed_set(args.prompts, args.each)
    tokenizer = AutoTokenizer.from_pretrained(args.model, padding_side="left")
    asked = tokenizer.apply_chat_template(
        [[{"role": "user", "content": text}] for text in texts],
        add_generation_prompt=True,
        padding=True,
        return_tensors="pt",
    )
    models = [AutoModelForCausalLM.from_pretrained(n) for n in (args.model, args.draft)]
    torch.manual_seed(0)
    sampled = models[0].generate(
        **asked, do_sample=True, top_k=0, max_new_tokens=args.max_tokens
    )
    answers = sampled[:, asked["input_ids"].shape[1] :]
    ends = answers == tokenizer.eos_token_id
    is_in_answer = ends.cumsum(1) <= ends
    mask = torch.cat([asked["attention_mask"], is_in_answer], dim=1)[:, :-1]
    target, draft = (
        model(sampled[:, :-1], mask, logits_to_keep=answers.shape[1])
        .logits[is_in_answer]
        .float()
        for model in models
    )
    overlap = target.softmax(1).minimum(draft.softmax(1)).sum(1).mean()
    print(f"Over {len(target)} tokens, the ratio test accepts {overlap:.1%}.")
    for scale in _SCALES:
        print(f"Coupled, scaled by {scale}: {coupled_rate(target, draft, scale):.1%}")


if __name__ == "__main__":
    main()
