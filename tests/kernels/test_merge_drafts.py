"""What a merged draft holds, and the Triton kernel against its twin."""

import copy
import os

import numpy as np
import pytest
import torch
from support import kernel_cases as cases

from vllm_ssd.verify.shapes import shapes_of
from vllm_ssd_kernels.lay_out_trees import PARENT
from vllm_ssd_kernels.merge_drafts import (
    BOTH,
    CELLS,
    CHOICES,
    HEAD_ALONE,
    LEVELS,
    MATCH_ALONE,
    Offers,
    merge_drafts,
    merge_drafts_torch,
)
from vllm_ssd_kernels.merge_drafts_triton import merge_drafts_triton

DEVICE = "cpu" if "TRITON_INTERPRET" in os.environ else "cuda"


class Request:
    """Its head guesses 1 or 2, and then 3 or 4."""

    def __init__(self, branches=True, has_child=False):
        self.guesses = torch.tensor([[[1, 2], [3, 4]]])
        self.probs = torch.tensor([[[0.6, 0.3], [0.7, 0.2]]])
        if has_child:  # After 2 it guesses 5.
            self.guesses = torch.nn.functional.pad(self.guesses, (0, 5), value=-1)
            self.probs = torch.nn.functional.pad(self.probs, (0, 5))
            self.guesses[0, 1, CHOICES], self.probs[0, 1, CHOICES] = 5, 0.9
        self.slots = cases.merge_slots(1, self.probs.numel() + 6, "cpu")
        self.slots.caps[0], self.slots.branches[0] = 6, branches
        self.slots.ends[0] = 99
        self.totals = torch.zeros(2, CELLS)

    def draft(self, match, length, sampled=(9,), width=6):
        """Gives the text along each node's path, likeliest first."""
        start, one = int(self.slots.lengths), torch.ones(1, dtype=torch.int64)
        self.slots.text[0, start : start + len(sampled)] = torch.tensor(sampled)
        self.slots.lengths[0] += len(sampled)
        offers = Offers(
            self.guesses,
            self.probs,
            torch.tensor([(match + [0] * 6)[:6]]),
            *(one * len(match), one * length, one * 0, one * len(sampled)),
        )
        merged = merge_drafts(offers, self.slots, torch.ones(CELLS), self.totals, width)
        paths = [""]
        for token, shape in zip(merged.tokens[0], merged.shapes[0, 1:], strict=True):
            if token >= 0:
                paths.append(f"{paths[shape[PARENT]]}{token}")
        return paths[1:]


@pytest.mark.parametrize(
    ("match", "length", "tree", "chain"),
    [
        ([], 0, "1 13 2 14", "1 13"),
        ([1, 3, 5, 6], 20, "1 13 135 1356 2 14", "1 13 135 1356"),
        ([2, 5, 6], 20, "2 25 256 1 13 14", "2 25 256"),
        ([1, 7, 8], 20, "1 17 178 13 2 14", "1 17 178"),
        ([7, 8], 1, "1 13 2 7 78 14", "1 13"),
    ],
)
def test_the_likeliest_paths_are_served_once_each(match, length, tree, chain):
    assert Request().draft(match, length) == tree.split()
    assert Request().draft(match, length, width=2) == tree.split()[:2]
    assert Request(branches=False).draft(match, length) == chain.split()


def test_a_side_nodes_child_is_served_after_it():
    assert Request(has_child=True).draft([], 0) == ["1", "13", "2", "25", "14"]
    assert Request(branches=False, has_child=True).draft([], 0) == ["1", "13"]


@pytest.mark.parametrize(
    ("sampled", "right", "priors"),
    [((2, 5, 9), 2, 1.8), ((2, 3), 1, 1.8), ((1, 5), 1, 1.8), ((7, 5), 0, 0.9)],
)
def test_a_side_nodes_child_is_judged_only_after_its_parent(sampled, right, priors):
    request = Request(has_child=True)
    request.draft([], 0)
    request.draft([], 0, sampled=sampled)
    assert request.totals.sum(dim=1).tolist() == pytest.approx([right, priors])


def test_it_learns_from_candidates_whose_parents_were_right():
    request = Request()
    request.draft([2, 5, 6, 7], 20, width=0)
    request.draft([], 0, sampled=(2, 5, 9))
    right, priors = request.totals.view(2, -1, LEVELS).sum(dim=2)
    assert right[BOTH] == right[MATCH_ALONE] == 1 and right.sum() == 2
    assert priors[MATCH_ALONE] == pytest.approx(21 / 23 + 22 / 24)
    assert priors[HEAD_ALONE] == 0  # The text left the head's chain before 3 and 4.


def test_it_learns_nothing_across_steps_that_did_not_draft():
    request = Request()
    request.draft([1, 3], 20)
    request.slots.lengths[0] += 5
    request.draft([], 0, sampled=(1, 3))
    assert not request.totals.any()


@pytest.mark.parametrize("seed", range(24))
def test_the_kernel_equals_its_twin(seed):
    ours = cases.merge(seed, DEVICE)
    twins = copy.deepcopy(cases.merge(seed, "cpu"))
    merge_drafts_triton(*ours)
    merge_drafts_torch(*twins)
    torch.testing.assert_close(ours, twins, check_device=False)
    shapes = twins[-1].shapes.numpy()
    assert np.array_equal(shapes, shapes_of(shapes[:, 1:, PARENT].astype(np.int64)))


def test_no_draft_is_longer_than_what_the_request_may_still_make():
    request = Request()
    request.slots.ends[0] = 4
    assert len(request.draft([1, 3, 5, 6], 8)) == 2
    assert request.draft([1, 3, 5, 6], 8, sampled=(1, 3)) == []
