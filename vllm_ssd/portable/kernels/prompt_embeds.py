"""The twin that lays requests' own embeddings over the model's."""

import numpy as np
import torch
from torch import Tensor

from vllm_ssd.portable.kernels.registry import RUNNER, Grid, replaces_kernel
from vllm_ssd.portable.kernels.views import array_at, spans


@replaces_kernel(
    f"{RUNNER}.model_states.prompt_embeds._apply_prompt_embeds_kernel",
    "inputs_embeds_ptr inputs_embeds_stride embeds_ptrs_ptr mask_ptrs_ptr "
    "embeds_lens_ptr idx_mapping_ptr query_start_loc_ptr num_computed_tokens_ptr "
    "hidden_size TOKEN_BLOCK BLOCK_SIZE",
)
def apply_prompt_embeds(
    grid: Grid,
    inputs_embeds: Tensor,  # [num_tokens, hidden_size]
    inputs_embeds_stride: int,
    embeds_addresses: Tensor,  # [max_num_reqs], each of [embeds_len, hidden_size]
    mask_addresses: Tensor,  # [max_num_reqs], each 0 or of [embeds_len] is-a-token-id
    embeds_lens: Tensor,  # [max_num_reqs]
    idx_mapping: Tensor,
    query_start_loc: Tensor,
    num_computed_tokens: Tensor,
    hidden_size: int,
    TOKEN_BLOCK: int,
    BLOCK_SIZE: int,
) -> None:
    # Copied as bytes, because NumPy has no bfloat16.
    target = inputs_embeds.view(torch.uint8).numpy()
    for slot, start, end in spans(idx_mapping, query_start_loc):
        length, computed = int(embeds_lens[slot]), int(num_computed_tokens[slot])
        if computed >= length:
            continue
        rows = np.arange(computed, min(computed + end - start, length))
        if mask_address := int(mask_addresses.numpy()[slot]):
            rows = rows[~array_at(mask_address, np.bool_, length)[rows]]
        address = int(embeds_addresses.numpy()[slot])
        source = array_at(address, np.uint8, length, target.shape[1])
        target[rows - computed + start] = source[rows]
