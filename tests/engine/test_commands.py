"""`bench` and `plan`, end to end on a tiny pair."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support.commands import run as command
from support.engines import PACED

from vllm_ssd import trace

pytestmark = pytest.mark.slow

ENGINE = {"dtype": "float32", "enforce_eager": True, "gpu_memory_utilization": 0.2}
ENGINE["kv_cache_memory_bytes"] = 1 << 26
GPU_TIMES = "--target-ms 1:25 256:35 --draft-ms 1:1 256:2"


def run(tiny, name, *argv, cores=()):
    pair = "--model", tiny("qwen3"), "--draft", tiny("qwen3", error=0.01)
    program = Path(sys.executable).with_name("vllm-ssd")
    shared = "--engine-args", json.dumps(ENGINE), "--max-tokens", "24", "-k", "3"
    return subprocess.run(
        [program, name, *pair, *shared, *argv],
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | PACED,
        preexec_fn=lambda: os.sched_setaffinity(0, cores or os.sched_getaffinity(0)),
    )


@pytest.mark.parametrize(
    "hardware", ["equal", pytest.param("equal own", marks=pytest.mark.long)]
)
def test_bench_keeps_what_ran_when_a_contender_fails(
    tiny, tmp_path, all_cores, capsys, hardware
):
    saved, plot, timeline = (tmp_path / name for name in ("a.json", "b.png", "c.json"))
    done = run(
        tiny,
        *("bench", "--methods", "plain", "suffix", "ssd", "--concurrency", "1", "8"),
        *("--speculative-config", '{"method": "no_such"}', "--temperature", "1"),
        *("--json", saved, "--plot", plot, "--trace", timeline, "--together", "5"),
        *("--hardware", *hardware.split()),
        cores=all_cores,
    )
    assert done.returncode == 1 and "no_such K=3 failed" in done.stdout
    assert " plain (" in done.stdout and " stock, suffix K=3 (" in done.stdout
    assert done.stdout.count("Verdict for ") == 2
    assert "interpreter" not in done.stdout and "did not keep" not in done.stdout
    capsys.readouterr()
    assert command(capsys, "report", saved) == (0, done.stdout)
    content = json.loads(saved.read_text())
    assert content["format"] == 2 and content["versions"]["vllm"]
    runs, own = (
        {
            (r["method"], r["concurrency"]): r
            for r in content["runs"]
            if n in r["hardware"]
        }
        for n in ("equal", "own")
    )
    assert runs["no_such", 1]["error"] and len(runs["ssd", 8]["repeats"]) == 2
    # With a memory of earlier answers, the second repeat would copy the first.
    assert runs["suffix", 1]["repeats"][1]["tokens_per_round"] < 1.3
    if "own" in hardware and "TRITON_INTERPRET" in os.environ and len(all_cores) > 1:
        assert own["plain", 1]["devices"] == own["ssd", 1]["target_cores"]
        assert own["plain", 1]["devices"] < own["ssd", 1]["devices"] == len(all_cores)
        assert own["ssd", 1]["repeats"][0]["same_as_plain"] == 6
    for load, answers in ((1, 6), (8, 8)):
        plain, ours = (runs[method, load]["repeats"][0] for method in ("plain", "ssd"))
        assert ours["same_as_plain"] == ours["answers"] == answers
        assert plain["decode_tokens_per_second"] > 0 < ours["decode_tokens_per_second"]
        assert ours["tokens_per_round"] > 1.3 > plain["tokens_per_round"] == 1
        assert (
            ours["flops_per_token"] > plain["flops_per_token"] and ours["hit_rate"] > 0
        )
    weights = 2 * 64 * (2 * 6 * 32 + 3 * 128) + 64 * 49152
    assert plain["flops_per_token"] == 2 * weights
    assert plot.read_bytes().startswith(b"\x89PNG")
    names = {event["name"] for event in trace.read(timeline)}
    # A target this small may well outrun its drafter in every round.
    assert {"verify", "pass", "miss"} <= names and names & {"hit", "late hit"}


@pytest.mark.long
def test_plan_replays_a_trace_of_the_pair(tiny):
    # A request's first and last rounds are short, so the answers must be long.
    flags = "--temperature 1 --budget 16 --max-tokens 96 --concurrency 1"
    done = run(tiny, "plan", *flags.split(), *GPU_TIMES.split())
    assert done.returncode == 0 and '"num_speculative_tokens": 3' in done.stdout
    row = next(line.split() for line in done.stdout.splitlines() if "(0." in line)
    # The draft agrees on most tokens, but only if it is given the target's noise.
    assert float(row[1]) == pytest.approx(3.3, abs=0.6)


@pytest.mark.long
def test_the_demo_shows_both_settings(tiny, all_cores):
    program = Path(sys.executable).with_name("vllm-ssd")
    model = tiny("qwen3", max_position_embeddings=2048)  # The demo's context.
    said = subprocess.check_output(
        [program, "demo", "--model", model, "--draft", model, "--max-tokens", "24"],
        text=True,
        preexec_fn=lambda: os.sched_setaffinity(0, all_cores),
    )
    has_spare_core = "TRITON_INTERPRET" in os.environ and len(all_cores) > 1
    assert said.count("Hit rate of SSD") >= 1 + has_spare_core
    assert (
        "Equal hardware." in said
        and " no\n" not in said.partition("Equal hardware.")[2]
    )
