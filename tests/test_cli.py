"""The commands, as far as they go without loading a model."""

import json
import subprocess
import sys

import pytest
from support.commands import run

from vllm_ssd.measure import prompts
from vllm_ssd.measure.budget import Budget
from vllm_ssd.measure.forecast import Curve
from vllm_ssd.measure.records import Guesses
from vllm_ssd.measure.replay import replay

PAIR = ["--model", "no/target", "--draft", "no/draft"]
TEXTS = ["Où est Paris?", "2 + 2, in {braces}\u2028and more", "Third"]
LINES = {
    "prompts.txt": TEXTS,
    "prompts": [json.dumps({"prompt": text}, ensure_ascii=False) for text in TEXTS],
    "prompts.jsonl": [
        json.dumps({"messages": [{"role": "user", "content": TEXTS[0]}]}),
        json.dumps({"turns": [TEXTS[1], "A second turn"]}),
        json.dumps({"question": TEXTS[2], "answer": "3"}),
    ],
}


def test_help_imports_nothing_heavy():
    code = (
        "import sys, vllm_ssd.cli; print({'vllm', 'torch', 'numpy'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", code]) == b"set()\n"


@pytest.mark.parametrize("name", LINES)
@pytest.mark.parametrize(
    ("start", "between", "end"),
    [("", "\n", "\n"), ("\ufeff", "\r\n", "\r\n"), ("\n", "\n \n", ""), ("", "\r", "")],
)
def test_files_as_people_save_them(tmp_path, name, start, between, end):
    (tmp_path / name).write_bytes((start + between.join(LINES[name]) + end).encode())
    expected = [[{"role": "user", "content": text}] for text in TEXTS]
    assert prompts.load(tmp_path / name) == expected


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"prompt": "cut', "not one whole JSON object"),
        (b'{"text": "a"}', "not an object with one of the keys"),
        (b"[1]", "not an object"),
        (b'{"prompt": 3}', "'prompt' holds no text"),
        (b'{"turns": []}', "'turns' holds no text"),
        (b'{"messages": [{"role": "user"}]}', "'messages' must list"),
        (b'{"prompt": "caf\xe9"}', "not UTF-8"),
        (b'{"prompt": "\\ud800"}', "not UTF-8"),
    ],
)
def test_a_bad_line_is_named_before_any_model_is_sought(tmp_path, capsys, line, cause):
    (path := tmp_path / "p.jsonl").write_bytes(b'{"prompt": "a"}\n\n' + line)
    code, said = run(capsys, "bench", *PAIR, "--prompts", path)
    assert code == 1 and f"line 3: {cause}" in said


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
    given = "--target-ms 20 256:40 --draft-ms 2 --acceptance 0.8 --hit-rate 1 -k 4"
    code, said = run(capsys, "plan", *given.split(), "--concurrency", 1, 256)
    rows = {row[0]: row for line in said.splitlines() if len(row := line.split()) > 7}
    tokens, verify = 1 + 0.8 + 0.64 + 0.512 + 0.4096, 0.02 + 4 * 0.02 / 255
    speeds = 50, tokens / (verify + 4 * 0.002), tokens / verify
    assert list(map(float, rows["1"][1:4])) == pytest.approx(speeds, abs=0.1)
    assert code == 0 and rows["1"][-1] == "ssd" and rows["256"][-1] == "replica"
    config = json.loads(said.split("--speculative-config ")[1].strip().strip("'"))
    assert config["num_speculative_tokens"] == 4


def test_plan_says_what_it_needs(capsys):
    code, said = run(capsys, "plan", "--target-ms", 20)
    assert code == 1 and "--model and --draft" in said


class TestDoctor:
    @pytest.fixture(autouse=True)
    def keep_the_log_level(self, monkeypatch):
        """Or the level that `doctor` sets would reach the servers of later tests."""
        monkeypatch.setenv("VLLM_LOGGING_LEVEL", "INFO")

    def test_a_good_pair(self, tiny, capsys):
        code, said = run(
            capsys, "doctor", "--model", tiny("llama"), "--draft", tiny("qwen3")
        )
        assert code == 0 and "ok   pair" in said and "ok   memory" in said

    def test_a_plugin_that_is_left_out(self, capsys, monkeypatch):
        monkeypatch.setenv("VLLM_PLUGINS", "other")
        code, said = run(capsys, "doctor")
        assert code == 1 and "FAIL plugin" in said and "Add ssd" in said

    def test_another_vllm(self, capsys, monkeypatch):
        monkeypatch.setattr("vllm_ssd.plugin.version", lambda name: "0.34.0")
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
