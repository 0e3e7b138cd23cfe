import pytest
import torch
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch

from vllm_ssd.portable.kernels.truncation import apply_top_k_top_p


@pytest.mark.twins("apply_temperature")
def test_temperature(compare, batch):
    compare(
        "apply_temperature", batch.logits, batch.expanded_idx_mapping, batch.temperature
    )


@pytest.mark.twins("apply_min_p")
def test_min_p(compare, batch):
    min_p = torch.tensor([0.0, 0.05, 1.0] * 3)
    compare("apply_min_p", batch.logits, batch.expanded_idx_mapping, min_p)


def sample(compare, batch, logits, **options):
    batch.expanded_idx_mapping[-1] = -1
    compare(
        "gumbel_sample",
        logits,
        batch.expanded_idx_mapping,
        batch.temperature,
        batch.seeds,
        batch.positions[batch.logits_indices],
        **options,
    )


@pytest.mark.twins("gumbel_sample")
@pytest.mark.parametrize("use_fp64", [False, True])
def test_target_samples(compare, batch, use_fp64):
    batch.logits[:, ::3] = -torch.inf
    options = {"apply_temperature": False, "is_drafting": False}
    sample(compare, batch, batch.logits.bfloat16(), use_fp64=use_fp64, **options)


@pytest.mark.twins("gumbel_sample")
@pytest.mark.parametrize("batch", [0], indirect=True)
@pytest.mark.parametrize("variant", ["plain", "bias", "source", "sharded"])
def test_draft_samples_and_cache(compare, batch, variant):
    options = {
        "apply_temperature": True,
        "is_drafting": True,
        "logits_cache": torch.zeros(batch.max_num_reqs, 4, batch.vocab_size + 5),
        "logits_cache_col": batch.expanded_local_pos,
    }
    options |= {
        "plain": {"logits_cache_col": torch.tensor(2)},
        "bias": {"bias": torch.randn_like(batch.logits)},
        "source": {"logits_cache_source": torch.randn_like(batch.logits)},
        "sharded": {"logits_cache_row_mapping": torch.arange(5, -4, -1).clamp(min=-1)},
    }[variant]
    sample(compare, batch, batch.logits, **options)


# This kernel does not run in the interpreter, so vLLM's PyTorch version is the oracle.
@pytest.mark.twins("apply_top_k_top_p")
@pytest.mark.parametrize(
    ("use_k", "use_p"), [(True, False), (False, True), (True, True)]
)
def test_top_k_top_p(batch, use_k, use_p):
    logits = batch.logits
    logits[::2] = logits[::2].round()  # Ties.
    logits[::3, 20:] = -torch.inf
    k = torch.tensor([1, 7, 50, batch.vocab_size] * 4)[: len(logits)] if use_k else None
    p = torch.tensor([1e-9, 0.3, 0.9, 0.99, 1.0] * 3) if use_p else None
    expected = apply_top_k_top_p_pytorch(logits.clone(), k, p)
    actual = apply_top_k_top_p(logits, k, p)
    assert torch.equal(actual[1::2], expected[1::2])
    # PyTorch's sort is not stable, so which of the tied tokens it keeps is arbitrary.
    assert torch.equal(actual[::2].sort().values, expected[::2].sort().values)
