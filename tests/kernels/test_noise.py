import pytest
import torch

from vllm_ssd_kernels.noise import gumbel_noise
from vllm_ssd_kernels.noised_topk import noised_topk

SEEDS = torch.tensor([0, 1, -1, 2**63 - 1, -(2**63), 0x1234_5678_9ABC_DEF0])
POSITIONS = torch.tensor([0, 7, 7, 4095, 2**30 + 5, 123_456])


@pytest.mark.parametrize("use_fp64", [False, True])
def test_noise_is_what_vllm_adds(use_fp64):
    pytest.importorskip("vllm")
    from vllm_ssd.portable.kernels.registry import original

    vocab_size = 2048
    noise = gumbel_noise(SEEDS, POSITIONS, vocab_size, use_fp64)
    assert noise.dtype == (torch.float64 if use_fp64 else torch.float32)

    # Logits that cancel the noise tie every token, so a slight lead decides the
    # sample only if no token's noise is off by as much as that lead.
    winners = torch.tensor([0, 1, 500, 1023, 1024, 2047])
    rows = torch.arange(len(SEEDS))
    logits = -noise.float()
    logits[rows, winners] += 2e-5
    sampled = original("vllm.v1.worker.gpu.sample.gumbel.gumbel_sample")(
        logits,
        rows,
        torch.ones(len(SEEDS)),
        SEEDS,
        POSITIONS,
        apply_temperature=False,
        is_drafting=False,
        use_fp64=use_fp64,
    )
    assert sampled.tolist() == winners.tolist()


def test_noise_is_standard_gumbel():
    noise = gumbel_noise(SEEDS, POSITIONS, 49152)
    assert noise.mean() == pytest.approx(0.5772, abs=0.01)
    assert noise.var() == pytest.approx(torch.pi**2 / 6, abs=0.03)


def test_noise_needs_no_host_read():
    noise = gumbel_noise(SEEDS.to("meta"), POSITIONS.to("meta"), 100)
    assert noise.shape == (len(SEEDS), 100)


@pytest.mark.parametrize("vocab", [16, 1001, 4096])  # The C kernel takes whole vectors.
@pytest.mark.parametrize("k", [1, 8, 64])
def test_the_best_tokens_and_their_share_of_the_softmax(vocab, k):
    torch.manual_seed(vocab)
    logits, sharpness = 5 * torch.randn(3, vocab), torch.tensor([0.75, 1.0, 2.0])
    logits[0], logits[1, 3:] = logits[0].sort().values, -torch.inf
    zeros = torch.zeros(3, dtype=torch.int64)
    tokens, log_probs = noised_topk(logits, zeros.float(), zeros, zeros, k, sharpness)
    expected = (logits / sharpness[:, None]).log_softmax(1)
    torch.testing.assert_close(
        log_probs, expected.topk(min(k, vocab)).values, atol=1e-4, rtol=1e-5
    )
    torch.testing.assert_close(
        expected.gather(1, tokens), log_probs, atol=1e-4, rtol=1e-5
    )
    assert all(len(set(row)) == len(row) for row in tokens.tolist())
