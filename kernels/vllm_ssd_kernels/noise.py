"""vLLM's Gumbel noise in plain PyTorch.

vLLM (`v1/worker/gpu/sample/gumbel.py`) draws a token's noise from the 32-bit
MurmurHash3 of four words: the seed's low and high halves, the position and the
token id. Words are held here as int32, whose products wrap as uint32's do.
"""

from functools import lru_cache

import torch
from torch import Tensor

# Initial hash state for the upper half of a float64 draw; the lower half's is 0.
_UPPER_HALF_STATE = 0x9E3779B9
_MESSAGE_BYTES = 16


def gumbel_noise(
    seeds: Tensor,  # [n] int64
    positions: Tensor,  # [n] int64
    tokens: int | Tensor,  # The size of the vocabulary, or [n, k] token ids.
    use_fp64: bool = False,
) -> Tensor:
    """The [n, tokens] noise that vLLM adds to logits before its argmax.

    The uniform draws equal vLLM's bit for bit; the logarithms may round differently.
    The first call for a vocabulary and device builds a table, so make it outside
    CUDA graph capture.
    """
    words = _scramble(torch.stack((seeds, seeds >> 32, positions)).to(torch.int32))
    if isinstance(tokens, int):
        tokens = _vocabulary_words(tokens, seeds.device)
    else:
        tokens = _token_words(tokens)
    bits = _hash(words, tokens, state=0)
    if use_fp64:
        upper = _hash(words, tokens, state=_UPPER_HALF_STATE)
        top53 = (upper.long() & 0xFFFFFFFF) << 21 | _shift_right(bits, 11)
        uniform = top53.double().add_(0.5).mul_(2.0**-53).clamp_(max=1 - 2.0**-53)
        return uniform.log_().neg_().log_().neg_()

    # -(bits + 0.5) / 2**32. Each half converts exactly, so the sum rounds once.
    high = _shift_right(bits, 16).float()
    low = bits.bitwise_and_(0xFFFF).float().add_(0.5)
    minus_uniform = low.add_(high, alpha=2.0**16).mul_(-(2.0**-32))
    minus_uniform.clamp_(min=2.0**-24 - 1)

    # -log(-log1p(-u)). On a CPU, log1p takes several times as long as a log with a
    # correction for the rounding of 1 - u, on which the largest draws depend.
    complement = torch.add(minus_uniform, 1, out=high)
    correction = (complement - 1).sub_(minus_uniform).div_(complement)
    return correction.sub_(complement.log_()).log_().neg_()


def _hash(words: Tensor, tokens: Tensor, state: int) -> Tensor:
    """[3, n] scrambled request words and [vocab] token words -> [n, vocab] hashes."""
    prefix = torch.full_like(words[0], _int32(state))
    for word in words:
        prefix = _advance(_rotate_left(word ^ prefix, 13))
    # Rotation distributes over xor, so the last word's is done on the small operands.
    bits = _advance(_rotate_left(prefix, 13)[:, None] ^ tokens)
    bits ^= _MESSAGE_BYTES
    bits ^= _shift_right(bits, 16)
    bits *= _int32(0x85EBCA6B)
    bits ^= _shift_right(bits, 13)
    bits *= _int32(0xC2B2AE35)
    bits ^= _shift_right(bits, 16)
    return bits


@lru_cache
def _vocabulary_words(vocab_size: int, device: torch.device) -> Tensor:
    return _token_words(torch.arange(vocab_size, device=device))


def _token_words(token_ids: Tensor) -> Tensor:
    return _rotate_left(_scramble(token_ids.int()), 13)


def _scramble(words: Tensor) -> Tensor:
    return _rotate_left(words * _int32(0xCC9E2D51), 15).mul_(0x1B873593)


def _advance(state: Tensor) -> Tensor:
    return state.mul_(5).add_(_int32(0xE6546B64))


def _rotate_left(words: Tensor, count: int) -> Tensor:
    return _shift_right(words, 32 - count).bitwise_or_(words << count)


def _shift_right(words: Tensor, count: int) -> Tensor:
    """A logical shift: `>>` on int32 would copy the sign bit."""
    return (words >> count).bitwise_and_((1 << (32 - count)) - 1)


def _int32(word: int) -> int:
    return word - (1 << 32) if word >> 31 else word
