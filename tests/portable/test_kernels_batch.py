import pytest
import torch
from support.versions import since_0_36
from vllm.v1.worker.gpu.model_states import prompt_embeds
from vllm.v1.worker.gpu.spec_decode import rejection_sampler


@pytest.mark.twins("input_batch.prepare_prefill_inputs")
@pytest.mark.parametrize("num_lookahead", [1, 3])
def test_prefill_inputs(compare, batch, num_lookahead):
    compare(
        "prepare_prefill_inputs",
        batch.input_ids,
        batch.ints(1, 9, num_lookahead, batch.max_num_reqs),
        batch.idx_mapping,
        batch.query_start_loc,
        batch.all_token_ids,
        batch.prefill_len,
        batch.num_computed,
    )


@pytest.mark.twins("prepare_pos_seq_lens")
def test_positions_and_lengths(compare, batch):
    compare(
        "prepare_pos_seq_lens",
        batch.idx_mapping,
        batch.query_start_loc,
        batch.num_computed,
        batch.ints(1, 9, 64, dtype=torch.int64),
        batch.ints(1, 9, batch.max_num_reqs),
    )


@pytest.mark.twins("combine_sampled_and_draft_tokens")
@pytest.mark.parametrize("num_new_sampled", [0, 1])
def test_sampled_and_draft_inputs(compare, batch, num_new_sampled):
    compare(
        "combine_sampled_and_draft_tokens",
        batch.input_ids,
        batch.idx_mapping,
        batch.last_sampled,
        batch.query_start_loc,
        batch.seq_lens,
        batch.prefill_len,
        batch.ints(0, 99, batch.max_num_reqs, 4, dtype=torch.int64),
        batch.cu_num_logits,
        batch.num_logits,
        num_new_sampled,
    )


@pytest.mark.twins("expand_idx_mapping")
def test_expanded_mapping(compare, batch):
    compare(
        "expand_idx_mapping",
        batch.idx_mapping,
        batch.num_logits,
        batch.cu_num_logits,
        batch.num_steps + 1,
    )


@pytest.mark.twins("get_num_sampled_and_rejected")
@pytest.mark.parametrize(
    "options", [{}, pytest.param({"single_token": True}, marks=since_0_36)], ids=str
)
def test_sampled_and_rejected_counts(compare, batch, options):
    compare(
        "get_num_sampled_and_rejected",
        batch.num_sampled.clamp(min=1),
        batch.seq_lens,
        batch.cu_num_logits,
        batch.idx_mapping,
        batch.prefill_len,
        **options,
    )


@pytest.mark.twins("post_update")
@pytest.mark.parametrize("optional", [False, True])
def test_post_update(compare, batch, optional):
    batch.idx_mapping[2] = -1
    drafts = [batch.ints(0, 99, n, 3) for n in (batch.size, batch.max_num_reqs)]
    compare(
        "post_update",
        batch.idx_mapping,
        batch.num_computed,
        batch.last_sampled,
        batch.ints(0, 3, batch.max_num_reqs, batch.vocab_size) if optional else None,
        batch.sampled % 3,  # Repeats, for the counts.
        batch.num_sampled,
        batch.num_rejected,
        batch.query_start_loc if optional else None,
        batch.all_token_ids,
        batch.num_computed + 1,
        *(drafts if optional else ()),
    )


@pytest.mark.twins("post_update_num_computed_tokens")
def test_computed_token_counts(compare, batch):
    compare(
        "post_update_num_computed_tokens",
        batch.idx_mapping,
        batch.num_computed,
        batch.query_start_loc,
    )


@pytest.mark.twins("gather_draft_sampled")
def test_gathered_drafts(compare, batch):
    tokens, *_ = compare(
        "gather_draft_sampled",
        batch.input_ids,
        batch.positions,
        batch.logits_indices,
        batch.expanded_idx_mapping,
        batch.expanded_local_pos,
        batch.prefill_len,
    )
    assert (tokens == -1).sum() == 3


@pytest.mark.twins("_flatten_sampled_kernel")
def test_flattened_samples(compare, batch):
    def flatten(*args):
        rejection_sampler._flatten_sampled_kernel[(batch.size,)](*args, num_warps=1)

    compare(
        flatten,
        torch.zeros(batch.num_logits, dtype=torch.int64),
        batch.sampled,
        batch.sampled.stride(0),
        batch.num_sampled,
        batch.cu_num_logits,
    )


@pytest.mark.twins("_apply_prompt_embeds_kernel")
def test_prompt_embeds(compare, batch):
    embeds = torch.randn(batch.max_num_reqs, batch.max_len, 6).bfloat16()
    is_token_id = torch.rand(batch.max_num_reqs, batch.max_len) < 0.4
    masks = [row.data_ptr() * (slot % 2) for slot, row in enumerate(is_token_id)]

    def overlay(inputs_embeds):
        prompt_embeds._apply_prompt_embeds_kernel[(batch.size, 2)](
            inputs_embeds,
            inputs_embeds.stride(0),
            torch.tensor([rows.data_ptr() for rows in embeds], dtype=torch.uint64),
            torch.tensor(masks, dtype=torch.uint64),
            batch.prefill_len,
            batch.idx_mapping,
            batch.query_start_loc,
            batch.num_computed,
            6,
            TOKEN_BLOCK=8,
            BLOCK_SIZE=8,
        )

    compare(overlay, torch.randn(len(batch.input_ids), 6).bfloat16())
