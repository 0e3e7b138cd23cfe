"""Plays a trace of the pair as rounds, for any draft length and budget.

Past a rejected token the trace shows the true text and not the draft's, which makes a
hit rate good to about 0.03.
"""

from heapq import heappop, heappush

import torch
from torch import Tensor

from vllm_ssd.measure.budget import Budget
from vllm_ssd.measure.forecast import Drafting
from vllm_ssd.measure.records import Guesses

Path = tuple[int, ...]  # A node's tokens, from under the root.


def replay(trace: list[Guesses], draft_len: int, budget: Budget) -> Drafting:
    rounds = tokens = hits = branches = 0
    for text in trace:
        size = len(text.truth)
        # Every place where a round could start; the last token stands in past the end.
        ahead = torch.arange(size)[:, None] + torch.arange(draft_len + 1)
        ahead = ahead.clamp(max=size - 1)
        drafts = torch.tensor(text.drafted)[ahead]
        drafts[:, -1] = -1
        truth = torch.tensor(text.truth)[ahead]
        candidates = torch.tensor(text.candidates)[ahead]
        log_probs = torch.tensor(text.log_probs)[ahead]
        k, t, log_prob = best_first(candidates, log_probs, drafts, budget.branches)
        accepted = (drafts == truth).cumprod(dim=1).sum(dim=1, keepdim=True)
        kept = log_prob > budget.min_log_prob
        hit = (kept & (k == accepted) & (t == truth.gather(1, accepted))).any(dim=1)
        start = 0
        while start < size:
            gained = min(int(accepted[start]) + 1, size - start)
            rounds, tokens = rounds + 1, tokens + gained
            hits, branches = hits + int(hit[start]), branches + int(kept[start].sum())
            start += gained
    return Drafting(tokens / rounds, hits / rounds, branches / rounds)


def replay_trees(trace: list[Guesses], size: int, budget: Budget) -> Drafting:
    """The target verifies the `size` likeliest nodes."""
    rounds = tokens = hits = branches = depths = 0
    for text in trace:
        start = 0
        while start < len(text.truth):
            served, outcomes = _likeliest_tree(text, start, size)
            kept = [
                path
                for cost, path in outcomes[: budget.branches]
                if -cost > budget.min_log_prob
            ]
            truth, gained = tuple(text.truth[start:]), 1
            while gained < len(truth) and truth[:gained] in served:
                gained += 1
            rounds, tokens, start = rounds + 1, tokens + gained, start + gained
            hits, branches = hits + (truth[:gained] in kept), branches + len(kept)
            depths += max(map(len, served))
    return Drafting(tokens / rounds, hits / rounds, branches / rounds, depths / rounds)


def _likeliest_tree(
    text: Guesses, start: int, size: int
) -> tuple[list[Path], list[tuple[float, Path]]]:
    """Its nodes, and its outcomes by their negated log chances, the likeliest first."""
    served, heap = list[Path](), [(0.0, Path())]
    while heap and len(served) <= size:
        cost, path = heappop(heap)
        served.append(path)
        at = min(start + len(path), len(text.truth) - 1)
        for token, log_prob in zip(
            text.candidates[at], text.log_probs[at], strict=True
        ):
            heappush(heap, (cost - log_prob, (*path, token)))
    return served, sorted(heap)


def best_first(
    candidates: Tensor,  # [rounds, K + 1, C], the likeliest tokens at each position
    log_probs: Tensor,  # [rounds, K + 1, C], that the target picks each of them
    drafts: Tensor,  # [rounds, K + 1], the served draft, then -1
    budget: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """The likeliest outcomes: tokens accepted, the next token, its log probability."""
    is_draft = candidates == drafts[..., None]
    # A draft token outside the candidates is at most as likely as the last of them.
    accept = torch.where(is_draft, log_probs, log_probs[..., -1:]).amax(dim=-1)
    accept = accept.masked_fill(drafts < 0, -torch.inf)
    reach = torch.nn.functional.pad(accept[:, :-1].cumsum(dim=1), (1, 0))
    # Had the target picked the draft's own token, it would have gone on.
    scores = (reach[..., None] + log_probs).masked_fill(is_draft, -torch.inf)
    scores = scores.nan_to_num(-torch.inf, neginf=-torch.inf).flatten(1)
    log_prob, index = scores.topk(min(budget, scores.shape[1]))
    tokens = candidates.flatten(1).gather(1, index)
    return index // candidates.shape[-1], tokens, log_prob
