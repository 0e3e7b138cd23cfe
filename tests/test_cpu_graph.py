"""A replay must give what running the function again would."""

import numpy as np
import pytest
import torch

from vllm_ssd.drafter.graphs import Graphs
from vllm_ssd_kernels import native
from vllm_ssd_kernels.int8_linear import Int8Linear

pytestmark = pytest.mark.skipif(not native.LANES, reason="needs AVX2")


def inputs(count):
    return np.random.default_rng(0).normal(size=(count, 3, 64)).astype(np.float32)


def test_operators_views_and_c_kernels_are_replayed_without_python():
    torch.manual_seed(0)
    linear, bias = Int8Linear(torch.randn(64, 64).bfloat16()), torch.randn(64)
    calls = []

    def function(x):
        calls.append(x)
        y = linear(linear(x.bfloat16(), bias).relu(), None)
        return y[:, ::2].float().mul_(x.T[0].sum()).sort().values

    graphs = Graphs(torch.device("cpu"), "CPU")
    replayed = [graphs.run(function, (), [x]).clone() for x in inputs(4)]
    assert len(calls) == 2 and graphs.kind == "CPU"
    for x, result in zip(inputs(4), replayed, strict=True):
        assert torch.equal(result, function(torch.from_numpy(x)))


@pytest.mark.parametrize(
    "function", [lambda x: x * float(x[0, 0]), lambda x: (x > 0).nonzero()]
)
def test_a_function_that_reads_its_input_is_run_each_time(function):
    graphs = Graphs(torch.device("cpu"), "CPU")
    for x in inputs(3):
        assert torch.equal(graphs.run(function, (), [x]), function(torch.from_numpy(x)))
    assert graphs.kind is None
