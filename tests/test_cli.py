"""The commands, as far as they go without loading a model."""

import argparse
import socket
import subprocess
import sys
from importlib.metadata import version

import pytest
from support.commands import run
from support.heads import save_head, save_target
from support.server import free_port

from vllm_ssd.cli import bench, demo
from vllm_ssd.measure.contenders import assign_hardware
from vllm_ssd.measure.process import Remote
from vllm_ssd.measure.records import Piece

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
