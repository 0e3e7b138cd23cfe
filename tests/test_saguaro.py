"""The paper's formulas against brute force and simulation."""

import itertools
import random

import numpy as np
import pytest

from vllm_ssd.measure.formula import Round, tokens_a_round
from vllm_ssd.paper.fan_out import Shares, apportion, geometric_shares


@pytest.mark.parametrize("acceptance", [0.5, 0.7, 0.9])
@pytest.mark.parametrize("exponent", [0.4, 0.7])
@pytest.mark.parametrize(("draft_len", "budget"), [(2, 16), (4, 24)])
def test_the_geometric_split_is_the_optimum(acceptance, exponent, draft_len, budget):
    ends = [acceptance**k * (1 - acceptance) for k in range(draft_len)]
    ends.append(1 - sum(ends))

    def misses(split):
        return sum(end * f**-exponent for end, f in zip(ends, split, strict=True))

    cuts = itertools.combinations(range(1, budget), draft_len)
    best = min((np.diff([0, *cut, budget]) for cut in cuts), key=misses)
    split = apportion(budget, geometric_shares(draft_len, acceptance, exponent))
    assert sum(split) == budget and abs(best - split).max() <= 1
    assert misses(split) == pytest.approx(misses(best), rel=0.002)


def test_uniform_shares_and_a_budget_below_the_positions():
    assert Shares(uniform=True).split(12, 4) == [3, 3, 2, 2, 2]
    assert Shares(uniform=True).split(2, 4) == [1, 1, 0, 0, 0]
    assert Shares(uniform=False).split(5, 0) == [5]


@pytest.mark.parametrize(("acceptance", "exponent"), [(0.5, 0.4), (0.9, 1.0)])
def test_geometric_measures_its_two_rates(acceptance, exponent):
    rng, shares, seen = random.Random(0), Shares(uniform=False), []
    for _ in range(6000):
        accepted = next((k for k in range(4) if rng.random() > acceptance), 4)
        rank = 0 if rng.random() < 0.5 else int(rng.random() ** (-1 / exponent))
        shares.observe(4, accepted, list(range(rng.randint(0, 8))), rank)
        seen.append((shares.acceptance.mean, shares.exponent.mean))
    assert np.mean(seen[2000:], axis=0) == pytest.approx(
        (acceptance, exponent), rel=0.1
    )


def simulate(batch, hit_rate, on_a_hit, on_a_miss, table_time, fallback_time):
    """Tokens a verification pass, from two clocks; acceptance is token by token."""
    rng, now, tokens = np.random.default_rng(0), 0.0, 0
    for _ in range(20_000):
        verified, table_full = now + 1, now + table_time
        hits = rng.random(batch) < hit_rate
        now = max(verified, table_full) if hits.all() else verified + fallback_time
        accepted = rng.random((batch, 5)) < np.where(hits, on_a_hit, on_a_miss)[:, None]
        tokens += batch + accepted.cumprod(axis=1).sum()
    return tokens / batch / now


@pytest.mark.parametrize(
    ("batch", "on_a_miss", "table_time", "fallback_time"),
    [(1, 0.8, 0.6, 0.6), (4, 0.8, 1.4, 0.5), (8, 0.1, 0.6, 0)],
)
def test_the_speed_formula(batch, on_a_miss, table_time, fallback_time):
    tokens = tokens_a_round(0.8, 5), tokens_a_round(on_a_miss, 5)
    speed = Round(0.85, *tokens, table_time, fallback_time).speed(batch)
    simulated = simulate(batch, 0.85, 0.8, on_a_miss, table_time, fallback_time)
    assert speed == pytest.approx(simulated, rel=0.015)
