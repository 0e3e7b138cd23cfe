"""The rule against the best fixed setting, through phases of simulated time."""

import itertools

import numpy as np
import pytest
from support.made_up import HOPELESS, REPETITIVE, Machine, Phase, Simulation, text
from vllm_ssd.tree.terms import Timing

from vllm_ssd.control.rule import Rule, Setting
from vllm_ssd.tree import chances, drafts, keys, matches, worth
from vllm_ssd.tree import forest as tree
from vllm_ssd.tree.grower import rehearse

MACHINES = {
    "a spare GPU, async": Machine(200, 0.1, share=0.0, trims=False),
    "a shared GPU, async": Machine(200, 0.1, share=1.0, trims=False),
    "shared cores": Machine(20, 0.08, share=0.3, trims=True),
}
PHASES = {
    "a busy machine": Phase((1,), target=2, drafter=20),
    "free again": Phase((1,)),
    "slow and hopeless": Phase((HOPELESS,), target=3, drafter=3),
    "a good request": Phase((2,)),
    "a burst": Phase(tuple(range(2, 50))),
    "good and hopeless": Phase((2, 3, HOPELESS + 1, HOPELESS + 2)),
    "a dead drafter": Phase((2,), dead=True),
    "back again": Phase((2,)),
}
FIXED = [("wait", 1), ("wait", 3), ("wait", 7), ("skip", 3), ("skip", 7)]
RECOVERY_STEPS, TOKENS = 50, 400


def speed(simulation):
    tokens = seconds = steps = 0
    while tokens < TOKENS or steps < 10:
        began = simulation.now
        tokens, steps = tokens + simulation.step(), steps + 1
        seconds += (simulation.now - began) / simulation.drift
    return tokens / seconds


def serial_speed(machine, phase, lengths, width):
    """Stock speculation, with no noise in its times. Width 0 is plain decoding."""
    lengths, start, batch, steps = dict(lengths), sum(lengths.values()), len(lengths), 0
    while sum(lengths.values()) - start < TOKENS or steps < 10:
        for seed, length in lengths.items():
            truth, guesses, _ = text(seed)
            right = guesses[length - 1 :][:width, 0] == truth[length:][:width]
            lengths[seed] += 1 + right.cumprod().sum()
        steps += 1
    passes = width * machine.pass_seconds * (1 + batch / machine.knee) * phase.drafter
    verifying = (1 + batch * (width + 1) / machine.knee) * phase.target
    return (sum(lengths.values()) - start) / steps / (passes + verifying)


def best_fixed_speed(patch, machine, phase, lengths):
    """On the same text."""
    speeds = []
    for fallback, width in [] if phase.dead or HOPELESS in lengths else FIXED:
        fixed = Simulation(patch, machine, width, fallback=fallback)
        fixed.enter(phase, lengths)
        fixed.step()
        while not fixed.client.is_idle():
            fixed.client.listen(1.0)
        speeds.append(speed(fixed))
    widths = (0,) if phase.dead else (0, 1, 2, 3, 5, 7)
    return max(speeds + [serial_speed(machine, phase, lengths, k) for k in widths])


@pytest.mark.parametrize("machine", MACHINES.values(), ids=MACHINES)
@pytest.mark.slow
def test_it_is_near_the_best_fixed_setting_within_50_steps(machine, monkeypatch):
    simulation, found = Simulation(monkeypatch, machine), {}
    for name, phase in PHASES.items():
        simulation.enter(phase)
        for _ in range(RECOVERY_STEPS):
            simulation.step()
        found[name] = simulation.lengths(), speed(simulation)
    ratios = {
        name: ours / best_fixed_speed(monkeypatch, machine, PHASES[name], lengths)
        for name, (lengths, ours) in found.items()
    }
    print({name: round(float(ratio), 2) for name, ratio in ratios.items()})
    assert min(ratios.values()) > 0.95


@pytest.mark.parametrize("overlap", [True, False])
def test_where_rows_are_cheap_a_tree_gains_more_than_a_chain(monkeypatch, overlap):
    def speed_with(shape):
        machine = Machine(knee=200, pass_seconds=0.05, share=0.0, trims=True)
        simulation = Simulation(monkeypatch, machine, shape=shape, overlap=overlap)
        simulation.enter(Phase((1,)))
        return speed(simulation)

    assert speed_with("tree") > 1.05 * speed_with("chain")


def test_a_hopeless_request_gets_no_rows_while_its_neighbour_does(monkeypatch):
    simulation, rows = Simulation(monkeypatch, MACHINES["shared cores"]), [0, 0]
    simulation.enter(Phase((1, HOPELESS)))
    for _ in range(200):
        simulation.step()
        for slot, request in simulation.proposer.requests.items():
            rows[slot] += len(request.served)
    assert rows[0] > 300 and rows[1] < 40


def test_a_hopeless_draft_gets_no_credit_for_matches(monkeypatch):
    simulation = Simulation(monkeypatch, MACHINES["shared cores"])
    counters, tokens = simulation.client.counters, 0
    for seed in range(REPETITIVE, REPETITIVE + 8):
        simulation.enter(Phase((seed,)), {seed: 100})
        tokens += sum(simulation.step() for _ in range(50))
    steps = 8 * 50
    assert tokens > 1.5 * steps and counters.drafter_passes < steps / 2


def test_a_useless_draft_is_seldom_tried_until_it_is_right(monkeypatch):
    simulation = Simulation(monkeypatch, MACHINES["shared cores"])
    counters, followed = simulation.client.counters, []
    for seed in (*range(REPETITIVE, REPETITIVE + 12), *range(1, 41)):
        before = counters.drafter_tokens
        simulation.enter(Phase((seed,)), {seed: 100})
        for _ in range(50):
            simulation.step()
        followed.append(counters.drafter_tokens - before > 100)
    assert sum(followed[:12]) <= 5 and all(followed[-10:])


@pytest.mark.parametrize(
    ("good_rounds", "drafting", "goes_on"),
    [(0, 0.08, False), (60, 0.08, True), (200, 0.3, False)],
)
def test_poor_rounds_end_drafting_unless_it_has_clearly_paid(
    good_rounds, drafting, goes_on
):
    rule = Rule(Setting(7, True, 0.5, True, 1000, 1000))
    for accepted in [[1]] * good_rounds + [[]] * 70:
        rule.observe_step(1, 1.0)
        rule.observe_step(2, 1.0)
        rule.observe_round([accepted], 2, 7, drafting)
        if not rule.width(1):
            break
    assert bool(rule.width(1)) == goes_on


def test_drafting_that_never_pays_ends_though_the_load_keeps_changing():
    rule, widths = Rule(Setting(7, True, 0.5, True, 1000, 1000)), [7]
    for batch in [1, 1, 1, 3, 3, 3] * 50:
        rule.observe_step(batch, 1.0)
        if widths[-1]:
            rule.begin(batch, widths[-1])
            rule.observe_round([[]] * batch, batch, widths[-1], drafting=0.1)
        widths.append(rule.width(batch))
    assert widths.count(0) > 0.75 * len(widths)


def test_a_step_in_the_curve_below_the_batch_does_not_rest_the_drafter():
    rule = Rule(Setting(7, True, 0.0, True, 12, 12))
    for rows in [1, 2, 4, 8, 16] * 20:
        rule.observe_step(rows, 1.0 if rows == 1 else 1.4 + rows / 100)
        rule.observe_round([[1, 2]] * 2, 8, 7, drafting=0.0)
    rule.begin(2, 7)
    assert rule.gains(np.array([0.7])) > 0.4


def test_a_burst_is_not_followed_where_its_rows_are_dear(monkeypatch):
    simulation = Simulation(monkeypatch, Machine(1, 0.06, share=0.45, trims=True))
    counters, seeds = simulation.client.counters, itertools.count(1)
    for batch in (1, 8, 16) * 2:  # The first time teaches the rule its curve.
        before, behind = counters.drafter_tokens, counters.misses_not_followed
        simulation.enter(Phase(tuple(itertools.islice(seeds, batch))))
        tokens = sum(simulation.step() for _ in range(60))
    assert counters.drafter_tokens - before < 0.1 * tokens
    assert counters.misses_not_followed == behind


def test_without_overlap_the_drafter_works_only_while_the_worker_waits(monkeypatch):
    simulation = Simulation(monkeypatch, MACHINES["shared cores"], overlap=False)
    simulation.enter(Phase((1,)))
    for _ in range(5):
        simulation.step()
    simulation.client.counters = counters = type(simulation.client.counters)()
    assert sum(simulation.step() for _ in range(100)) > 200
    assert 0 < counters.drafter_round_seconds <= counters.wait_seconds + 1e-6


def test_a_slow_link_is_seldom_waited_for(monkeypatch):
    def waits(round_trip):
        simulation = Simulation(monkeypatch, Machine(192, 0.1, 0.0, True))
        proposer, wait, count = simulation.proposer, simulation.client.wait_for_pass, 0
        proposer._setting = proposer._setting._replace(is_shared=True)

        def wait_and_travel(deadline):
            nonlocal count
            answered, count = wait(deadline), count + 1
            simulation.now += round_trip
            return answered

        simulation.client.wait_for_pass = wait_and_travel
        simulation.enter(Phase((1,)))
        assert sum(simulation.step() for _ in range(200)) > 600
        return count

    assert 4 * waits(1.0) < waits(0.0)


def rounds_without_a_draft(simulation, steps):
    counters = simulation.client.counters
    before = counters.drafts
    for _ in range(steps):
        simulation.step()
    return steps - (counters.drafts - before)


@pytest.mark.parametrize("overlap", ["auto", False])
def test_a_stalled_pass_does_not_end_drafting(monkeypatch, overlap):
    simulation = Simulation(monkeypatch, Machine(16, 0.1, 0.5, True), overlap=overlap)
    simulation.enter(Phase((1,), stalls=0.03))
    assert rounds_without_a_draft(simulation, 300) < 15


@pytest.mark.parametrize("overlap", ["auto", False])
def test_drafting_is_back_as_soon_as_the_whole_machine_is(monkeypatch, overlap):
    simulation = Simulation(monkeypatch, Machine(16, 0.1, 0.5, True), overlap=overlap)
    missed = 0
    for _ in range(10):
        simulation.enter(Phase((1,), target=4, drafter=4))
        rounds_without_a_draft(simulation, 6)
        simulation.enter(Phase((1,)))
        missed += rounds_without_a_draft(simulation, 20)
    assert missed < 15


def terms_on_shared_cores(batch=1, unawaited_seconds=0.1, share=0.5):
    rule = Rule(Setting(7, True, share, True, 1000, 1000))
    for _ in range(100):
        rule.observe_step(batch, 1.0, busy=0.0)
        rule.observe_step(batch, 1 / (1 - share), busy=1.0)
        rule.observe_pass(Timing(batch, 0.1, awaited=True))
        rule.observe_pass(Timing(batch, unawaited_seconds, awaited=False))
    rule.begin(batch, 7)
    return rule.terms(waiting=False)


@pytest.mark.parametrize("seconds", [0.1, 0.17])
def test_a_pass_with_fewer_cores_is_priced_at_its_own_time(seconds):
    terms = terms_on_shared_cores(unawaited_seconds=seconds)
    assert terms.rate * terms.pass_seconds == pytest.approx(seconds / 2, rel=0.1)
    assert terms.wait_price == pytest.approx(0.05, rel=0.1)


def test_reading_ahead_saves_less_of_a_wait_that_others_would_need():
    shared, own = (terms_on_shared_cores(4, share=share) for share in (0.5, 0.0))
    assert shared.wait_price < own.wait_price / 3


@pytest.mark.parametrize("share", [0.0, 0.5])
def test_a_short_prompt_waits_for_the_first_token_on_shared_hardware(share):
    rule = Rule(Setting(7, True, share, True, 1000, 10))
    assert not rule.defers(4000)  # No pass has been timed.
    for _ in range(20):
        rule.observe_step(1, 1.0)
        rule.observe_pass(Timing(64, 0.3, awaited=False))
    assert rule.defers(800) == bool(share) and not rule.defers(4000)
    rule.begin(4, 7)
    assert rule.defers(100) == bool(share) and not rule.defers(800)


def test_nothing_is_compiled_once_requests_run(monkeypatch):
    def signatures():
        modules = (chances, drafts, keys, matches, tree, worth)
        found = [one for module in modules for one in vars(module).values()]
        return [list(one.signatures) for one in found if hasattr(one, "signatures")]

    rehearse()
    Simulation(monkeypatch, MACHINES["shared cores"])
    before = signatures()
    for options in ({}, {"fan_out": "geometric", "budget": 7, "staged": False}):
        simulation = Simulation(monkeypatch, MACHINES["shared cores"], **options)
        simulation.enter(Phase((1, 2)))
        assert sum(simulation.step() for _ in range(20)) > 50
    assert any(before) and signatures() == before
