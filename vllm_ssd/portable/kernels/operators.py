"""Twins for the compiled operators that DFlash calls without asking the platform."""

import torch
from torch import Tensor

from vllm_ssd.portable.kernels.registry import replaces_launcher

_OPERATORS = "vllm._custom_ops"


@replaces_launcher(_OPERATORS)
def rms_norm(out: Tensor, input: Tensor, weight: Tensor | None, epsilon: float) -> None:
    """A weight with two dimensions has a row for each of the input's first."""
    out.copy_(torch.rms_norm(input.float(), input.shape[-1:], eps=epsilon))
    if weight is not None:
        out *= weight.view(-1, *[1] * (input.dim() - 2), input.shape[-1])


@replaces_launcher(_OPERATORS)
def rotary_embedding(
    positions: Tensor,
    query: Tensor,
    key: Tensor | None,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool,
    rope_dim_offset: int = 0,
    inverse: bool = False,
) -> None:
    """Rotates in place."""
    cos, sin = cos_sin_cache[positions.flatten(), None].chunk(2, dim=-1)
    sin = -sin if inverse else sin
    for tensor in (query,) if key is None else (query, key):
        heads = tensor.view(len(cos), -1, head_size)
        turned = heads.narrow(-1, rope_dim_offset, cos_sin_cache.shape[-1])
        x, y = turned.chunk(2, -1) if is_neox else (turned[..., ::2], turned[..., 1::2])
        new_x, new_y = x * cos - y * sin, y * cos + x * sin
        x.copy_(new_x)
        y.copy_(new_y)
