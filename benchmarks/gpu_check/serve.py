"""Plain `vllm serve` with the README's configs, against the same with no drafts.

The weights are random, so that nothing is downloaded. The layers are SmolLM2-135M's, in
bfloat16, so that the engine picks the kernels and graphs that the real model gets.
"""

import json
import tempfile
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, models

from benchmarks.gpu_check.setting import ON_GPU, Figures
from benchmarks.head.eagle3 import Eagle3
from benchmarks.serving import serve, tie_gap

_VOCAB = 49152
_DRAFT_LAYERS, _TARGET_LAYERS = 2, 30
_TOKENS = 96
# Logits reach about 5 times the sharpness, and bfloat16 rounds them to 1 part in 160.
_NEAR_TIE = 0.125
# Rounding makes the two disagree on a few tokens, and each also costs those after it.
# A drafter that is broken gets almost none of these models' tokens right.
_LEAST_ACCEPTANCE, _LEAST_SHARE_OF_OUTPUT = 0.6, 0.1


def with_a_draft_model() -> Figures:
    """The model drafts for itself, and yet is slow enough that the defaults do not
    stop drafting. It is as sure of its next token as a trained model."""
    folder, sharpness = Path(tempfile.mkdtemp()), 4
    target = _target(sharpness)
    draft = transformers.LlamaForCausalLM(_config(_DRAFT_LAYERS))
    draft.load_state_dict(target.state_dict(), strict=False)
    paths = _save(target, folder / "target"), _save(draft, folder / "draft")
    counts, log = yield from _compare(*paths, sharpness, temperatures=(0, 1))

    (ready,) = (line for line in log if ") is ready on" in line)
    yield {"drafter": ready.partition("is ready ")[2]}
    assert "without tree attention" not in ready and counts["restarts"] == 0
    assert "in CUDA graphs" in ready or not ON_GPU
    in_line = counts["drafted_tokens"] - counts["side_tokens"]
    assert counts["accepted_tokens"] > _LEAST_ACCEPTANCE * in_line


def with_a_head() -> Figures:
    """The head knows nothing, and the target is unsure. So the noise often decides,
    and the head is right if it draws with the target's."""
    folder, sharpness = Path(tempfile.mkdtemp()), 1
    target = _target(sharpness)
    head = Eagle3(target.config)
    head.norm.weight.data *= 0.1
    paths = _save(target, folder / "target"), head.save(folder / "head")
    yield from _compare(*paths, sharpness, temperatures=(1, 1.5))


def _compare(
    target: str, draft: str, sharpness: float, temperatures: tuple[float, float]
) -> Generator[dict[str, Any], None, tuple[dict[str, float], list[str]]]:
    """Checks what every draft must do. Gives the metrics and the log under `ssd`."""
    spec = {"method": "ssd", "model": draft}
    requests, log = _requests(temperatures), Path(target).with_name("log")
    try:
        with serve(target, log, "--speculative-config", json.dumps(spec)) as server:
            answers = [server.complete(request) for request in requests[:4]]
            with ThreadPoolExecutor(4) as pool:
                answers += pool.map(server.complete, requests[4:])
            tokens = (f"{kind}_tokens" for kind in ("drafted", "side", "accepted"))
            names = (*tokens, "lookups", "hits", "restarts")
            counts = {name: server.metric(f"ssd_{name}_total") for name in names}
        lines = log.read_text().splitlines()
        chains = [line for line in lines if "verifies chains" in line]
        yield counts | {"shape": [line for line in lines if "SSD verifies" in line]}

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

    near_tie = _NEAR_TIE * sharpness
    assert all(gap < near_tie for gap in gaps), "The tokens are not plain vLLM's."
    assert not chains and counts["side_tokens"], "The target verified no trees."
    assert counts["accepted_tokens"] > _LEAST_SHARE_OF_OUTPUT * _TOKENS * len(answers)
    return counts, lines


def _requests(temperatures: tuple[float, float]) -> list[dict[str, Any]]:
    generator = torch.Generator().manual_seed(0)
    return [
        {
            "prompt": torch.randint(_VOCAB, (length,), generator=generator).tolist(),
            "max_tokens": _TOKENS,
            "temperature": temperatures[seed % 2],
            "seed": seed,
            "ignore_eos": True,
        }
        for seed, length in enumerate((5, 40, 300, 700) * 2)
    ]


def _target(sharpness: float) -> Any:
    """A draft's layers, followed by layers that add nothing."""
    torch.manual_seed(0)
    target = transformers.LlamaForCausalLM(_config(_TARGET_LAYERS))
    with torch.no_grad():
        target.lm_head.weight *= sharpness
        for layer in target.model.layers[_DRAFT_LAYERS:]:
            layer.self_attn.o_proj.weight.zero_()
            layer.mlp.down_proj.weight.zero_()
    return target


def _save(model: Any, folder: Path) -> str:
    words = models.WordLevel({f"w{n}": n for n in range(_VOCAB)}, unk_token="w0")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words))
    model.bfloat16().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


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
