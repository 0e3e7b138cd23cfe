"""`vllm-ssd plan`, from given figures and from the recorded trace of a real pair."""

import json

import numpy as np
import pytest
from support.commands import run

from benchmarks.replay.cases import texts
from vllm_ssd.cli import plan
from vllm_ssd.measure.costs import Costs, Curve, milliseconds, on_gpus
from vllm_ssd.measure.replay import Text
from vllm_ssd.measure.simulation import Simulation
from vllm_ssd.measure.survey import Survey

PASS = milliseconds({1: 2, 256: 3})
GPU = on_gpus(Costs(milliseconds({1: 25, 256: 35}), PASS, PASS, 1))


def test_a_curve_joins_its_points_and_goes_straight_on():
    curve = Curve({1: 10.0, 8: 10.0, 16: 18.0})
    assert [curve(rows) for rows in (0.5, 4, 8, 12, 32)] == [10, 10, 10, 14, 34]


def test_plan_from_given_figures(capsys):
    given = "--target-ms 20 256:40 --draft-ms 2 256:2 --acceptance 0.8 -k 4"
    more = "--hit-rate", 1, "--concurrency", 1, 256
    code, said = run(capsys, "plan", *given.split(), *more)
    rows = {row[0]: row for line in said.splitlines() if len(row := line.split()) > 7}
    tokens, verify = 1 + 0.8 + 0.64 + 0.512 + 0.4096, 0.02 + 4 * 0.02 / 255
    speeds = 50, tokens / (verify + 4 * 0.002), tokens / verify
    assert list(map(float, rows["1"][1:4])) == pytest.approx(speeds, abs=0.1)
    assert code == 0 and rows["1"][-1] == "ssd" and rows["256"][-1] == "replica"
    config = json.loads(said.split("--speculative-config ")[1].strip().strip("'"))
    assert config["num_speculative_tokens"] == 4


def test_plan_judges_only_timed_loads_and_weighs_a_baseline(capsys, tmp_path):
    given = "--target-ms 20 8:21 --draft-ms 2 8:2 --acceptance 0.8 --concurrency 1 64"
    more = "--baseline", "8:9000", "--json", tmp_path / "plan.json"
    code, said = run(capsys, "plan", *given.split(), *more)
    saved = json.loads((tmp_path / "plan.json").read_text())
    verdicts = {one["concurrency"]: one["fastest"] for one in saved["loads"]}
    assert code == 0 and verdicts == {1: "ssd", 8: "baseline", 64: None}
    rows = {row[0]: row for line in said.splitlines() if len(row := line.split()) > 7}
    assert rows["8"][-2:] == ["9000.0", "baseline"] and rows["64"][-2:] == ["-", "?"]
    assert json.dumps(saved["speculative_config"]) in said


def test_plan_for_replicas_on_one_drafter(capsys, tmp_path):
    given = "--target-ms 20 --draft-ms 2 64:2 640:20 --acceptance 0.8 --hit-rate 1 -k 4"
    more = "--concurrency", 1, "--replicas", 1, 8, 512, "--json", tmp_path / "plan.json"
    code, said = run(capsys, "plan", *given.split(), *more)
    one, eight, many = json.loads((tmp_path / "plan.json").read_text())["fleets"]
    speed = (1 + 0.8 + 0.64 + 0.512 + 0.4096) / 0.02
    assert code == 0 and one["per_device"] == pytest.approx(speed / 2)
    assert eight["per_device"] == pytest.approx(speed * 8 / 9)
    assert eight["stock_per_device"] == pytest.approx(speed * 20 / 28)
    assert many["of_a_drafter_each"] < 0.2 and "512 ?" in said


def test_plan_says_what_it_needs(capsys):
    code, said = run(capsys, "plan", "--target-ms", 20)
    assert code == 1 and "--model and --draft" in said


def planned(capsys, tmp_path, flags):
    code, said = run(capsys, "plan", *flags.split(), "--json", tmp_path / "plan.json")
    assert code == 0, said
    return said, json.loads((tmp_path / "plan.json").read_text())


def test_the_formula_says_what_it_is_and_gives_the_papers_figure(capsys, tmp_path):
    flags = "--target-ms 18.3 --draft-ms 2 --acceptance 0.874 --target-gpus 4 -k 7"
    said, _ = planned(capsys, tmp_path, f"{flags} --budget 16 --concurrency 1")
    assert "the SSD paper's formula" in said and "258.4 (0.86)" in said


def test_stock_is_not_charged_our_drafters_host_time(capsys, tmp_path):
    flags = "--target-ms 1:25 256:35 --draft-ms 32:2 256:3 1024:10 --acceptance 0.81"
    flags += " --hit-rate 0.76 --concurrency 1 --replicas 8"
    (free,), (charged,) = (
        planned(capsys, tmp_path, flags + more)[1]["fleets"]
        for more in ("", " --drafter-host-ms 32:3.3 256:33 1024:135")
    )
    assert charged["stock_per_device"] == free["stock_per_device"]
    assert (round(charged["per_device"]), round(free["stock_per_device"])) == (74, 109)


def test_stocks_rounds_follow_the_trace():
    """The draft is wrong at every fourth token, and the answer repeats its prompt."""
    tokens = [*range(100, 140)] * 2
    guesses = np.array([[token + 1] * 8 for token in tokens[40:]])
    guesses[3::4] = 7
    text = Text(tokens, guesses, np.full((40, 8), 0.1))
    step, free = Curve({1: 1.0}), Curve({1: 0.0})
    stock = Simulation(Costs(step, free, free, 0), [text], "tree", 40).stock
    assert stock(1, 1) == pytest.approx({"draft_model": 39 / 20, "suffix": 39 / 20})
    assert stock(1, 7) == pytest.approx({"draft_model": 39 / 10, "suffix": 39 / 5})


def test_with_models_it_replays_the_rule_in_each_setting(capsys, tmp_path, monkeypatch):
    found = Survey(list(texts(0)[:2]), GPU, 15, has_trees=True)
    monkeypatch.setattr(plan, "_survey", lambda args: found)
    flags = "--model a --draft b --max-tokens 192 --concurrency 1"
    said, saved = planned(capsys, tmp_path, f"{flags} --replicas 16")
    assert "With equal hardware" in said and "With the drafter on its own" in said
    assert "replay of the real rule" in said and saved["hardware"] == "own"
    (own,), (equal,) = (saved["settings"][name] for name in ("own", "equal"))
    assert saved["loads"] == [own] and own["num_speculative_tokens"] == 15
    own, equal = own["tokens_per_second"], equal["tokens_per_second"]
    assert own["ssd"] > equal["ssd"] > equal["stock"] == own["stock"] > own["plain"]
    assert "replica" in own and "replica" not in equal
    assert 0.3 < saved["fleets"][0]["of_a_drafter_each"] < 0.97
    _, chains = planned(capsys, tmp_path, f"{flags} --shape chain --hardware own")
    assert chains["loads"][0]["tokens_per_second"]["ssd"] < own["ssd"]
    assert chains["speculative_config"]["speculator_options"] == {"shape": "chain"}
