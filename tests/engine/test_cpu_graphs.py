"""The drafter as a CPU runs it by default: bfloat16, compiled, and in graphs."""

import os

import numpy as np
import pytest
import torch
from support.engines import REAL_CLOCK, Host
from support.models import VOCAB

from vllm_ssd.config.options import Options
from vllm_ssd.drafter.rows import Draws, Rows
from vllm_ssd.link.messages import Load
from vllm_ssd_kernels import native

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        "TRITON_INTERPRET" not in os.environ or not native.LANES,
        reason="needs the portable platform and AVX2",
    ),
]


def load_model(path):
    from vllm_ssd.drafter.model.engine import DraftEngine
    from vllm_ssd.drafter.model.model import DraftModel

    args = {"model": path, "dtype": "bfloat16", "max_model_len": 160}
    args |= {"max_num_batched_tokens": 40, "max_num_seqs": 40}
    args |= {"gpu_memory_utilization": 0.1}
    load = Load(args, Options(), 2, 4, 1 << 26, VOCAB, False)
    model = DraftModel(load, DraftEngine(load))
    model.table.put(0, 0, [1, 2, 3])
    with torch.inference_mode():
        model.warm_up()
    return model


def scores(model, count, has_graphs):
    """Of one node, which is read with so many committed tokens before it."""
    model._graphs.kind = "CPU" if has_graphs else None
    tokens = np.random.default_rng(count).integers(VOCAB, size=count + 1)
    trees, positions = np.zeros_like(tokens), np.arange(count + 1)
    slots = model.table.slots(trees[:-1], positions[:-1])
    rows = Rows(trees, tokens, positions, slots, np.full((1, 9), 2), trees[:1])
    drawn = Draws(np.zeros((5, 1), np.int64), np.zeros((3, 1), np.float32), False)
    with torch.inference_mode():
        return [one.tolist() for one in model.read(rows, drawn)[:2]]


def compare(model):
    """For each size of pass, its scores from a graph and from the model itself."""
    sizes = 0, 2, 4, 10, 20, 31, 36
    pairs = [[scores(model, n, on) for on in (True, False)] for n in sizes]
    return pairs, len(model._graphs._graphs)


def test_a_graph_gives_the_models_own_scores_before_and_after_a_reload(tiny):
    first, second = tiny("qwen3"), tiny("qwen3", error=0.5)
    with Host(lambda: load_model(first), REAL_CLOCK) as host:
        assert "in CPU graphs" in host.run(lambda model: model.describe())
        at_start = host.run(lambda model: len(model._graphs._graphs))
        before, graphs = host.run(compare)
        assert graphs == at_start

        def reload(model):
            model._graphs.kind = "CPU"
            with torch.inference_mode():
                model.reload(second)

        host.run(reload)
        after, graphs = host.run(compare)
    assert graphs == at_start and all(graphed == run for graphed, run in before + after)
    assert len({str(graphed) for graphed, _ in before + after}) == 14


@pytest.mark.long
def test_the_graphs_can_be_turned_off(tiny):
    folder, env = tiny("qwen3"), REAL_CLOCK | {"VLLM_SSD_CPU_GRAPHS": "0"}
    with Host(lambda: load_model(folder), env) as host:
        assert host.run(lambda model: model.engine.graph_kind) is None
