"""`merge_drafts` in Triton. One program holds all of a request's candidates."""

import triton
import triton.language as tl
from torch import Tensor

from vllm_ssd_kernels import merge_drafts as twin
from vllm_ssd_kernels.merge_drafts import Merged, Offers, Slots

_HEAD_ALONE, _AGAINST_MATCH, _BOTH, _AGAINST_HEAD, _MATCH_ALONE = (
    tl.constexpr(kind)
    for kind in (
        twin.HEAD_ALONE,
        twin.AGAINST_MATCH,
        twin.BOTH,
        twin.AGAINST_HEAD,
        twin.MATCH_ALONE,
    )
)
_LEVELS, _CELLS = tl.constexpr(twin.LEVELS), tl.constexpr(twin.CELLS)
_CHOICES = tl.constexpr(twin.CHOICES)
_EVEN_LENGTH, _SUREST = tl.constexpr(twin.EVEN_LENGTH), tl.constexpr(twin.SUREST)


@triton.jit(do_not_specialize=["width"])
def merge_drafts_kernel(
    guesses: tl.tensor,
    probs: tl.tensor,
    match: tl.tensor,
    match_counts: tl.tensor,
    match_lengths: tl.tensor,
    slots: tl.tensor,
    num_sampled: tl.tensor,
    text: tl.tensor,
    lengths: tl.tensor,
    caps: tl.tensor,
    stops: tl.tensor,
    branches: tl.tensor,
    drafted_at: tl.tensor,
    last_tokens: tl.tensor,
    last_priors: tl.tensor,
    last_cells: tl.tensor,
    tokens: tl.tensor,
    shapes: tl.tensor,
    chances: tl.tensor,
    sides: tl.tensor,
    factors: tl.tensor,
    totals: tl.tensor,
    text_stride: int,
    width: int,
    DEPTH: tl.constexpr,
    GUESSES: tl.constexpr,
    MOST: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    FIRST: tl.constexpr = DEPTH * GUESSES  # The match's first candidate.
    request = tl.program_id(0)
    slot = tl.load(slots + request).to(tl.int64)
    sampled, end = tl.load(num_sampled + request), tl.load(lengths + slot)
    at = tl.arange(0, BLOCK)
    exists = at < FIRST + MOST
    of_head, of_match = at < FIRST, (at >= FIRST) & exists
    on_chain = of_head & (at % GUESSES == 0)
    place = tl.where(of_head, at // GUESSES, at - FIRST)
    is_child = of_head & (at % GUESSES >= _CHOICES) & (place > 0)  # Of a side node.
    side_parent = at - GUESSES - (_CHOICES - 1)
    fork = tl.where(is_child, place - 1, place)  # Where its path leaves the chain.
    kept = slot * (FIRST + MOST) + at

    # A candidate has been put to the test if the text went through its parent.
    is_known = (
        exists & (place < sampled) & (tl.load(drafted_at + slot) == end - sampled)
    )
    start = text + slot * text_stride + end - sampled
    truth = tl.load(start + place, mask=is_known, other=-2)
    is_right = tl.load(last_tokens + kept, mask=exists, other=-1) == truth
    along_chain = tl.min(tl.where(on_chain & ~is_right, place, BLOCK))
    along_match = tl.min(tl.where(of_match & ~is_right, place, BLOCK))
    last_prior = tl.load(last_priors + kept, mask=exists, other=0.0)
    last_cell = tl.load(last_cells + kept, mask=exists, other=0)
    is_tested = is_known & (last_prior > 0)
    is_tested &= fork <= tl.where(of_head, along_chain, along_match)
    needs_parent = is_tested & is_child
    parent = tl.load(last_tokens + kept - at + side_parent, mask=needs_parent, other=0)
    is_tested &= parent == tl.load(start + fork, mask=needs_parent, other=0)
    tl.atomic_add(totals + last_cell, is_right.to(tl.float32), mask=is_tested)
    tl.atomic_add(totals + _CELLS + last_cell, last_prior, mask=is_tested)

    # Each new candidate gets a prior and a cell.
    count = tl.load(match_counts + request)
    guess = tl.load(guesses + request * FIRST + at, mask=of_head, other=-1)
    prob = tl.load(probs + request * FIRST + at, mask=of_head, other=0.0)
    matched = tl.load(match + request * MOST + place, mask=place < MOST, other=-1)
    token = tl.where(of_head, guess, matched)
    is_same = of_head & ~is_child & (place < count) & (guess == matched)
    agreed = tl.min(tl.where(on_chain & ~is_same, place, DEPTH))
    at_fork = place == agreed
    shared = tl.where(at_fork, tl.sum(tl.where(at_fork & is_same, prob, 0.0)), 0.0)
    is_opposed = tl.max((at_fork & on_chain & (guess >= 0)).to(tl.int32)) > 0
    kind = tl.where(
        of_head,
        tl.where(
            ~is_child & (place <= agreed) & (place < count),
            tl.where(is_same, _BOTH, _AGAINST_MATCH),
            _HEAD_ALONE,
        ),
        tl.where(
            shared > 0,
            _BOTH,
            tl.where(at_fork & is_opposed, _AGAINST_HEAD, _MATCH_ALONE),
        ),
    )
    length = tl.load(match_lengths + request).to(tl.int32) + place
    trust = length.to(tl.float32) / (length + _EVEN_LENGTH).to(tl.float32)
    prior = tl.where(kind == _AGAINST_MATCH, prob * (1 - trust), prob)
    prior = tl.where(of_head, prior, tl.where(kind == _AGAINST_HEAD, trust / 2, trust))
    either = 1 - (1 - tl.where(of_head, prob, shared)) * (1 - trust)
    prior = tl.where(kind == _BOTH, either, prior)
    level = tl.where(
        kind < _BOTH,
        tl.minimum((prob * _LEVELS).to(tl.int32), _LEVELS - 1),
        _LEVELS * length // (length + _EVEN_LENGTH),
    )
    is_node = tl.where(
        of_head,
        (guess >= 0) & ~(at_fork & is_same),
        of_match & (place >= agreed) & (place < count),
    ) & (sampled > 0)
    prior = tl.where(is_node, prior, 0.0)
    cell = tl.where(is_node, kind * _LEVELS + level, 0)
    tl.debug_barrier()  # Every thread has now read the last draft's candidates.
    tl.store(last_tokens + kept, token, mask=exists)
    tl.store(last_priors + kept, prior, mask=exists)
    tl.store(last_cells + kept, cell, mask=exists)
    tl.store(drafted_at + slot, end)

    # In this matrix, each candidate's row marks the path from the root to itself.
    is_above = on_chain[None, :] & (
        place[None, :] < tl.where(of_head, fork, agreed)[:, None]
    )
    is_above |= is_child[:, None] & (at[None, :] == side_parent[:, None])
    is_above |= (of_match & (place >= agreed))[None, :] & (
        of_match[:, None] & (at[None, :] < at[:, None])
    )
    on_path = is_above | (at[None, :] == at[:, None])
    given_parent = tl.minimum(prior * tl.load(factors + cell), _SUREST)
    logs = tl.log(tl.where(prior > 0, given_parent, 1.0))
    score = tl.sum(tl.where(on_path, logs[None, :], 0.0), axis=1)
    room = tl.maximum(0, tl.load(stops + slot) - tl.load(lengths + slot) - 1)
    cap = tl.minimum(tl.minimum(width, tl.load(caps + slot)), room)
    gaps = tl.sum((on_path & (prior <= 0)[None, :]).to(tl.int32), axis=1)
    is_live = (gaps == 0) & (place < cap)
    chance = tl.where(is_live, tl.exp(score), 0.0)

    # The likeliest chain is the head's own, or the one that ends in the match.
    to_match = of_match | (on_chain & (place < agreed))
    prefers_match = tl.sum(tl.where(to_match, chance, 0.0)) > tl.sum(
        tl.where(on_chain, chance, 0.0)
    )
    in_chain = tl.where(prefers_match, to_match, on_chain)
    may_branch = tl.load(branches + slot) != 0
    is_live &= in_chain | may_branch
    is_ahead = (score[None, :] > score[:, None]) | (
        (score[None, :] == score[:, None]) & (at[None, :] < at[:, None])
    )
    row = 1 + tl.sum((is_ahead & is_live[None, :]).to(tl.int32), axis=1)
    is_served = is_live & (row <= cap)
    tl.store(sides + request, tl.sum((is_served & ~in_chain).to(tl.float32)))

    COLUMNS: tl.constexpr = 3 + MOST
    tokens, chances = tokens + request * MOST - 1, chances + request * MOST - 1
    shapes += request * (1 + MOST) * COLUMNS
    tl.store(tokens + row, token, mask=is_served)
    tl.store(chances + row, chance, mask=is_served)
    shape = shapes + row * COLUMNS
    tl.store(shape, tl.max(tl.where(is_above, row[None, :], 0), axis=1), mask=is_served)
    tl.store(shape + 1, place + 1, mask=is_served)
    steps = shape[:, None] + 3 + place[None, :]
    tl.store(steps, row[None, :], mask=is_served[:, None] & on_path)

    # From here on, `at` counts the rows of the draft.
    is_filler = (at > tl.sum(is_served.to(tl.int32))) & (at <= MOST)
    tl.store(tokens + at, -1, mask=is_filler)
    tl.store(chances + at, 0.0, mask=is_filler)
    shape, depth = shapes + at * COLUMNS, tl.where(may_branch, 1, at)
    tl.store(shape, tl.where(may_branch, 0, at - 1), mask=is_filler)
    tl.store(shape + 1, depth, mask=is_filler)
    tl.store(
        shape[:, None] + 3 + at[None, :],
        tl.where(may_branch, at[:, None], at[None, :] + 1),
        mask=is_filler[:, None] & (at[None, :] < depth[:, None]),
    )


def merge_drafts_triton(
    offers: Offers,
    slots: Slots,
    factors: Tensor,
    totals: Tensor,
    width: int,
    merged: Merged,
) -> None:
    requests, depth, guesses = offers.guesses.shape
    merge_drafts_kernel[(requests,)](
        *(one.contiguous() for one in offers),
        *slots,
        *merged,
        factors,
        totals,
        slots.text.stride(0),
        width,
        DEPTH=depth,
        GUESSES=guesses,
        MOST=offers.match.shape[1],
        BLOCK=triton.next_power_of_2(slots.tokens.shape[1]),
    )
