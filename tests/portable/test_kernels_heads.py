from types import SimpleNamespace

import pytest
import torch
from support.versions import since_0_36
from vllm.v1.worker.gpu.input_batch import InputBuffers
from vllm.v1.worker.gpu.spec_decode.target_dependent_ar import speculator

from vllm_ssd.portable.kernels import operators

LONGEST = 21  # The length of the batch's longest request.


@pytest.fixture
def buffers(batch):
    batch.num_reqs = batch.size
    batch.num_scheduled_tokens = batch.query_start_loc.diff().numpy()
    buffers = InputBuffers(batch.max_num_reqs, 64, torch.device("cpu"))
    for tensor in (buffers.seq_lens, buffers.positions, buffers.input_ids):
        tensor.random_(LONGEST - 3, LONGEST + 1)
    return buffers


def longs(batch, *shape):
    return batch.ints(1, 9, *shape, dtype=torch.int64)


@pytest.mark.twins("target_dependent_ar.speculator.prepare_prefill_inputs")
def test_the_first_pass(compare, batch, buffers):
    compare(
        "prepare_prefill_inputs",
        *(longs(batch, batch.max_num_reqs), torch.tensor(2), buffers, batch),
        *(batch.num_sampled, batch.num_rejected, batch.last_sampled),
        *(batch.ints(0, 99, 1, batch.max_num_reqs), batch.max_num_reqs),
    )


@pytest.mark.twins("target_dependent_ar.speculator._prepare_decode_inputs_kernel")
@pytest.mark.parametrize("advances", [True, False])
def test_the_second_pass(compare, batch, buffers, advances):
    head = SimpleNamespace(
        draft_tokens=longs(batch, batch.max_num_reqs, 3),
        input_buffers=buffers,
        sample_src_positions=longs(batch, batch.max_num_reqs),
        max_model_len=LONGEST,
        max_num_reqs=batch.max_num_reqs,
        advance_draft_positions=advances,
    )
    prepare = speculator.TargetDependentARSpeculator._prepare_decode_inputs
    compare(prepare, head, batch, batch.num_rejected, batch.size, False, None)


@pytest.mark.twins("update_draft_inputs")
@pytest.mark.parametrize(("step", "advances"), [(1, True), (1, False), (2, True)])
def test_later_passes(compare, batch, buffers, step, advances):
    compare(
        "update_draft_inputs",
        *(longs(batch, batch.size), torch.tensor(step), torch.randn(9, 8)),
        *(longs(batch, 9, 3), torch.randn(64, 8), buffers, longs(batch, 9)),
        *(batch.size, torch.tensor(LONGEST), 3, advances),
    )


@pytest.mark.twins("prepare_dflash_inputs")
@pytest.mark.parametrize(
    ("from_anchor", "ranks", "longest"),
    [
        (True, 1, 40),
        (False, 1, 40),
        (False, 2, 40),
        # vLLM 0.35 gives a slot even to a query past the end of the context.
        pytest.param(False, 1, LONGEST, marks=since_0_36),
    ],
)
def test_a_block(compare, batch, buffers, from_anchor, ranks, longest):
    by_token = [longs(batch, 64) for _ in range(3)]
    by_sample = [longs(batch, 27) for _ in range(3)]
    compare(
        "prepare_dflash_inputs",
        *(buffers, *by_token, *by_sample, torch.rand(9), longs(batch, 9), batch),
        *(batch.num_sampled, batch.num_rejected, batch.last_sampled),
        *(batch.ints(0, 99, 1, 9), batch.temperature, batch.seeds),
        *(batch.ints(0, 5, 9, 6), 4, 8, 0, ranks, 1),
        *(299, 4 - from_anchor, 3, 9, 64, longest, from_anchor),
    )


# vLLM's own two are compiled for CUDA, so these are compared with its PyTorch layers.


@pytest.mark.twins("_custom_ops.rms_norm")
@pytest.mark.parametrize("stacked", [False, True])
def test_rms_norm(stacked):
    torch.manual_seed(0)
    layers, weights = torch.randn(3, 5, 2, 8), torch.randn(3, 8)
    out = torch.empty_like(layers)
    operators.rms_norm(out, layers, weights if stacked else weights[0], 1e-3)
    for index, layer in enumerate(layers):
        expected = torch.rms_norm(layer, [8], weights[index * stacked], 1e-3)
        torch.testing.assert_close(out[index], expected)


@pytest.mark.twins("_custom_ops.rotary_embedding")
@pytest.mark.parametrize("is_neox", [False, True])
def test_rotary_embedding(is_neox):
    from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding

    torch.manual_seed(0)
    positions, cache = torch.tensor([3, 0, 7]), torch.randn(8, 6)
    query, key = torch.randn(3, 32), torch.randn(3, 16)
    expected = RotaryEmbedding.forward_static(
        positions, query, key, 8, 6, cache, is_neox
    )
    operators.rotary_embedding(positions, query, key, 8, cache, is_neox)
    torch.testing.assert_close((query, key), expected)
