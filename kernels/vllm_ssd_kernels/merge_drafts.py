"""Merges a head's guesses and a match in the text into one draft for each request.

A request has a *candidate* for each of the head's guesses, and then one for each of the
match's tokens. The head's first guesses form its chain, and its others are side nodes,
each of which may have one child. The match shares the chain's nodes while the two
agree, and is a branch of its own after that. The draft is the likeliest candidates, so
parents come before their children.
"""

from typing import NamedTuple

import torch
from torch import Tensor

# The guesses at a depth that follow the chain. Any further ones are, in order, the
# children of the side nodes of the depth before.
CHOICES = 4
# What is known of a candidate. Each kind has `LEVELS` cells of the calibration table.
HEAD_ALONE, AGAINST_MATCH, BOTH, AGAINST_HEAD, MATCH_ALONE = range(5)
LEVELS = 8
CELLS = 5 * LEVELS
EVEN_LENGTH = 2  # A match of this many tokens is first thought right half of the time.
SUREST = 0.99  # Below 1, so that a child is less likely than its parent.


class Offers(NamedTuple):
    """By request."""

    guesses: Tensor  # [requests, depth, choices] int64, best first; -1 where none
    probs: Tensor  # [requests, depth, choices] float32
    match: Tensor  # [requests, K] int64
    match_counts: Tensor  # [requests], of those tokens that are real
    match_lengths: Tensor  # [requests], of the text that they followed
    slots: Tensor  # [requests]
    num_sampled: Tensor  # [requests]; 0 in the middle of a prompt


class Slots(NamedTuple):
    """By request slot. The last four hold the candidates of its last draft."""

    text: Tensor  # [slots, tokens]
    lengths: Tensor  # [slots], of the text
    caps: Tensor  # [slots], the most draft tokens that the request allows
    ends: Tensor  # [slots], the length of the text at which it stops
    branches: Tensor  # [slots], 1 if its draft may be a tree
    drafted_at: Tensor  # [slots], the length of its text then
    tokens: Tensor  # [slots, candidates] int64
    priors: Tensor  # [slots, candidates] float32: uncorrected chances, or 0 if no node
    cells: Tensor  # [slots, candidates] int32


class Merged(NamedTuple):
    tokens: Tensor  # [requests, K], and -1 after a draft's end
    # [requests, 1 + K, 3 + K]: each row's parent, its depth, and the rows from the root
    # to itself. Filler hangs from the root of a tree, and from the end of a chain.
    shapes: Tensor
    chances: Tensor  # [requests, K], of the whole path to each node
    sides: Tensor  # [requests], the nodes that a chain would not have held


def merge_drafts(
    offers: Offers,
    slots: Slots,
    factors: Tensor,  # [CELLS], which correct the priors
    totals: Tensor,  # [2, CELLS]: candidates that were right, and their priors' sum
    width: int,
) -> Merged:
    """It also adds to `totals` how each request's last candidates turned out."""
    requests, most = offers.match.shape
    merged = Merged(
        offers.match.new_empty(requests, most),
        offers.match.new_zeros(requests, 1 + most, 3 + most, dtype=torch.uint8),
        factors.new_empty(requests, most),
        factors.new_empty(requests),
    )
    if factors.is_cuda:
        from vllm_ssd_kernels.merge_drafts_triton import merge_drafts_triton

        merge_drafts_triton(offers, slots, factors, totals, width, merged)
    else:
        merge_drafts_torch(offers, slots, factors, totals, width, merged)
    return merged


class _Node(NamedTuple):
    token: int
    path: tuple[int, ...]  # The candidates from the root's child to this one.
    prior: float
    cell: int


def merge_drafts_torch(
    offers: Offers,
    slots: Slots,
    factors: Tensor,
    totals: Tensor,
    width: int,
    merged: Merged,
) -> None:
    (_, depth, choices), corrections = offers.guesses.shape, factors.tolist()
    for request, offer in enumerate(zip(*(o.tolist() for o in offers), strict=True)):
        guesses, probs, match, count, length, slot, sampled = offer
        _learn(slots, slot, sampled, depth, choices, totals)
        nodes = _nodes(guesses, probs, match[:count], length) if sampled else {}
        absent = _Node(-1, (), 0.0, 0)
        kept = [nodes.get(at, absent) for at in range(slots.tokens.shape[1])]
        tokens = [token for row in guesses for token in row] + match
        slots.tokens[slot] = torch.tensor(tokens)
        slots.priors[slot] = torch.tensor([node.prior for node in kept])
        slots.cells[slot] = torch.tensor([node.cell for node in kept])
        slots.drafted_at[slot] = slots.lengths[slot]

        room = max(0, int(slots.ends[slot] - slots.lengths[slot]) - 1)
        cap, chances = min(width, int(slots.caps[slot]), room), dict[int, float]()
        for at, (_, path, prior, cell) in nodes.items():
            if prior > 0 and len(path) <= cap and all(a in chances for a in path[:-1]):
                above = chances[path[-2]] if path[1:] else 1.0
                chances[at] = above * min(prior * corrections[cell], SUREST)
        # The likeliest chain is the head's own, or the one that ends in the match.
        own = {at for at in chances if at < depth * choices and not at % choices}
        matched = {a for at in chances if at >= depth * choices for a in nodes[at].path}
        chain = max(own, matched, key=lambda line: sum(chances[at] for at in line))
        branches = bool(slots.branches[slot])
        order = sorted(chances if branches else chain, key=lambda a: (-chances[a], a))
        served = {at: (nodes[at], chances[at]) for at in order[:cap]}
        merged.sides[request] = len(served.keys() - chain)
        _write(merged, request, served, branches)


def _learn(
    slots: Slots, slot: int, sampled: int, depth: int, choices: int, totals: Tensor
) -> None:
    """A candidate has been put to the test if the text went through its parent."""
    start = int(slots.lengths[slot]) - sampled
    if start != slots.drafted_at[slot]:
        return
    text = slots.text[slot, start : start + sampled].tolist()
    first, tokens = depth * choices, slots.tokens[slot].tolist()
    priors, cells, sums = slots.priors[slot].tolist(), slots.cells[slot], totals.numpy()
    on_chain, on_match = (
        _common(tokens[:first:choices], text),
        _common(tokens[first:], text),
    )
    for at, cell in enumerate(cells.tolist()):
        place, reached = (
            (at // choices, on_chain) if at < first else (at - first, on_match)
        )
        if not priors[at] or place >= sampled:
            continue
        if at < first and at % choices >= CHOICES:
            parent = tokens[_side_parent(at, choices)]
            is_tested = place - 1 <= reached and parent == text[place - 1]
        else:
            is_tested = place <= reached
        if is_tested:
            sums[0, cell] += tokens[at] == text[place]
            sums[1, cell] += priors[at]


def _nodes(
    guesses: list[list[int]], probs: list[list[float]], match: list[int], length: int
) -> dict[int, _Node]:
    """By candidate, parents first. Of two with the same path only one is a node."""
    choices = len(guesses[0])
    first, nodes = len(guesses) * choices, {}
    chain = tuple(range(0, first, choices))
    agreed = _common([row[0] for row in guesses], match)
    shared = 0.0  # The head's probability for the token at which the match branches.
    for place, row in enumerate(guesses):
        for choice, token in enumerate(row):
            at, prior = place * choices + choice, probs[place][choice]
            cell = min(int(prior * LEVELS), LEVELS - 1)
            above = chain[:place]
            if choice >= CHOICES:
                above = (*above[:-1], _side_parent(at, choices))
            elif place <= agreed and place < len(match):
                trust, level = _trust(length + place)
                if token != match[place]:
                    prior, cell = prior * (1 - trust), AGAINST_MATCH * LEVELS + cell
                elif choice:
                    shared = prior
                    continue
                else:
                    prior, cell = 1 - (1 - prior) * (1 - trust), BOTH * LEVELS + level
            if token >= 0:
                nodes[at] = _Node(token, (*above, at), prior, cell)
    path = chain[:agreed]
    for place in range(agreed, len(match)):
        (prior, level), kind = _trust(length + place), MATCH_ALONE
        if place == agreed and shared:
            prior, kind = 1 - (1 - shared) * (1 - prior), BOTH
        elif place == agreed < len(guesses) and guesses[place][0] >= 0:
            prior, kind = prior / 2, AGAINST_HEAD
        path += (first + place,)
        nodes[first + place] = _Node(match[place], path, prior, kind * LEVELS + level)
    return nodes


def _write(
    merged: Merged, request: int, served: dict[int, tuple[_Node, float]], branches: bool
) -> None:
    tokens, shapes, chances = (one[request].numpy() for one in merged[:3])
    rows = {at: row for row, at in enumerate(served, 1)}
    paths = [[0, *(rows[at] for at in node.path)] for node, _ in served.values()]
    for row in range(1 + len(served), len(shapes)):
        paths.append([0, row] if branches else list(range(row + 1)))
    for row, path in enumerate(paths, 1):
        shapes[row, : 2 + len(path)] = path[-2], len(path) - 1, *path
    tokens[:], chances[:] = -1, 0
    for column, (node, chance) in enumerate(served.values()):
        tokens[column], chances[column] = node.token, chance


def _side_parent(at: int, choices: int) -> int:
    return at - choices - (CHOICES - 1)


def _trust(length: int) -> tuple[float, int]:
    """The first guess at a match's next token being right, and that guess's level."""
    whole = length + EVEN_LENGTH
    return length / whole, LEVELS * length // whole


def _common(ours: list[int], theirs: list[int]) -> int:
    """The length of their common prefix."""
    pairs = enumerate(zip(ours, theirs, strict=False))
    return next((at for at, (a, b) in pairs if a != b), min(len(ours), len(theirs)))
