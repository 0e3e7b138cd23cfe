"""What the log and `bench` say of a real proposer and drafter, on simulated time."""

import re
from collections import Counter

import pytest
from support.made_up import HOPELESS, Machine, Phase, Simulation

from vllm_ssd.advice import advise, signs
from vllm_ssd.worker import log

GPU, CPU = Machine(200, 0.1, 0.0, False), Machine(12, 0.15, 0.5, True)
BURST = Phase(tuple(range(64)))


def run(monkeypatch, machine, phase, **options):
    """Gives the simulation, and its true speed over plain decoding."""
    simulation, plain = Simulation(monkeypatch, machine, **options), 0.0
    simulation.enter(phase)
    batch = len(phase.seeds)
    for _ in range(200):
        tokens = simulation.step()
        plain += tokens / batch * simulation.plain_seconds(batch) * simulation.drift
    return simulation, plain / simulation.now


@pytest.mark.parametrize("batch", [1, 8])
@pytest.mark.parametrize("machine", [GPU, CPU], ids=["GPU", "CPU"])
def test_the_estimate_is_near_the_true_speedup(monkeypatch, machine, batch):
    simulation, truth = run(monkeypatch, machine, Phase(tuple(range(batch))))
    stats = simulation.proposer.stats()
    assert signs(stats)["estimated_speedup"] == pytest.approx(truth, rel=0.15)
    assert stats["estimated_speedup"] == pytest.approx(truth, rel=0.15)


@pytest.mark.parametrize(
    ("machine", "phase", "options", "said"),
    [
        (GPU, Phase((0,), drafter=0.3), {}, None),
        (GPU, Phase((0,), dead=True), {}, "not paying: the drafter is down"),
        (CPU, Phase((HOPELESS,)), {}, "not paying: the target rejects"),
        (CPU, BURST, {}, "not paying: verifying more rows costs"),
        (CPU._replace(trims=False), BURST, {}, "not paying: drafts did not repay"),
        (GPU, Phase((0,), drafter=30), {"fallback": "wait"}, "not paying: .* waiting"),
        (
            GPU,
            Phase((0,), drafter=3),
            {"fallback": "wait", "width": 7},
            "hits are late",
        ),
    ],
)
def test_the_advice_names_the_cause(monkeypatch, machine, phase, options, said):
    simulation, _ = run(monkeypatch, machine, phase, **options)
    advice = advise(signs(Counter(simulation.proposer.stats())))
    assert re.search(said, advice) if said else advice is None, advice


def test_the_log_gives_its_advice_once(monkeypatch):
    monkeypatch.setenv("VLLM_LOG_STATS_INTERVAL", "1e-9")
    simulation, said = Simulation(monkeypatch, GPU), []
    monkeypatch.setattr(log.logger, "warning", lambda _, text: said.append(text))
    simulation.enter(Phase((0,), dead=True))
    periodic = log.PeriodicLog()
    for _ in range(400):
        simulation.step()
        periodic.maybe_write(simulation.proposer.stats)
    assert len(said) == 1 and "the drafter is down" in said[0]
