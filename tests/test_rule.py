"""The rule, in the replay. `benchmarks/replay` has all the cases, and takes longer."""

import ast
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from benchmarks.replay.cases import PROFILES, cases, texts
from benchmarks.replay.fixed import speed_of_the_best
from benchmarks.replay.runs import NO_DEADLINE, play, recovery
from vllm_ssd import control
from vllm_ssd.config.options import Options
from vllm_ssd.control.curve import Curve
from vllm_ssd.control.probe import Probe
from vllm_ssd.control.rule import Rule, Setting
from vllm_ssd.control.width import Round, WidthChooser
from vllm_ssd.drafter import clients, turns
from vllm_ssd.measure.replay import Replay, Situation
from vllm_ssd.tree import (
    chances,
    copy,
    drafts,
    forest,
    grower,
    keys,
    matches,
    priorities,
)

OWN_GPU, SHARED_GPU, CHEAP_ROWS, COSTLY_ROWS = PROFILES.values()
ONE = Situation(texts(0))


def started(profile, situation=ONE, steps=0, **options):
    replay = Replay(profile, Options(timeout_ms=NO_DEADLINE, **options))
    replay.enter(situation)
    run(replay, steps)
    return replay


def run(replay, steps):
    """Gives what the counters, the tokens and the seconds grew by."""

    def totals():
        own = {"tokens": replay.tokens, "seconds": replay.seconds}
        return vars(replay.client.counters) | own

    before = totals()
    for _ in range(steps):
        replay.step()
    return {name: total - before[name] for name, total in totals().items()}


# Each change has one profile in CI. Its other profiles are long tests.
CHANGES = {
    "load_draft mends the draft": "costly rows",
    "rows turn costly": "own GPU",
    "a prompt in every step": "own GPU",
    "the machine recovers": "cheap rows",
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "profile"),
    [
        pytest.param(name, profile, marks=() if profile == in_ci else pytest.mark.long)
        for name, in_ci in CHANGES.items()
        for profile in PROFILES
    ],
)
def test_after_a_change_it_nears_the_best_tree_or_chain_of_any_width(profile, name):
    """Simulated time does not depend on the machine."""
    best = speed_of_the_best(profile, name)
    profile = PROFILES[profile]
    case = cases(profile)[name]
    found = play(profile, case)
    assert found.speed(*case.stretch) > 0.95 * best
    assert recovery(profile, case, found) > 0.9


def test_where_rows_are_cheap_a_tree_gains_more_than_a_chain():
    tree, chain = (run(started(OWN_GPU, shape=s), 200) for s in ("tree", "chain"))
    assert tree["tokens"] > 1.05 * chain["tokens"] and not chain["side_tokens"]


def test_a_hopeless_request_gets_no_rows_while_its_neighbour_does():
    replay, rows = (
        started(COSTLY_ROWS, ONE._replace(batch=2, useless=0.5), staged=False),
        [],
    )
    for _ in range(20):
        replay.step()
        rows.append([len(replay.proposer.requests[slot].draft) for slot in (0, 1)])
    hopeless, good = np.mean(rows[5:], axis=0)
    assert 7.5 * hopeless < good


@pytest.mark.parametrize("overlap", ["auto", True])
def test_a_draft_that_was_right_rests_once_it_is_useless(overlap):
    replay = started(SHARED_GPU, steps=100, overlap=overlap)
    replay.enter(ONE._replace(useless=1.0))
    run(replay, 600)
    grown = run(replay, 400)
    assert grown["drafter_round_seconds"] < 0.03 * grown["seconds"]
    assert grown["tokens"] > 1.1 * 400  # Matches go on.


@pytest.mark.parametrize("overlap", ["auto", True])
@pytest.mark.parametrize("profile", [OWN_GPU, SHARED_GPU], ids=["own", "shared"])
def test_on_shared_hardware_a_prompt_waits_for_its_first_token(profile, overlap):
    replay = started(profile, overlap=overlap)
    read, passes = replay.model.read, []
    replay.model.read = lambda *args: passes.append(replay.tokens) or read(*args)
    run(replay, 3)
    assert min(passes) == bool(profile.share)


def test_the_wait_fallback_waits_for_a_first_draft():
    replay = started(SHARED_GPU, steps=1, fallback="wait", staged=False)
    assert len(replay.proposer.requests[0].draft) == 15


def test_the_wait_fallback_finishes_its_trees_however_slow_a_pass_is():
    quick, slow = (
        run(started(OWN_GPU, situation, fallback="wait", shape="tree"), 60)["tokens"]
        for situation in (ONE._replace(batch=4, pass_slowdown=n) for n in (1, 2000))
    )
    assert slow > 0.97 * quick


def test_a_batch_that_wants_no_drafts_gets_width_0_until_one_does():
    replay = started(OWN_GPU, ONE._replace(batch=4, cap=0), 4)
    assert replay.proposer.stats()["width"] == 0
    replay.enter(ONE._replace(batch=5))
    run(replay, 4)
    assert replay.proposer.stats()["width"] > 0


def test_a_burst_is_not_followed_where_its_rows_are_costly():
    grown = run(started(COSTLY_ROWS, ONE._replace(batch=64), 20), 60)
    assert grown["drafter_tokens"] < 0.1 * grown["tokens"]
    assert grown["misses_not_followed"] < 0.01 * grown["tokens"]


def test_without_overlap_nodes_are_read_only_while_the_worker_waits():
    replay = started(OWN_GPU, overlap=False)
    read, awaited = replay.model.read, []

    def read_and_note(rows, *args):
        awaited.extend([replay._is_waiting] * len(rows.depths))
        return read(rows, *args)

    replay.model.read = read_and_note
    assert run(replay, 100)["tokens"] > 200 and all(awaited)


def test_a_slow_link_is_seldom_waited_for():
    def waits(round_trip):
        replay, count = started(CHEAP_ROWS), 0
        wait = replay.client.wait_for_pass

        def wait_and_travel(deadline):
            nonlocal count
            answered, count = wait(deadline), count + 1
            replay.now += round_trip
            return answered

        replay.client.wait_for_pass = wait_and_travel
        assert run(replay, 200)["tokens"] > 600
        return count

    assert 4 * waits(0.4) < waits(0.0)


def test_a_long_prompt_on_shared_hardware_does_not_end_drafting():
    padded = [text._replace(tokens=[*range(2000), *text.tokens]) for text in texts(0)]
    replay = started(COSTLY_ROWS, Situation(padded))
    # The estimated speed-up has no need of plain steps, so only the rule sets widths.
    replay.proposer.rule.step_seconds.least_rows = 1
    widths = [run(replay, 1) and replay.proposer.stats()["width"] for _ in range(80)]
    assert all(widths) and replay.client.counters.accepted_tokens > 60


def test_new_weights_inherit_nothing_from_the_last_round():
    replay = started(OWN_GPU, ONE._replace(useless=1.0), 20)
    first_guess = started(OWN_GPU).proposer.rule.acceptance[0]
    replay.load_draft()
    replay.proposer.stats()
    assert replay.proposer.rule.acceptance[0] == first_guess


def test_rows_that_were_priced_before_any_step_was_timed_cost_what_they_took():
    rule = Rule(Setting(15, 16, True, False, 0.0, target_knee=12, drafter_knee=12))
    rule.begin([0], 15)
    chances = np.where(np.arange(15) < 3, 0.9, 0.0)[None]
    rule.row_counts(SimpleNamespace(chances=chances, counts=np.array([3])))
    rule.observe_step(1, 0.02)
    rule.observe_round(0.0, 0.0, 0.0)
    assert rule.end_step(1) == 15


def test_a_drafter_that_misses_its_deadline_is_no_longer_waited_for():
    replay = Replay(OWN_GPU, Options(timeout_ms=10))
    replay.enter(ONE._replace(pass_slowdown=20))
    assert run(replay, 250)["timeouts"] < 15


@pytest.mark.parametrize("gap", [5000, 10**6])
def test_a_batch_size_that_was_long_unused_has_sound_estimates(gap):
    chooser, step = WidthChooser(3, False, 0), Curve(100, 0.02)
    nothing, some = np.zeros(3), np.array([0.8, 0.5, 0.3])
    chooser.observe(gap, Round(nothing[:1], 0.003, 0.0))
    for now in range(gap, gap + 20):
        chooser.observe(now, Round(some, 0.003, 0.0))
    assert chooser.speeds(1, step)[3] == pytest.approx(
        2.6 / (step(4) + 0.003), rel=0.05
    )


def test_fewer_rows_are_tried_even_if_they_look_no_cheaper():
    replay = started(COSTLY_ROWS, steps=2)
    curve = replay.proposer.rule.step_seconds
    curve._seconds[:], curve.least_rows = 0.34, 1
    curve.observe = lambda rows, seconds: None
    rows = [run(replay, 1)["drafted_tokens"] for _ in range(30)]
    assert rows.count(7) >= 3 and rows.count(15) > 15


def test_rows_have_a_price_beside_the_longest_prompts():
    rule = Rule(Setting(15, 16, False, True, 0.0, target_knee=100, drafter_knee=100))
    for _ in range(2):
        rule.observe_prompts(32_000)
    assert rule.end_step(512) < 7


def test_stalled_passes_do_not_end_drafting():
    steady, stalling = (
        run(started(COSTLY_ROWS, ONE._replace(stalls=share), 30), 300)["drafts"]
        for share in (0.0, 0.03)
    )
    assert steady - stalling < 15


@pytest.mark.parametrize(("before", "slowdown", "steps"), [(230, 2, 6), (260, 3, 4)])
def test_drafting_resumes_soon_after_a_slow_moment(before, slowdown, steps):
    replay = started(COSTLY_ROWS, steps=before)
    replay.enter(ONE._replace(step_slowdown=slowdown, pass_slowdown=4 * slowdown))
    run(replay, steps)
    replay.enter(ONE)
    assert sum(not run(replay, 1)["drafter_passes"] for _ in range(150)) < 40


def test_one_outlier_is_left_out_and_two_are_a_change():
    curve = Curve(knee=12, seconds=1.0)
    for _ in range(20):
        curve.observe(4, 0.1)
    seen = [(curve.observe(4, time), curve(4)) for time in (1.0, 0.1, 0.15, 0.15)]
    changes, estimates = zip(*seen, strict=True)
    assert estimates == pytest.approx([0.1, 0.1, 0.1, 0.15])
    assert changes == (False, False, False, True)


def test_a_curve_learns_a_shape_far_from_its_first_guess():
    curve = Curve(knee=10_000, seconds=1.0)
    for rows in ([16] * 20 + [8] * 4) * 2 + [16] * 4:
        curve.observe(rows, rows / 100)
    assert curve(8) == pytest.approx(0.08, rel=0.1)


@pytest.mark.parametrize("lost_in_a_step", [0.0, 0.5, 20.0])
def test_probes_go_on_but_lose_at_most_a_fiftieth(lost_in_a_step):
    probe, lost, last, steps = Probe(0), 0.0, 0, 50_000
    for now in range(steps):
        probe.advance(now, is_catching_up=False)
        if probe.direction:
            probe.charge(lost_in_a_step)
            lost, last = lost + lost_in_a_step, now
    assert lost < 0.021 * steps and steps - last < max(270, 60 * lost_in_a_step)


def test_the_rule_has_at_most_twenty_tuning_numbers():
    paths = Path(control.__file__).parent.glob("*.py")
    modules = [ast.parse(path.read_text()) for path in paths]
    named = [
        number
        for module in modules
        for line in module.body
        if isinstance(line, ast.Assign)
        for number in getattr(line.value, "elts", [line.value])
        if isinstance(number, ast.Constant)
    ]
    in_functions = {
        node.value
        for module in modules
        for function in ast.walk(module)
        if isinstance(function, ast.FunctionDef)
        for node in ast.walk(function)
        if isinstance(node, ast.Constant) and isinstance(node.value, int | float)
    }
    # The curve's list of row counts is one more.
    assert 10 < len(named) + 1 <= 20 and in_functions <= {0, 1, 2, 3}


def test_nothing_is_compiled_once_requests_run():
    def signatures():
        modules = chances, copy, drafts, forest, grower, keys, matches, priorities
        modules += clients, turns
        found = [one for module in modules for one in vars(module).values()]
        return [list(one.signatures) for one in found if hasattr(one, "signatures")]

    grower.rehearse()
    clients.rehearse()
    started(COSTLY_ROWS)
    before = signatures()
    for options in ({}, {"fan_out": "geometric", "budget": 7, "staged": False}):
        assert (
            run(started(CHEAP_ROWS, ONE._replace(batch=2), **options), 20)["tokens"]
            > 50
        )
    assert any(before) and signatures() == before
