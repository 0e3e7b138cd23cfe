from types import SimpleNamespace

import pytest
import torch
from vllm.v1.worker import mamba_utils, utils
from vllm.v1.worker.gpu.mm import rope
from vllm.v1.worker.gpu.model_states import mamba_hybrid

from vllm_ssd.portable.kernels import experts

BLOCK, COLUMNS, CHANNELS = 4, 6, 8


@pytest.fixture(params=[False, True], ids=["by token", "by channel"])
def cache(request, batch, monkeypatch):
    """A layer's windows and states, and the block table that names them."""
    monkeypatch.setattr(mamba_utils, "is_conv_state_dim_first", lambda: request.param)
    monkeypatch.setattr(mamba_utils, "_TEMPORAL_TILES", 1)
    shape = (CHANNELS, COLUMNS) if request.param else (COLUMNS, CHANNELS)
    table = torch.randperm(batch.max_num_reqs * 10).int().view(-1, 10)
    return SimpleNamespace(
        windows=torch.randn(table.numel(), *shape).half(),
        states=torch.randn(table.numel(), 12),
        table=table,
    )


def context_of(cache, batch):
    tensors, by_channel = (
        (cache.windows, cache.states),
        cache.windows.shape[1] > COLUMNS,
    )
    return SimpleNamespace(
        is_initialized=True,
        num_states=2,
        block_size=BLOCK,
        replayssm=None,
        num_accepted_tokens_snapshot=torch.zeros(batch.max_num_reqs).int(),
        block_table_ptrs=torch.tensor([cache.table.data_ptr()]),
        block_table_stride_req=cache.table.stride(0),
        state_base_addrs=torch.tensor([one.data_ptr() for one in tensors]),
        state_block_strides=torch.tensor([one[0].nbytes for one in tensors]),
        state_elem_sizes=torch.tensor([2, 4]).int(),
        state_inner_sizes=torch.tensor([1 if by_channel else CHANNELS, 12]),
        state_conv_widths=torch.tensor([COLUMNS, 0]).int(),
        state_group_indices=torch.tensor([0, 0]).int(),
        state_dim_row_count=torch.tensor([CHANNELS * by_channel, 0]).int(),
        state_dim_row_stride=torch.tensor([2 * COLUMNS * by_channel, 0]),
    )


@pytest.mark.twins(
    "preprocess_mamba_align_fused_kernel",
    "precopy_mamba_align_fused_kernel",
    "_scatter_num_accepted_kernel",
    "postprocess_mamba_fused_kernel",
)
def test_a_steps_copies_of_states(compare, batch, cache):
    def step(batch, cache, accepted):
        context, slots = context_of(cache, batch), batch.idx_mapping
        launches = mamba_utils.MambaSpecDecodeGPUContext
        columns = (batch.num_computed - 1) // BLOCK
        old, shifts = torch.zeros_like(columns), torch.zeros_like(columns)
        mamba_utils.preprocess_mamba_align_fused_kernel[(1,)](
            *(slots, columns, batch.num_computed, batch.query_start_loc, accepted),
            *(old, shifts, batch.size),
            BLOCK_SIZE=16,
            MAMBA_BLOCK_SIZE=BLOCK,
        )
        launches.run_fused_precopy(context, batch.size, columns, old, shifts, slots)
        before = accepted.clone(), cache.states.clone()
        mamba_hybrid._scatter_num_accepted_kernel[(batch.size,)](
            slots, batch.num_sampled, accepted
        )
        batch.num_computed[slots] = batch.seq_lens - batch.num_rejected
        launches.run_fused_postprocess_align(
            context, batch.size, accepted, columns, batch.num_computed, slots
        )
        return columns, old, shifts, *before

    states = cache.states.clone()
    found = compare(step, batch, cache, batch.ints(1, 4, batch.max_num_reqs))
    assert not torch.equal(found[4], states)


@pytest.mark.twins("_zero_kv_blocks_kernel")
def test_zeroing_blocks(compare):
    def zero(layers, blocks):
        addresses = torch.tensor([layer.data_ptr() for layer in layers])
        sizes = torch.tensor([12, 12]), torch.tensor([12, 7])
        utils._zero_kv_blocks_kernel[(2, 2, 2)](addresses, *sizes, blocks, BLOCK_SIZE=8)

    first, second, _ = compare(
        zero, [torch.ones(5, 12) for _ in "ab"], torch.tensor([3, 1])
    )
    assert (first.sum(), second.sum()) == (36, 46)


@pytest.mark.twins("_prepare_rope_positions_kernel")
def test_mrope_positions(compare, batch):
    state = SimpleNamespace(num_dims=3, max_model_len=batch.max_len)
    state.positions = torch.zeros(3, 64, dtype=torch.int64)
    of_prompts = batch.ints(0, 99, 3 * batch.max_num_reqs, batch.max_len)
    state.prefill_positions = SimpleNamespace(gpu=of_prompts)
    state.prefill_delta = SimpleNamespace(gpu=batch.ints(-3, 3, batch.max_num_reqs))
    rows = batch.idx_mapping, batch.query_start_loc, batch.prefill_len, batch.positions
    compare(rope.RopeState.prepare_positions, state, *rows)


@pytest.mark.twins("cpu_fused_moe", "cpu_prepack_moe_weight")
@pytest.mark.parametrize(
    ("act", "layer", "arguments"),
    [
        ("silu", "SiluAndMul", {}),
        ("swigluoai", "SwigluOAIAndMul", {}),
        ("gelu", "GeluAndMul", {}),
        ("gelu_tanh", "GeluAndMul", {"approximate": "tanh"}),
        ("relu2_no_mul", "ReLUSquaredActivation", {}),
    ],
)
def test_experts(act, layer, arguments):
    """vLLM's operator is compiled, so this is compared with its PyTorch layers."""
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.model_executor.layers import activation

    torch.manual_seed(0)
    with set_current_vllm_config(VllmConfig()):
        activate = getattr(activation, layer)(**arguments).forward_native
    x, up, up_bias = 2 * torch.randn(5, 8), torch.randn(3, 12, 8), torch.randn(3, 12)
    down = torch.randn(3, 8, activate(up_bias).shape[1])
    shares, chosen = torch.rand(5, 3).topk(2)
    out, packed = torch.empty_like(x), experts.cpu_prepack_moe_weight(up, "vec")
    experts.cpu_fused_moe(out, x, packed, down, up_bias, None, shares, chosen, act, "")
    inner = activate(torch.einsum("tkoi,ti->tko", up[chosen], x) + up_bias[chosen])
    expected = torch.einsum("tkoi,tki,tk->to", down[chosen], inner, shares)
    torch.testing.assert_close(out, expected, atol=1e-3, rtol=1e-4)
