"""The shapes that are timed, and how."""

import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from transformers import Qwen3Config

Figures = Iterator[dict[str, Any]]

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
K, NODES, PAGE = 7, 16, 16
CONTEXT, LONG_CONTEXT = (2048, 8192) if ON_GPU else (64, 256)

# Layers, hidden size, MLP size, heads and KV heads of Qwen3-32B and Qwen3-0.6B.
TARGET = (64, 5120, 25600, 64, 8) if ON_GPU else (3, 128, 256, 4, 2)
DRAFT = (28, 1024, 3072, 16, 8) if ON_GPU else (2, 64, 128, 4, 2)
HEAD_SIZE, VOCAB = 128, 151936 if ON_GPU else 4096


def checkpoint(shape: tuple[int, ...]) -> str:
    """A folder with a config and no weights, for vLLM's dummy loader."""
    layers, hidden, mlp, heads, kv_heads = shape
    folder = tempfile.mkdtemp()
    Qwen3Config(
        architectures=["Qwen3ForCausalLM"],
        num_hidden_layers=layers,
        hidden_size=hidden,
        intermediate_size=mlp,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        head_dim=HEAD_SIZE,
        vocab_size=VOCAB,
        tie_word_embeddings=shape == DRAFT,
        dtype="bfloat16",
    ).save_pretrained(folder)
    return folder


def wall_us(function: Callable[[], Any], calls: int = 1, repeats: int = 20) -> float:
    """The median microseconds a call, launches and the wait for the device included."""
    times = []
    for _ in range(2 + repeats):
        began = time.perf_counter()
        for _ in range(calls):
            function()
        if ON_GPU:
            torch.cuda.synchronize()
        times.append((time.perf_counter() - began) / calls)
    return round(statistics.median(times[2:]) * 1e6, 1)


def device_us(function: Callable[[], Any]) -> float:
    """As replayed from a CUDA graph, which is how the drafter runs it."""
    if not ON_GPU:
        return wall_us(function)
    function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        function()
    return wall_us(graph.replay, calls=10)
