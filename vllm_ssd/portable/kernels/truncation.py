"""Twins for min-p, top-k and top-p."""

import numpy as np
from torch import Tensor

from vllm_ssd.portable.kernels.registry import RUNNER, replaces_launcher


@replaces_launcher(f"{RUNNER}.sample.min_p")
def apply_min_p(logits: Tensor, expanded_idx_mapping: Tensor, min_p: Tensor) -> None:
    ratios = min_p.numpy()[expanded_idx_mapping.numpy()[: len(logits)]]
    for row, ratio in zip(logits.numpy(), ratios, strict=True):
        if ratio:
            np.putmask(row, row < row.max() + np.log(ratio), -np.inf)


@replaces_launcher("vllm.v1.sample.ops.topk_topp_sampler")
def apply_top_k_top_p(
    logits: Tensor,  # [n, vocab_size] float32
    k: Tensor | None,  # [n]
    p: Tensor | None,  # [n]
    has_topp_only_rows: bool = True,  # A hint that vLLM 0.35 gives its kernel.
) -> Tensor:
    """Keeps what vLLM's `apply_top_k_top_p_pytorch` keeps, up to a choice among ties.

    That function sorts the whole vocabulary; a threshold can be found with less.
    """
    if k is None and p is None:
        return logits
    size, vocab_size = logits.shape
    top_ks = [vocab_size] * size if k is None else k.tolist()
    top_ps = [1.0] * size if p is None else p.tolist()
    for row, top_k, top_p in zip(logits.numpy(), top_ks, top_ps, strict=True):
        if top_k < vocab_size or top_p < 1:
            _truncate(row, top_k, top_p)
    return logits


def _truncate(row: np.ndarray, top_k: int, top_p: float) -> None:
    if not np.isfinite(row.max()):
        return
    candidates = row
    if top_k < len(row):
        # Every token that ties with the k-th stays.
        candidates = row[row >= np.partition(row, -top_k)[-top_k]]
    threshold, num_tied = (
        _top_p_cut(candidates, top_p) if top_p < 1 else (candidates.min(), 0)
    )
    dropped = row < threshold
    if num_tied:
        dropped[(row == threshold).nonzero()[0][:num_tied]] = True
    np.putmask(row, dropped, -np.inf)


def _top_p_cut(logits: np.ndarray, top_p: float) -> tuple[float, int]:
    """The least logit to keep, and how many of the tokens that have it to drop."""
    weights = np.exp(logits - logits.max())
    total = weights.sum(dtype=np.float64)
    allowance = (1 - top_p) * total
    # Lighter tokens fit in the allowance even all together, so they need no sorting.
    ascending = np.sort(logits[weights >= allowance / len(logits)])
    mass = np.exp(ascending - ascending[-1]).cumsum(dtype=np.float64)
    num_dropped = mass[:-1].searchsorted(allowance - (total - mass[-1]), side="right")
    threshold = ascending[num_dropped]
    return threshold, int(num_dropped - ascending.searchsorted(threshold))
