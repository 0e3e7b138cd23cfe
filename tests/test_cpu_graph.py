"""A replay must give what running the function again would."""

import ctypes

import numpy as np
import pytest
import torch

from vllm_ssd.drafter.model.graphs import Graphs
from vllm_ssd.portable.linear import pack_for_onednn
from vllm_ssd_kernels import native
from vllm_ssd_kernels.int8_linear import Int8Linear

pytestmark = pytest.mark.skipif(not native.LANES, reason="needs AVX2")


@pytest.fixture(autouse=True, params=[True, False], ids=["inference", "autograd"])
def mode(request):
    """The drafter runs in inference mode, where other operators reach a capture."""
    with torch.inference_mode(request.param):
        yield


def inputs(count):
    return np.random.default_rng(0).normal(size=(count, 3, 64)).astype(np.float32)


def test_operators_views_and_c_kernels_are_replayed_without_python():
    torch.manual_seed(0)
    linear, bias = Int8Linear(torch.randn(64, 64).bfloat16()), torch.randn(64)
    packed, calls = pack_for_onednn(torch.randn(6, 64)), []

    def function(x):
        calls.append(x)
        y = linear(linear(x.bfloat16(), bias).relu(), None)
        return packed(y.float(), None)[:, ::2].mul_(x.T[0].sum()).sort().values

    graphs = Graphs(torch.device("cpu"), "CPU")
    replayed = [graphs.run(function, (), [x]).clone() for x in inputs(4)]
    assert len(calls) == 2 and graphs.kind == "CPU"
    for x, result in zip(inputs(4), replayed, strict=True):
        assert torch.equal(result, function(torch.from_numpy(x)))


def behind_the_dispatchers_back(x):
    y = torch.empty(x.shape)
    ctypes.memmove(y.data_ptr(), x.data_ptr(), x.nbytes)
    return y


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * float(x[0, 0]),
        lambda x: x if x[0, 0] > 0 else -x,
        lambda x: (x > 0).nonzero(),
        behind_the_dispatchers_back,
    ],
)
def test_a_function_that_cannot_be_recorded_is_run_each_time(function):
    graphs = Graphs(torch.device("cpu"), "CPU")
    for x in inputs(3):
        assert torch.equal(graphs.run(function, (), [x]), function(torch.from_numpy(x)))
    assert graphs.kind is None
