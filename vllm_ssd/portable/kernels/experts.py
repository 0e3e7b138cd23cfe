"""Twins for the compiled operators behind a mixture of experts on a CPU."""

import torch
from torch import Tensor
from torch.nn.functional import gelu, linear, silu

from vllm_ssd.portable.kernels.registry import replaces_launcher

_OPERATORS = "vllm._cpu_ops"
_OAI_SLOPE, _OAI_LIMIT = 1.702, 7.0  # Those of gpt-oss's activation.


@replaces_launcher(_OPERATORS)
def cpu_prepack_moe_weight(weight: Tensor, isa: str) -> Tensor:
    return weight


@replaces_launcher(_OPERATORS)
def cpu_fused_moe(
    out: Tensor,
    input: Tensor,  # [tokens, hidden]
    w13: Tensor,  # [experts, gate and up, hidden]
    w2: Tensor,  # [experts, hidden, inner]
    w13_bias: Tensor | None,
    w2_bias: Tensor | None,
    topk_weights: Tensor,  # [tokens, k]
    topk_ids: Tensor,  # [tokens, k]
    act: str,
    isa: str,
    skip_weighted: bool = False,
) -> None:
    shares = torch.ones_like(topk_weights) if skip_weighted else topk_weights
    out.copy_(_experts(input, w13, w2, w13_bias, w2_bias, shares, topk_ids, act))


# As an operator it is hidden from torch.compile, which cannot follow its loop.
@torch.library.custom_op("portable_experts::run", mutates_args=())
def _experts(
    x: Tensor,
    up: Tensor,
    down: Tensor,
    up_bias: Tensor | None,
    down_bias: Tensor | None,
    shares: Tensor,
    chosen: Tensor,
    act: str,
) -> Tensor:
    total = x.new_zeros(x.shape, dtype=torch.float32)
    for expert in chosen[chosen >= 0].unique().tolist():
        rows, ranks = torch.where(chosen == expert)
        biases = [None if b is None else b[expert] for b in (up_bias, down_bias)]
        inner = _activate(linear(x[rows], up[expert], biases[0]), act)
        found = linear(inner, down[expert], biases[1]).float()
        total.index_add_(0, rows, found * shares[rows, ranks, None])
    return total


@_experts.register_fake
def _shape(x: Tensor, *unused: object) -> Tensor:
    return x.new_empty(x.shape, dtype=torch.float32)


def _activate(x: Tensor, act: str) -> Tensor:
    if act == "relu2_no_mul":
        return x.relu().square()
    if act == "swigluoai":  # Its two halves alternate.
        x = x.clamp(max=_OAI_LIMIT)
        gate, up = x[:, ::2], x[:, 1::2].clamp(min=-_OAI_LIMIT)
        return gate * (_OAI_SLOPE * gate).sigmoid() * (up + 1)
    gate, up = x.chunk(2, dim=-1)
    if act == "silu":
        return silu(gate) * up
    return gelu(gate, approximate={"gelu": "none", "gelu_tanh": "tanh"}[act]) * up
