"""A bench's intervals, verdicts and sweep of K, from made-up turns."""

import json
import shlex
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from vllm_ssd.measure import results, saved, sweep
from vllm_ssd.measure.contenders import Contender
from vllm_ssd.measure.ratios import Judge
from vllm_ssd.measure.records import Answer, Machine
from vllm_ssd.measure.results import WITH_PROMPT, Run, Turn
from vllm_ssd.measure.verdicts import verdicts


def raced(label, seconds, machine=1.0, concurrency=1, hardware="equal", devices=1):
    """One repeat, in which each turn makes ten tokens in so many seconds."""
    method, total = label.split()[0], float(sum(seconds))
    config = None if method == "plain" else {"method": method, "model": "it's"}
    speeds = np.broadcast_to(machine, len(seconds)).tolist()
    turns = [
        Turn(n, 10, s, 10, s, speeds[n]) for n, s in enumerate(map(float, seconds))
    ]
    counted = Counter(
        seconds=total, decode_seconds=total, decode_tokens=10 * len(turns)
    )
    answers = [Answer(n, [1] * 10, [0.0]) for n in range(len(turns))]
    figures = results.figures(answers, counted, 0, Machine("", devices, 1, 0), None)
    given = {"devices": devices, "repeats": [figures], "hardware": [hardware]}
    return Run(method, label, config, concurrency, 0.0, turns=turns, **given)


def ratio(run, baseline):
    return Judge([run, baseline], [run, baseline]).ratio(run, baseline, WITH_PROMPT)


@pytest.mark.parametrize("turns", [2, 4, 12])
def test_an_interval_holds_the_true_ratio_19_times_in_20(turns):
    rng, held = np.random.default_rng(turns), 0
    for _ in range(400):
        lengths = rng.uniform(1, 2, turns)  # Both engines meet the same prompts.
        ours, plain = (lengths * rng.lognormal(0, 0.2, turns) for _ in range(2))
        low, high = ratio(raced("ssd", ours), raced("plain", 1.3 * plain)).interval
        held += low <= 1.3 <= high
    assert 0.92 <= held / 400 <= 0.98


def test_pairing_finds_a_small_gain_among_prompts_that_differ():
    lengths = np.array([1, 9, 3, 20, 2, 7])
    assert ratio(raced("ssd", lengths), raced("plain", 1.02 * lengths)).is_a_win


def test_a_baseline_whose_repeats_differ_twofold_gives_a_tie():
    found = ratio(raced("ssd", [1, 1]), raced("plain", [1.3, 3.8]))
    assert found.speed == pytest.approx(2.55) and found.is_a_tie


def test_an_engine_that_met_a_busy_machine_does_not_lose():
    plain, ours = raced("plain", [1] * 6), raced("ssd", [5] * 6, machine=0.5)
    (said,) = verdicts([plain, ours])
    assert ratio(ours, plain).is_a_tie and "no verdict, since the machine" in said


def test_a_stock_run_that_met_a_busy_machine_might_have_been_the_best():
    runs = [raced("suffix K=3", [2] * 6), raced("ssd", [1] * 6)]
    assert "use ssd" in next(verdicts(runs))
    runs.append(raced("suffix K=7", [4] * 6, machine=0.5))
    assert "no verdict" in next(verdicts(runs))


def test_a_noisy_third_does_not_make_the_clear_loser_the_choice():
    runs = [raced("plain", [5, 5]), raced("suffix", [2, 6]), raced("ssd", [3, 3])]
    assert "use suffix" in next(verdicts(runs))


def test_beating_a_baseline_on_fewer_cores_is_not_enough():
    runs = [raced("suffix", [10, 10]), raced("ssd", [10.2, 9.9])]
    runs += [raced("suffix", [16, 16], hardware="own")]
    runs += [raced("ssd", [9.8, 10], hardware="own")]
    assert "use suffix. With equal hardware, it ties ssd" in next(verdicts(runs))


def test_drift_between_two_engines_is_no_win():
    plain, ours = raced("plain", [1.1] * 6, machine=0.88), raced("ssd", [1] * 6)
    assert ratio(ours, plain).is_a_tie and not ratio(ours, plain).was_busy


def test_drift_in_the_memorys_speed_alone_is_no_win():
    plain, ours = raced("plain", [1.1] * 6), raced("ssd", [1] * 6)
    assert ratio(ours, plain).is_a_win
    for run, memory in ((plain, 0.88), (ours, 1.0)):
        run.turns = [replace(turn, memory=memory) for turn in run.turns]
    assert ratio(ours, plain).is_a_tie and not ratio(ours, plain).was_busy


def test_each_load_ends_with_one_verdict_and_its_config():
    noisy = np.array([0.8, 1.2, 0.9, 1.05])
    runs = [
        raced(label, seconds * np.ones(4), concurrency=load, hardware=hardware)
        for hardware, slower in (("equal", 1), ("own", 2))
        for load, each in ((1, (3, 2, 1)), (4, (2, 1, noisy)), (16, (1, 2, 3)))
        for label, seconds in zip(
            ("plain", "suffix K=3", "ssd"), (slower * s for s in each), strict=True
        )
    ]
    one, four, sixteen = verdicts(runs)
    assert "use ssd. With equal hardware, it is 2.00x suffix K=3 and is 3.00x" in one
    config = json.loads(shlex.split(one.splitlines()[1])[1])
    assert config == {"method": "ssd", "model": "it's"}
    assert "use suffix K=3" in four and "ties ssd" in four
    assert "use plain" in sixteen and "No --speculative-config" in sixteen


def test_a_win_with_a_further_gpu_is_also_given_per_device():
    ours = raced("ssd", [2, 2], hardware="own", devices=2)
    (said,) = verdicts([raced("plain", [3, 3], hardware="own"), ours])
    assert "use ssd" in said and "Per device it is 0.75x" in said


def test_turns_are_saved_and_pooled_once(tmp_path):
    paths = tmp_path / "a.json", tmp_path / "b.json"
    for path, seconds in zip(paths, ([1, 2], [3, 4]), strict=True):
        saved.Results.of_this_machine({}, [raced("ssd", seconds)]).save(path)
    (merged,) = saved.merge(map(saved.load, paths * 2))
    assert [turn.seconds for turn in merged.runs[0].turns] == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("best", "most", "tried"),
    [
        ((1,), 64, [1, 2, 3, 5]),
        ((4,), 64, [2, 3, 5]),
        ((2, 10), 64, [1, 2, 3, 5, 7, 10, 15]),
        ((15,), 8, [3, 5, 7]),
        ((15,), 0, [3, 5]),
    ],
)
def test_the_sweep_goes_on_until_each_loads_best_k_is_passed(best, most, tried):
    key, contenders, runs = "num_speculative_tokens", [], []
    entering = [Contender("a", f"a K={k}", {key: k}, sweeps_to=most) for k in (3, 5)]
    while entering:
        contenders += entering
        runs += [
            raced(one.label, [1 + abs(one.config[key] - k)], concurrency=k)
            for one in entering
            for k in best
        ]
        entering = sweep.next_contenders(contenders, runs)
    assert sorted(one.config[key] for one in contenders) == tried
