"""Trains an EAGLE-3 head on the target's own answers, on a CPU.

python -m benchmarks.head FOLDER
"""

import argparse
import ctypes
import json
import random
import time
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM

from benchmarks.head import TARGET, prompts
from benchmarks.head.eagle3 import Eagle3, layers_read
from vllm_ssd.measure.download import download
from vllm_ssd.measure.prompts import ask, tokenize

_MAX_TOKENS, _VOCAB, _DEPTH, _BATCH, _RATE = 128, 8192, 2, 12, 2e-3
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # From glibc's malloc.h.
_PRODUCTS = torch.ops.aten.mm.default, torch.ops.aten.addmm.default
_SYSTEM_TOKENS = 24  # Every text begins with the same ones, which are not scored.


class _Batch(NamedTuple):
    tokens: Tensor  # [texts, positions], and -1 after a text's end
    states: Tensor  # What the head reads.
    last: Tensor  # What the target's output layer reads.


class _Float32Products(TorchDispatchMode):
    """On a CPU with no instructions for bfloat16, PyTorch multiplies matrices of it
    many times slower than those of float32."""

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if op in _PRODUCTS and args[0].dtype == torch.bfloat16:
            return op(*(one.float() for one in args), **kwargs or {}).bfloat16()
        return op(*args, **kwargs or {})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--answers", type=int, default=1200)
    parser.add_argument("--epochs", type=int, default=3)
    args, began = parser.parse_args(), time.monotonic()
    download(TARGET)
    args.folder.mkdir(parents=True, exist_ok=True)
    saved = args.folder / f"answers-{args.answers}.jsonl"
    if not saved.exists():
        saved.write_text("\n".join(map(json.dumps, _answers(args.answers))))
    texts = sorted(map(json.loads, saved.read_text().splitlines()), key=len)

    # Without these, half of the time goes to faulting in each large tensor's pages.
    ctypes.CDLL(None).mallopt(_M_MMAP_MAX, 0)
    ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, -1)
    torch.manual_seed(0)
    has_bfloat16 = torch.cpu.get_capabilities().get("avx512_bf16")
    with nullcontext() if has_bfloat16 else _Float32Products():
        _make_head(texts, args.epochs, args.folder)
    tokens, minutes = sum(map(len, texts)), (time.monotonic() - began) / 60
    print(f"{tokens:,} tokens, {minutes:.0f} minutes")


def _make_head(texts: list[list[int]], epochs: int, folder: Path) -> None:
    target = AutoModelForCausalLM.from_pretrained(TARGET, dtype=torch.bfloat16)
    target.requires_grad_(False)
    batches = [
        _read(target, texts[first : first + _BATCH])
        for first in range(0, len(texts), _BATCH)
    ]
    # The tokenizer's low ids are its commoner tokens, and fill what the texts leave.
    size, seen = target.config.vocab_size, [token for text in texts for token in text]
    counts = torch.tensor(seen).bincount(minlength=size)
    ids = counts.argsort(descending=True, stable=True)[:_VOCAB].sort().values
    output = target.lm_head.weight[ids]
    _train(target, output, batches, epochs).save(folder, (ids, output))


def _answers(count: int) -> list[list[int]]:
    from vllm import LLM, SamplingParams

    asked = tokenize([ask(text) for text in prompts.make(count)], TARGET, {})
    llm = LLM(TARGET, max_model_len=512, max_num_seqs=128, enforce_eager=True)
    params = [
        SamplingParams(temperature=0.7, seed=seed, max_tokens=_MAX_TOKENS)
        for seed in range(count)
    ]
    outputs = llm.generate([{"prompt_token_ids": one} for one in asked], params)
    return [[*one.prompt_token_ids, *one.outputs[0].token_ids] for one in outputs]


def _read(target: Any, texts: list[list[int]]) -> _Batch:
    tokens = pad_sequence([torch.tensor(text) for text in texts], True, -1)
    found = target.model(tokens.clamp(min=0), output_hidden_states=True)
    states = [found.hidden_states[layer] for layer in layers_read(target.config)]
    return _Batch(tokens, torch.cat(states, dim=-1), found.last_hidden_state)


def _train(target: Any, output: Tensor, batches: list[_Batch], epochs: int) -> Eagle3:
    head, rng = Eagle3(target.config), random.Random(0)
    head.norm.weight.data.copy_(target.model.norm.weight / 2)
    # The target's states differ in size by orders of magnitude, so they are scaled.
    sample = [one.states[:, _SYSTEM_TOKENS:].flatten(0, 1) for one in batches[::10]]
    scale = torch.cat(sample).float().square().mean(0).rsqrt()
    matrices, gains = ([p for p in head.parameters() if p.ndim == n] for n in (2, 1))
    optimizers = [
        torch.optim.Muon(matrices, _RATE, adjust_lr_fn="match_rms_adamw"),
        torch.optim.Adam(gains, _RATE),
    ]
    schedules = [
        torch.optim.lr_scheduler.LinearLR(one, 1, 0, epochs * len(batches))
        for one in optimizers
    ]
    for epoch in range(epochs):
        losses = []
        for batch in rng.sample(batches, len(batches)):
            scaled = batch._replace(states=batch.states * scale)
            with torch.autocast("cpu", torch.bfloat16):
                loss = _loss(head, target, output, scaled)
            loss.backward()
            for optimizer, schedule in zip(optimizers, schedules, strict=True):
                optimizer.step()
                optimizer.zero_grad()
                schedule.step()
            losses.append(loss.item())
        print(f"Epoch {epoch + 1}: loss {sum(losses) / len(losses):.3f}", flush=True)
    head.fc.weight.data *= scale
    return head


def _loss(head: Eagle3, target: Any, output: Tensor, batch: _Batch) -> Tensor:
    """The cross-entropy with the target's distribution, at each depth."""
    embeds = target.model.embed_tokens(batch.tokens.clamp(min=0))
    wanted, losses = (batch.last @ output.T).softmax(-1), []
    for depth, drafted in enumerate(head.unroll(batch.states, embeds, _DEPTH), 1):
        ahead = slice(depth, depth + drafted.shape[1])
        is_scored = batch.tokens[:, ahead] >= 0
        is_scored[:, :_SYSTEM_TOKENS] = False
        logits = drafted[is_scored] @ output.T
        losses.append(nn.functional.cross_entropy(logits, wanted[:, ahead][is_scored]))
    return torch.stack(losses).mean()


if __name__ == "__main__":
    main()
