"""Gated DeltaNet on trees: the kernels, their twins, and vLLM's kernels for chains."""

import copy
import os
import runpy
from itertools import pairwise

import pytest
import torch
from support import kernel_cases as cases

from vllm_ssd_kernels import delta_net, delta_net_triton
from vllm_ssd_kernels.delta_net import States, tree_delta_net

DEVICE = "cpu" if "TRITON_INTERPRET" in os.environ else "cuda"


def run(convolve, recur, inputs, decays, betas, net, layout):
    net = copy.deepcopy(net)
    output = inputs.new_zeros(len(inputs), *net.states.shape[1:3])
    recur(convolve(inputs, net, layout), decays, betas, net, layout, output)
    return output, net.windows, net.states


@pytest.mark.parametrize(
    "dtype",
    [torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)],
)
@pytest.mark.parametrize("seed", range(4))
def test_the_kernels_equal_their_twins(seed, dtype):
    args = cases.delta_net(seed, dtype, DEVICE)
    gpu = delta_net_triton
    ours = run(gpu.tree_conv_triton, gpu.tree_recurrence_triton, *args)
    twins = run(delta_net.tree_conv_torch, delta_net.tree_recurrence_torch, *args)
    tolerance = {torch.float16: 4e-3, torch.float32: 1e-5, torch.bfloat16: 3e-2}[dtype]
    torch.testing.assert_close(ours, twins, atol=tolerance, rtol=0)
    assert torch.equal(ours[2][0], args[3].states[0])  # The null block is left alone.


@pytest.fixture(scope="module")
def vllms():
    """Its Triton kernels for a chain, as its layer calls them on a GPU."""
    from vllm.model_executor.layers.mamba.ops import causal_conv1d
    from vllm.platforms import current_platform
    from vllm.third_party.flash_linear_attention import ops

    with pytest.MonkeyPatch.context() as patch:  # A CPU gets a compiled operator.
        patch.setattr(type(current_platform), "is_cpu", lambda self: False)
        convolve = runpy.run_path(causal_conv1d.__file__)["causal_conv1d_update"]

    def verify(inputs, decays, betas, net, layout):
        _, heads, size, key_size = net.states.shape
        starts, slots, accepted = layout.starts, layout.slots, layout.accepted
        mixed = convolve(
            *(inputs.clone(), net.windows.transpose(1, 2), net.taps, None, "silu"),
            conv_state_indices=slots[:, 0],
            num_accepted_tokens=accepted,
            query_start_loc=starts,
            max_query_len=slots.shape[1],
        )[None]
        query, key = (
            mixed[..., : -heads * size].unflatten(2, (2, -1, key_size)).unbind(2)
        )
        value = mixed[..., -heads * size :].unflatten(2, (heads, size))
        return ops.fused_sigmoid_gating_delta_rule_update(
            *(net.log_rates, decays, betas, net.rate_bias, query, key, value),
            initial_state=net.states,
            cu_seqlens=starts,
            ssm_state_indices=slots,
            num_accepted_tokens=accepted,
            use_qk_l2norm_in_kernel=True,
            beta_scale=net.beta_scale,
        )[0][0]

    return verify


@pytest.mark.parametrize("seed", range(4))
def test_a_kept_path_leaves_what_vllms_kernels_do_for_that_chain(vllms, seed):
    """The path ends in each request's last row. vLLM then reads the window and the
    state at that depth."""
    *inputs, net, layout = cases.delta_net(seed, torch.float32, DEVICE)
    theirs, output = copy.deepcopy(net), net.states.new_empty(len(inputs[0]), 4, 40)
    tree_delta_net(*inputs, net, layout, output)

    starts, width, paths = layout.starts.tolist()[:-1], layout.slots.shape[1], []
    for first, end in pairwise(starts):
        paths.append(path := [end - first - 1])
        while path[0]:
            path.insert(0, int(layout.parents[first + path[0]]))
    padded = [path + list(range(len(path), width)) for path in paths]
    counts = torch.tensor([len(path) for path in paths], device=DEVICE)
    needed = torch.arange(1, width + 1, device=DEVICE) == counts[:, None]
    slots = layout.slots[:-1]
    States([net]).keep(slots, torch.tensor(padded, device=DEVICE), needed)

    rows = [
        first + row for first, path in zip(starts, paths, strict=False) for row in path
    ]
    ends = torch.nn.functional.pad(counts.cumsum(0), (1, 0)).int()
    chains = layout._replace(starts=ends, slots=slots, accepted=layout.accepted[:-1])
    expected = vllms(*(one[rows] for one in inputs), theirs, chains)
    torch.testing.assert_close(output[rows], expected, atol=1e-5, rtol=0)
    for own, count in zip(slots.tolist(), counts.tolist(), strict=True):
        window, last = slice(net.taps.shape[1] - 2 + count), own[count - 1]
        assert torch.equal(net.windows[own[0], window], theirs.windows[own[0], window])
        torch.testing.assert_close(net.states[last], theirs.states[last])
    assert any(path != list(range(len(path))) for path in paths)
