"""Plain `vllm serve` with the README's config, against the same with no drafts.

The weights are random, so that nothing is downloaded. The layers are SmolLM2-135M's, in
bfloat16, so that the engine picks the kernels and graphs that the real model gets.
"""

import json
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, models

from benchmarks.gpu_check.setting import ON_GPU, Figures
from benchmarks.serving import serve, tie_gap

_VOCAB = 49152
_DRAFT_LAYERS, _TARGET_LAYERS = 2, 30
_TOKENS = 96
# Logits here reach about 20, where bfloat16 has steps of 0.125.
_NEAR_TIE = 0.5
# Rounding makes the two disagree on a few tokens, and each also costs those after it.
# A drafter that is broken gets almost none of these models' tokens right.
_LEAST_ACCEPTANCE, _LEAST_SHARE_OF_OUTPUT = 0.6, 0.1


def run() -> Figures:
    folder = Path(tempfile.mkdtemp())
    target, draft = _save_pair(folder)
    spec = {"method": "ssd", "model": draft}
    requests, log = _requests(), folder / "log"
    try:
        with serve(target, log, "--speculative-config", json.dumps(spec)) as server:
            answers = [server.complete(request) for request in requests[:4]]
            with ThreadPoolExecutor(4) as pool:
                answers += pool.map(server.complete, requests[4:])
            tokens = (f"{kind}_tokens" for kind in ("drafted", "side", "accepted"))
            names = (*tokens, "lookups", "hits", "restarts")
            counts = {name: server.metric(f"ssd_{name}_total") for name in names}
        (ready,) = (x for x in log.read_text().splitlines() if ") is ready on" in x)
        chains = [x for x in log.read_text().splitlines() if "verifies chains" in x]
        yield counts | {"drafter": ready.partition("is ready ")[2], "chains": chains}

        with serve(target, log) as plain:
            gaps = [
                tie_gap(plain, request, ours, theirs)
                for request, ours in zip(requests, answers, strict=True)
                if ours != (theirs := plain.complete(request))
            ]
    except Exception:
        yield {"server_log": log.read_text(errors="replace").splitlines()[-200:]}
        raise
    yield {"answers": len(answers), "gaps_where_they_differ": gaps}

    assert all(gap < _NEAR_TIE for gap in gaps), "The tokens are not plain vLLM's."
    assert "without tree attention" not in ready and counts["restarts"] == 0
    assert "in CUDA graphs" in ready or not ON_GPU
    assert not chains and counts["side_tokens"], "The target verified no trees."
    in_line = counts["drafted_tokens"] - counts["side_tokens"]
    assert counts["accepted_tokens"] > _LEAST_ACCEPTANCE * in_line
    assert counts["accepted_tokens"] > _LEAST_SHARE_OF_OUTPUT * _TOKENS * len(answers)


def _requests() -> list[dict[str, Any]]:
    generator = torch.Generator().manual_seed(0)
    return [
        {
            "prompt": torch.randint(_VOCAB, (length,), generator=generator).tolist(),
            "max_tokens": _TOKENS,
            "temperature": seed % 2,
            "seed": seed,
            "ignore_eos": True,
        }
        for seed, length in enumerate((5, 40, 300, 700) * 2)
    ]


def _save_pair(folder: Path) -> tuple[str, str]:
    """The target is the draft followed by layers that add nothing.

    So the model drafts for itself, and yet is slow enough that the defaults do not
    stop drafting.
    """
    torch.manual_seed(0)
    target = transformers.LlamaForCausalLM(_config(_TARGET_LAYERS))
    draft = transformers.LlamaForCausalLM(_config(_DRAFT_LAYERS))
    with torch.no_grad():
        target.lm_head.weight *= 4  # As sure of its next token as a trained model.
        for layer in target.model.layers[_DRAFT_LAYERS:]:
            layer.self_attn.o_proj.weight.zero_()
            layer.mlp.down_proj.weight.zero_()
    draft.load_state_dict(target.state_dict(), strict=False)
    words = models.WordLevel({f"w{n}": n for n in range(_VOCAB)}, unk_token="w0")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words))
    for name, model in (("target", target), ("draft", draft)):
        model.bfloat16().save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)
    return str(folder / "target"), str(folder / "draft")


def _config(layers: int) -> Any:
    return transformers.LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=576,
        intermediate_size=1536,
        num_attention_heads=9,
        num_key_value_heads=3,
        vocab_size=_VOCAB,
        max_position_embeddings=8192,
        # Large enough that the next token depends on the context, not only on the last.
        initializer_range=0.05,
    )
