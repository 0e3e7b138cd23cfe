"""How the drafter draws a node's children for the ratio test, with Saguaro sampling."""

import math

import torch
from torch import Tensor

from vllm_ssd.drafter.model.draws import LIKELIEST, Samplings, likeliest, padded
from vllm_ssd.drafter.model.model import DraftModel
from vllm_ssd_kernels.noise import gumbel_noise

_LEAST_C = 1e-12  # With C = 0 and a narrow top-k, no token would be left.
# The ratio test accepts even an unlikely token if the target finds it no less likely.
# The first guess is that it does so with the token's probability to this power.
_RATIO_STRICTNESS = 0.2


class RatioModel(DraftModel):
    def _draw(self, logits: Tensor, samplings: Samplings, cuts: bool) -> Tensor:
        count, saguaro_c = self.limits.children, self._load.options.saguaro_c
        return ratio(logits, samplings, count, saguaro_c)


def ratio(logits: Tensor, s: Samplings, count: int, saguaro_c: float) -> Tensor:
    """As `draws.coupled`, but the first token is drawn with noise of the draft's own.

    Two more groups of columns give the distribution that it was drawn from: token ids,
    and their logits before temperature.
    """
    tokens, log_p = likeliest(logits, s)
    sampled = s.temperature[:, None] > 0
    ranks = torch.arange(tokens.shape[1], device=tokens.device)
    damped = sampled & (ranks < s.fan_outs[:, None])
    log_q = (log_p + damped * math.log(max(saguaro_c, _LEAST_C))).log_softmax(dim=1)
    # No two nodes share noise. If they did, which nodes are read could depend on the
    # noise of a token that is yet to be drawn.
    noise = gumbel_noise(s.seeds ^ s.keys, s.positions, len(ranks))
    drawn = (log_q + sampled * noise).argmax(dim=1, keepdim=True)
    probs = log_p.softmax(dim=1)
    own = probs.gather(1, drawn)
    accepted = torch.where(sampled, own**_RATIO_STRICTNESS, own)
    others = ranks[:-1][: count - 1]
    others = others + (others >= drawn)
    rest = probs.gather(1, others) * (1 - accepted) / (1 - own).clamp(min=1e-6)
    temperature = torch.where(sampled, s.temperature[:, None], 1.0)
    parts = (
        padded(tokens.gather(1, torch.cat((drawn, others), 1)), count, -1),
        padded(torch.cat((accepted, rest), 1), count),
        padded(tokens, LIKELIEST),
        padded(log_q * temperature, LIKELIEST, -math.inf),
    )
    return torch.cat(parts, dim=1)
