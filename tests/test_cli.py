"""The commands, as far as they go without loading a model."""

import argparse
import json
import socket
import subprocess
import sys
from importlib.metadata import version

import pytest
from support.commands import run
from support.heads import save_head, save_target
from support.server import free_port

from vllm_ssd.cli import bench, demo
from vllm_ssd.measure.budget import Budget
from vllm_ssd.measure.contenders import assign_hardware
from vllm_ssd.measure.forecast import Curve
from vllm_ssd.measure.process import Remote
from vllm_ssd.measure.records import Guesses, Piece
from vllm_ssd.measure.table_replay import replay

PAIR = ["--model", "no/target", "--draft", "no/draft"]


def test_help_imports_nothing_heavy():
    code = (
        "import sys, vllm_ssd.cli; print({'vllm', 'torch', 'numpy'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", code]) == b"set()\n"


def test_version(capsys):
    assert run(capsys, "--version") == (0, f"vllm-ssd {version('vllm-ssd')}\n")


@pytest.mark.parametrize(
    ("argv", "cause"),
    [
        (["-k", "0"], "whole number from 1"),
        (["--temperature", "nan"], "number from 0 to 2"),
        (["--engine-args", "[]"], "JSON object"),
        (["--json", "/no/folder/out.json"], "cannot write"),
        (["--plot", "out.gif"], ".png"),
        (["--json", "same", "--prompts", "same"], "different files"),
        (["--prompts", "/dev/null"], "no prompts"),
        (["--prompts", "/dev/zero"], "over 64 MiB"),
        (["--hardware", "spare"], "invalid choice"),
        (["--methods"], "Nothing to run"),
        (["--speculative-config", "{}"], 'needs a "method"'),
        (["--speculative-config", '{"method":"ssd","speculator_options":3}'], "object"),
    ],
)
def test_bad_arguments(capsys, argv, cause):
    code, said = run(capsys, "bench", *PAIR, *argv)
    assert code and cause in said


@pytest.mark.parametrize("draft", ["eagle3", "mtp", "suffix", "draft_model"])
def test_bench_races_a_draft_under_its_own_stock_method(tiny, tmp_path, draft):
    target, given = tiny("qwen2", num_hidden_layers=4), {}
    if draft == "mtp":
        target = save_target(target, tmp_path / "target", mtp=True)
    elif draft == "eagle3":
        given = {"model": save_head(draft, tmp_path / "head")}
    elif draft == "draft_model":
        given = {"model": tiny("qwen3")}
    bench.add_parser((parser := argparse.ArgumentParser()).add_subparsers())
    argv = ["bench", "--model", target, "--methods", "draft_model", "ssd", "-k", "3"]
    args = parser.parse_args(argv + ["--draft", given.get("model")] * bool(given))
    stock, ours = bench._with_heads(args)
    assert ours.is_head == (draft != "draft_model")
    if ours.is_head:
        field = assign_hardware([stock, ours], args.hardware, {})
        settings = {one.hardware for one in field.contenders}
        assert len(field.contenders) == 2 and len(settings) == 1
    assert stock.config.items() >= ({"method": draft} | given).items()
    assert ours.config == {"method": "ssd", "num_speculative_tokens": 3} | given
    assert (stock.label, ours.label) == (f"{draft} K=3", "ssd K=3")


def test_replay():
    """The draft is wrong at the third token, whose truth is its second choice."""
    candidates = [[5, 9, 8], [6, 9, 8], [1, 7, 8], [8, 9, 7], [9, 1, 8], [4, 9, 8]]
    drafted = [row[0] for row in candidates]
    log_probs = [[-0.1, -3.0, -9.0]] * 6
    text = Guesses([5, 6, 7, 8, 9, 4], drafted, [-0.1] * 6, candidates, log_probs)
    assert replay([text], 2, Budget(1)) == (3, 0.5, 1, None)
    assert replay([text], 2, Budget(4)) == (3, 1, 4, None)
    assert replay([text], 1, Budget(1)).tokens == 6 / 4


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


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--listen tcp://0.0.0.0:7700", "needs a key"),
        ("--listen 127.0.0.1:7700", "looks like tcp://127.0.0.1:7700"),
        ("--listen tcp://127.0.0.1:70000", "from 1 to 65535"),
        ("--listen tcp://localhost:{busy}", "already in use"),
        ("--listen tcp://localhost:{free} --http-port {busy}", "Cannot serve /health"),
        ("--max-clients 1024", "at most 16,384"),
    ],
)
def test_the_drafter_refuses_before_it_loads(capsys, flags, words):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        flags = flags.format(busy=busy.getsockname()[1], free=free_port())
        code, said = run(capsys, "drafter", "no/model", *flags.split())
    assert code == 1 and words in said


def test_plan_says_what_it_needs(capsys):
    code, said = run(capsys, "plan", "--target-ms", 20)
    assert code == 1 and "--model and --draft" in said


class TestDoctor:
    @pytest.fixture(autouse=True)
    def keep_the_log_level(self, monkeypatch):
        """Or the level that `doctor` sets would reach the servers of later tests."""
        monkeypatch.setenv("VLLM_LOGGING_LEVEL", "INFO")

    def test_a_good_pair(self, tiny, capsys, tmp_path):
        pair = "--model", tiny("llama", num_hidden_layers=3), "--draft", tiny("qwen3")
        code, said = run(capsys, "doctor", *pair, "--json", tmp_path / "a.json")
        assert code == 0 and "ok   pair" in said and "ok   memory" in said
        findings = json.loads((tmp_path / "a.json").read_text())["findings"]
        lines = [
            f"{one['verdict']:5}{one['check']:11}{one['text']}" for one in findings
        ]
        assert len(lines) == 8 and {*lines} <= {*said.splitlines()}

    def test_a_head(self, tiny, capsys, tmp_path):
        target, head = tiny("qwen3"), save_head("eagle3", tmp_path / "head")
        code, said = run(capsys, "doctor", "--model", target, "--draft", head)
        assert code == 0 and f"It drafts from the eagle3 head of {head}" in said
        assert "Drafting runs in the target's workers." in said

    def test_the_shape_and_its_reason(self, tiny, capsys):
        def shape(model, option="auto", **args):
            spec = json.dumps({"speculator_options": {"shape": option}})
            flags = "--speculative-config", spec, "--engine-args", json.dumps(args)
            return run(capsys, "doctor", "--model", model, *flags)[1]

        model = tiny("qwen3")
        assert "ok   shape      The target verifies trees, unless" in shape(model)
        assert "chains, as its options ask" in shape(model, "chain")
        short = {"max_model_len": 7}
        assert "no trees with a max_model_len" in shape(model, **short)
        assert "FAIL shape      speculator_options" in shape(model, "tree", **short)

    def test_the_file_of_vllm_serve(self, tiny, capsys, tmp_path):
        (path := tmp_path / "serve.yaml").write_text(
            f"model: {tiny('llama')}\nport: 8001\nmax_model_len: 128\n"
            f"speculative-config:\n  method: ssd\n  model: {tiny('llama')}\n"
            "  speculator_options:\n    budget: '16'\n"
        )
        code, said = run(capsys, "doctor", "--config", path)
        assert code == 0 and "warn pair       The draft is no smaller" in said
        larger = tiny("llama", num_hidden_layers=3)
        assert (
            "ok   pair" in run(capsys, "doctor", "--config", path, "--model", larger)[1]
        )

    @pytest.mark.parametrize(
        ("content", "cause"),
        [
            ("", "must hold settings"),
            ("port: 1", "names no model"),
            ("model: [a", "line 1"),
            ("model: a\nno-such: 1", "--no-such"),
            ("model: a\nspeculative-config: {method: ngram}", "not 'ngram'"),
        ],
    )
    def test_a_bad_file(self, capsys, tmp_path, content, cause):
        (path := tmp_path / "serve.yaml").write_text(content)
        code, said = run(capsys, "doctor", "--config", path)
        assert code == 1 and "FAIL pair" in said and cause in said

    def test_a_plugin_that_is_left_out(self, capsys, monkeypatch):
        monkeypatch.setenv("VLLM_PLUGINS", "other")
        code, said = run(capsys, "doctor")
        assert code == 1 and "FAIL plugin" in said and "Add ssd" in said

    def test_another_vllm(self, capsys, monkeypatch):
        monkeypatch.setattr("vllm_ssd.compat.versions.version", lambda name: "0.34.0")
        code, said = run(capsys, "doctor")
        assert code == 1 and "FAIL vLLM" in said and "uv pip install" in said

    def test_a_vllm_that_lacks_a_private_name(self, capsys, monkeypatch):
        monkeypatch.delitem(sys.modules, "vllm_ssd.compat.host", raising=False)
        monkeypatch.delattr("vllm.utils.torch_utils._cgroup_cpu_limit")
        code, said = run(capsys, "doctor")
        assert code == 1 and "FAIL internals" in said and "_cgroup_cpu_limit" in said

    def test_a_device_that_is_not_there(self, tiny, capsys):
        spec = {
            "model": tiny("llama"),
            "speculator_options": {"draft_device": "cuda:99"},
        }
        argv = "--model", tiny("llama"), "--speculative-config", json.dumps(spec)
        code, said = run(capsys, "doctor", *argv)
        assert code == 1 and "FAIL placement" in said and "Use 'auto'" in said

    def test_a_target_that_cannot_fit(self, tiny, capsys):
        huge = json.dumps({"hf_overrides": {"intermediate_size": 1 << 34}})
        argv = "--model", tiny("llama"), "--draft", tiny("llama"), "--engine-args", huge
        code, said = run(capsys, "doctor", *argv)
        assert code == 1 and "FAIL memory" in said


def test_a_failed_start_ends_without_a_traceback(capfd):
    """The engine's process is still in an exit handler when it is told to end."""
    code = "import atexit, time; atexit.register(time.sleep, 1); 1 / 0"
    with pytest.raises(RuntimeError, match="division by zero"):
        Remote("builtins:exec", code, {}).__enter__()
    assert capfd.readouterr().err == ""


def test_the_demo_compares_speeds_and_tokens_with_plains():
    def answer(*outputs):
        pieces = [Piece(10 + n / 2, tokens, "") for n, tokens in enumerate(outputs)]
        return demo.Answer(pieces, hits=1, lookups=4)

    answers = {
        "Plain": answer([1], [2], [3], [4]),
        "Stock": answer([1], [2, 3], [5]),
        "SSD": answer([1], [2, 3, 4]),
    }
    rows = [line.split() for line in demo.summary(answers).splitlines()]
    assert rows[1:4] == [
        ["Plain", "2.0", "1.00x", "1.00", "yes"],
        ["Stock", "3.0", "1.50x", "1.50", "no"],
        ["SSD", "6.0", "3.00x", "3.00", "yes"],
    ]
    assert "0.25" in rows[4]
    assert "too short" in demo.summary(answers | {"SSD": answer([1])})
