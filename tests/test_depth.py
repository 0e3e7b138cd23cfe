import numpy as np
import pytest

from vllm_ssd.control.depth import DepthChooser
from vllm_ssd.control.ema import MEMORY

MOST, BATCH = 4, 8


def depths(chooser, right, pass_seconds, matched=0.0, windows=6):
    """The head is `right` at each depth. A step without it takes one second."""
    rng, chosen = np.random.default_rng(0), []
    for _ in range(windows):
        for _ in range(MEMORY):
            accepted = (rng.geometric(1 - right, BATCH) - 1).clip(max=chooser.depth)
            runs = rng.integers(1, 16, BATCH) * (rng.random(BATCH) < matched)
            drafting = pass_seconds * (chooser.depth + 1)
            chooser.observe(np.maximum(accepted, runs), 15, 1.0, drafting)
        chosen.append(chooser.choose())
    return chosen


@pytest.mark.parametrize("right", [0.1, 0.4, 0.6, 0.85])
@pytest.mark.parametrize("pass_seconds", [0.01, 0.06, 0.3])
def test_the_depth_is_near_the_fastest(right, pass_seconds):
    def speed(depth):
        tokens = sum(right**n for n in range(depth + 1))
        return tokens / (1 + pass_seconds * (depth + 1))

    best = max(map(speed, range(1, MOST + 1)))
    chosen = depths(DepthChooser(MOST), right, pass_seconds)
    assert min(map(speed, chosen)) > 0.97 * best


def test_matches_are_not_credited_to_the_head():
    assert set(depths(DepthChooser(MOST), 0.05, 0.02, matched=0.5)) == {1}


def test_a_head_that_becomes_good_goes_deep_again():
    chooser = DepthChooser(MOST)
    assert depths(chooser, 0.1, 0.06, windows=1) == [1]
    assert depths(chooser, 0.85, 0.06, windows=4) == [2, 3, 4, 4]
    assert chooser.choose() == MOST  # With no steps, nothing changes.
