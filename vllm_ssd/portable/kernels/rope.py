"""The twin that gives a step's tokens their M-RoPE positions."""

from torch import Tensor

from vllm_ssd.portable.kernels.registry import RUNNER, Grid, replaces_kernel
from vllm_ssd.portable.kernels.views import spans


@replaces_kernel(
    f"{RUNNER}.mm.rope._prepare_rope_positions_kernel",
    "positions_ptr positions_stride prefill_positions_ptr prefill_positions_stride0 "
    "prefill_positions_stride1 prefill_delta_ptr idx_mapping_ptr query_start_loc_ptr "
    "prefill_lens_ptr input_positions_ptr BLOCK_SIZE NUM_DIMS",
)
def prepare_rope_positions(
    grid: Grid,
    positions: Tensor,  # [dims, max_num_tokens + 1]
    positions_stride: int,
    of_prompts: Tensor,  # [max_num_reqs * dims, max_model_len]
    request_stride: int,
    dim_stride: int,
    deltas: Tensor,  # [max_num_reqs], what an answer's positions add to its indices
    idx_mapping: Tensor,
    query_start_loc: Tensor,
    prefill_lens: Tensor,
    indices: Tensor,  # [num_tokens], each token's place in its request
    BLOCK_SIZE: int,
    NUM_DIMS: int,
) -> None:
    by_slot = of_prompts.unflatten(0, (-1, NUM_DIMS))
    for slot, start, end in spans(idx_mapping, query_start_loc):
        own = indices[start:end]
        if len(own) and own[0] < prefill_lens[slot]:
            positions[:, start:end] = by_slot[slot, :, own]
        else:
            positions[:, start:end] = own + deltas[slot]
