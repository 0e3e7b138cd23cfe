"""`vllm-ssd doctor` on this machine's own platform."""

import json
import shlex
import sys
from contextlib import closing

import pytest
from support.commands import run
from support.guests import SECRET, TRAITS, Shared
from support.heads import save_head, save_target
from support.server import free_port


@pytest.fixture(autouse=True)
def keep_the_log_level(monkeypatch):
    """Or the level that `doctor` sets would reach the servers of later tests."""
    monkeypatch.setenv("VLLM_LOGGING_LEVEL", "INFO")


def test_a_good_pair(tiny, capsys, tmp_path):
    pair = "--model", tiny("llama", num_hidden_layers=3), "--draft", tiny("qwen3")
    code, said = run(capsys, "doctor", *pair, "--json", tmp_path / "a.json")
    assert code == 0 and "ok   pair" in said and "ok   memory" in said
    findings = json.loads((tmp_path / "a.json").read_text())["findings"]
    lines = [f"{one['verdict']:5}{one['check']:11}{one['text']}" for one in findings]
    assert len(lines) == 9 and {*lines} <= {*said.splitlines()}


def test_a_head(tiny, capsys, tmp_path):
    target, head = tiny("qwen3"), save_head("eagle3", tmp_path / "head")
    code, said = run(capsys, "doctor", "--model", target, "--draft", head)
    assert code == 0 and f"It drafts from the eagle3 head of {head}" in said
    assert "Drafting runs in the target's workers." in said


def test_the_shape_and_its_reason(tiny, capsys):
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


def test_the_file_of_vllm_serve(tiny, capsys, tmp_path):
    (path := tmp_path / "serve.yaml").write_text(
        f"model: {tiny('llama')}\nport: 8001\nmax_model_len: 128\n"
        f"speculative-config:\n  method: ssd\n  model: {tiny('llama')}\n"
        "  speculator_options:\n    budget: '16'\n"
    )
    code, said = run(capsys, "doctor", "--config", path)
    assert code == 0 and "warn pair       The draft is no smaller" in said
    larger = tiny("llama", num_hidden_layers=3)
    assert "ok   pair" in run(capsys, "doctor", "--config", path, "--model", larger)[1]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "must hold settings"),
        ("port: 1", "names no model"),
        ("model: [a", "line 1"),
        ("model: a\nno-such: 1", "--no-such"),
        ("model: a\nspec-model: b\nspeculative-config: {model: b}", "both in"),
    ],
)
def test_a_bad_file(capsys, tmp_path, content, cause):
    (path := tmp_path / "serve.yaml").write_text(content)
    code, said = run(capsys, "doctor", "--config", path)
    assert code == 1 and "FAIL pair" in said and cause in said


def test_a_plugin_that_is_left_out(capsys, monkeypatch):
    monkeypatch.setenv("VLLM_PLUGINS", "other")
    code, said = run(capsys, "doctor")
    assert code == 1 and "FAIL plugin" in said and "Add ssd" in said


def test_another_vllm(capsys, monkeypatch):
    monkeypatch.setattr("vllm_ssd.compat.versions.version", lambda name: "0.34.0")
    code, said = run(capsys, "doctor")
    assert code == 1 and "FAIL vLLM" in said and "uv pip install" in said


def test_a_vllm_that_lacks_a_private_name(capsys, monkeypatch):
    monkeypatch.delitem(sys.modules, "vllm_ssd.compat.host", raising=False)
    monkeypatch.delattr("vllm.utils.torch_utils._cgroup_cpu_limit")
    code, said = run(capsys, "doctor")
    assert code == 1 and "FAIL internals" in said and "_cgroup_cpu_limit" in said


def test_a_device_that_is_not_there(tiny, capsys):
    spec = {
        "model": tiny("llama"),
        "speculator_options": {"draft_device": "cuda:99"},
    }
    argv = "--model", tiny("llama"), "--speculative-config", json.dumps(spec)
    code, said = run(capsys, "doctor", *argv)
    assert code == 1 and "FAIL placement" in said and "Use 'auto'" in said


def test_a_target_that_cannot_fit(tiny, capsys):
    huge = json.dumps({"hf_overrides": {"intermediate_size": 1 << 34}})
    argv = "--model", tiny("llama"), "--draft", tiny("llama"), "--engine-args", huge
    code, said = run(capsys, "doctor", *argv)
    assert code == 1 and "FAIL memory" in said


def offered(said):
    return json.loads(shlex.split(said.split("For SSD, use ")[1].splitlines()[0])[1])


def test_a_target_alone_is_told_what_would_draft(tiny, capsys, tmp_path):
    code, said = run(capsys, "doctor", "--model", tiny("qwen2"))
    assert code == 0 and "It drafts from matches in the text alone" in said
    target = save_target(tiny("qwen2"), tmp_path / "target", mtp=True)
    code, said = run(capsys, "doctor", "--model", target)
    assert code == 0 and "the mtp head" in said and offered(said) == {"method": "ssd"}


@pytest.mark.parametrize("method", ["mtp", "ngram", "suffix", "eagle", "draft_model"])
def test_a_stock_config_is_turned_into_ours(tiny, capsys, tmp_path, method):
    target = save_target(tiny("qwen2"), tmp_path / "it's", mtp=True)
    alone = {"speculator_options": {"head": "suffix"}}
    draft = {"model": tiny("llama")}
    keys, kept = {
        "mtp": ({}, {}),
        "ngram": ({"prompt_lookup_max": 4}, alone),
        "suffix": ({"suffix_decoding_max_tree_depth": 8}, alone),
        "eagle": (draft, draft | {"speculator_options": {"head": "eagle"}}),
        "draft_model": (
            draft | {"max_model_len": 99, "draft_sample_method": "probabilistic"},
            draft | {"max_model_len": 99},
        ),
    }[method]
    stock = json.dumps({"method": method, "num_speculative_tokens": 1} | keys)
    code, said = run(capsys, "doctor", "--model", target, "--speculative-config", stock)
    assert code == 0 and offered(said) == {"method": "ssd"} | kept, said


def test_the_short_flags_of_a_stock_method(tiny, capsys, tmp_path):
    (path := tmp_path / "serve.yaml").write_text(
        f"model: {tiny('qwen3')}\nspec-model: {tiny('llama')}\nspec-tokens: 3\n"
    )
    code, said = run(capsys, "doctor", "--config", path)
    assert code == 0 and offered(said) == {"method": "ssd", "model": tiny("llama")}


@pytest.mark.parametrize("whose", ["target", "draft"])
def test_a_cache_that_the_platform_lacks(tiny, capsys, whose):
    cache = {"kv_cache_dtype": "int8_per_token_head"}
    spec = {"model": tiny("qwen3"), "speculator_options": {"shape": "chain"}}
    spec, args = (spec, cache) if whose == "target" else (spec | cache, {})
    flags = "--speculative-config", json.dumps(spec), "--engine-args", json.dumps(args)
    code, said = run(capsys, "doctor", "--model", tiny("qwen3"), *flags)
    assert code == 1 and "The portable CPU platform cannot run" in said


def test_a_remote_drafter_is_tried(tiny, capsys, monkeypatch):
    def placement(address):
        spec = {"model": tiny("llama"), "num_speculative_tokens": 4}
        spec["speculator_options"] = {"draft_device": address}
        flags = "--model", tiny("llama"), "--speculative-config", json.dumps(spec)
        code, said = run(capsys, "doctor", *flags)
        assert code == 0
        return next(line for line in said.splitlines() if " placement " in line)

    monkeypatch.setenv("VLLM_SSD_KEY", SECRET)
    assert "cannot be reached" in placement(f"tcp://127.0.0.1:{free_port()}")
    with closing(Shared()) as shared:
        assert "warn placement" in (said := placement(shared.address))
        assert "tokenizer" in said
        monkeypatch.setattr("vllm_ssd.fleet.sources.traits_of", lambda config: TRAITS)
        assert "takes this engine" in placement(shared.address)
        monkeypatch.setenv("VLLM_SSD_KEY", SECRET[::-1])
        assert "the same key" in placement(shared.address)
