"""What the log and `bench` say of a real proposer and drafter, in the replay."""

import re
from collections import Counter

import pytest

from benchmarks.replay.cases import PROFILES, texts
from benchmarks.replay.runs import NO_DEADLINE
from vllm_ssd.advice import advise, signs
from vllm_ssd.config.options import Options
from vllm_ssd.control import curve
from vllm_ssd.link.counters import Counters
from vllm_ssd.measure.costs import Curve
from vllm_ssd.measure.replay import Replay, Situation
from vllm_ssd.sources.model import log
from vllm_ssd.sources.speedup import Speedup, StepSize

GPU, CPU = PROFILES["own GPU"], PROFILES["costly rows"]
# Its further rows reach further experts, so its curve is nothing like the first guess.
EXPERTS = GPU._replace(step=Curve({1: 0.01, 8: 0.02, 64: 0.03, 256: 0.04}))
ONE = Situation(texts(0))
BURST, DEAD = ONE._replace(batch=64), ONE._replace(drafter_is_dead=True)
WAIT = {"fallback": "wait"}


def run(profile, situation, width=15, **options):
    replay = Replay(profile, Options(timeout_ms=NO_DEADLINE, **options), width)
    replay.enter(situation)
    for _ in range(200):
        replay.step()
    return replay


@pytest.mark.parametrize("batch", [1, 8])
@pytest.mark.parametrize("profile", [GPU, EXPERTS, CPU], ids=["GPU", "MoE", "CPU"])
def test_the_estimate_is_near_the_true_speedup(profile, batch):
    replay = run(profile, ONE._replace(batch=batch))
    truth = replay.tokens / batch * profile.step(batch) / replay.seconds
    stats = replay.proposer.stats()
    assert signs(stats)["estimated_speedup"] == pytest.approx(truth, rel=0.15)
    assert stats["estimated_speedup"] == pytest.approx(truth, rel=0.15)


@pytest.mark.parametrize("profile", [GPU, CPU], ids=["GPU", "CPU"])
def test_requests_that_want_no_drafts_are_as_fast_as_plain(profile):
    replay = run(profile, ONE._replace(batch=4, cap=0, step_slowdown=3, pauses=0.05))
    assert replay.proposer.stats()["estimated_speedup"] == pytest.approx(1, abs=0.02)


def test_there_is_no_estimate_where_no_plain_step_can_be_timed():
    assert run(EXPERTS, ONE, **WAIT).proposer.stats()["estimated_speedup"] is None


def test_a_plain_step_that_never_came_is_asked_for_again_ever_more_seldom():
    step_seconds = curve.Curve(knee=64, seconds=0.01)
    step_seconds.observe(3, 0.01)
    speedup = Speedup(step_seconds, Counters())

    def asks(batch, steps):
        count = 0
        for _ in range(steps):
            speedup.count_step(StepSize(batch, 16 * batch), batch, 0.02, 0.0)
            count += speedup.asks_for_a_plain_step()
        return count

    # The last request of each batch ends before it could be given a plain step.
    assert sum(asks(3, 20) + asks(1, 2) for _ in range(12)) == 16
    assert asks(1, 16) == 8
    assert asks(1, 2000) == 5 * 8  # They begin at 64, 128, 256, 512 and 1,024 steps.


def test_the_estimate_follows_steps_with_prompts():
    replay = run(GPU, ONE)  # Only here can a plain step be timed.
    replay.enter(ONE._replace(prompt_rows=8))
    replay.proposer.stats()  # This counts the last step.
    replay.client.counters.reset()
    tokens, began = replay.tokens, replay.now
    for _ in range(300):
        replay.step()
    truth = (replay.tokens - tokens) * GPU.step(9) / (replay.now - began)
    assert replay.proposer.stats()["estimated_speedup"] == pytest.approx(
        truth, rel=0.15
    )
    assert replay.proposer.stats()["steps"] == 0


@pytest.mark.parametrize(
    ("profile", "situation", "options", "said"),
    [
        (GPU, ONE._replace(pass_slowdown=0.3), {}, None),
        (PROFILES["shared GPU"], ONE, {}, None),
        (GPU, DEAD, {"staged": False}, "not paying: the drafter is down"),
        (CPU, BURST, {"width": 1} | WAIT, "not paying: verifying more rows costs"),
        (CPU._replace(is_gpu=True), BURST, {}, "not paying: drafts did not repay"),
        (GPU, ONE._replace(pass_slowdown=30), WAIT, "not paying: .* waiting"),
        (GPU, ONE._replace(pass_slowdown=2), {"width": 7} | WAIT, "hits are late"),
    ],
)
def test_the_advice_names_the_cause(profile, situation, options, said):
    replay = run(profile, situation, **options)
    replay.client.counters.reset()  # The log judges one stretch at a time.
    for _ in range(100):
        replay.step()
    advice = advise(signs(Counter(replay.proposer.stats())))
    assert re.search(said, advice) if said else advice is None, advice


def test_a_useless_draft_is_blamed_with_or_without_a_probe():
    replay, said = run(CPU, ONE._replace(useless=1), staged=False), {}
    for _ in range(3):
        replay.client.counters.reset()
        for _ in range(100):
            replay.step()
        stats = Counter(replay.proposer.stats())
        said[stats["drafts"] > 0] = advise(signs(stats))
    assert "not paying: the target rejects" in said[True]
    assert re.search("not paying: .* a draft that suits this text", said[False])


def test_the_log_gives_its_advice_once(monkeypatch):
    monkeypatch.setenv("VLLM_LOG_STATS_INTERVAL", "1e-9")
    replay, said = Replay(GPU, Options(staged=False)), []
    monkeypatch.setattr(log.logger, "warning", lambda _, text: said.append(text))
    replay.enter(DEAD)
    periodic = log.DrafterLog()
    for _ in range(400):
        replay.step()
        periodic.maybe_write(replay.proposer.stats)
    assert len(said) == 1 and "the drafter is down" in said[0]
