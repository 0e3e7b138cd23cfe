"""An RL trainer's loop, and a KV connector, on tiny models."""

import os
import shutil
import signal
from pathlib import Path

import psutil
import pytest
import torch
from support.engines import Engine, RemoteError, ssd, wait_for
from support.models import random_prompts
from support.versions import IS_0_35

import vllm_ssd

pytestmark = pytest.mark.slow

PROMPTS = random_prompts(5, 17, 40)


def greedy(path):
    from transformers import AutoModelForCausalLM

    model, answers = AutoModelForCausalLM.from_pretrained(path), []
    for prompt in PROMPTS:
        tokens = torch.tensor([prompt["prompt_token_ids"]])
        whole = model.generate(tokens, max_new_tokens=32, eos_token_id=None)
        answers.append(whole[0, tokens.shape[1] :].tolist())
    return answers


def acceptance(engine, policy):
    with engine.counting() as grown:
        assert engine.tokens(PROMPTS, {}) == greedy(policy)
    return grown["acceptance"]


def send_weights(llm, path, part=""):
    from safetensors.torch import load_file

    weights = load_file(f"{path}/model.safetensors").items()
    weights = [pair for pair in weights if part in pair[0]]
    llm.collective_rpc("reload_weights", args=(weights,))


def memory(pid):
    if torch.cuda.is_available():
        free, total = torch.cuda.mem_get_info(torch.cuda.device_count() - 1)
        return total - free
    return psutil.Process(pid).memory_info().rss


@pytest.fixture(scope="module")
def policies(tiny):
    return tiny("qwen3"), tiny("qwen3", error=0.5)


@pytest.fixture(scope="module")
def engine(policies):
    args = {"load_format": "dummy", "enable_sleep_mode": torch.cuda.is_available()}
    args |= {"max_model_len": 1024, "max_num_seqs": 64}  # For a draft KV of some size.
    with Engine(policies[0], ssd(policies[0]), **args) as engine:
        yield engine


def test_a_trainers_loop(engine, policies):
    (old, new), pid = policies, engine.stats()["drafter_pid"]
    engine.run(send_weights, old)
    assert acceptance(engine, old) >= 0.95  # So the draft had real weights.

    awake = memory(pid)
    engine.run(lambda llm: llm.sleep())
    assert memory(pid) < awake - (100 << 20)
    engine.run(lambda llm: llm.wake_up(["weights"]))
    # vLLM 0.36 itself refuses an update that leaves out any weight.
    parts = ("layers.0.", "layers.1.", "embed", "lm_head", "model.norm")
    for part in parts if IS_0_35 else [""]:
        engine.run(send_weights, new, part)
    assert memory(pid) < awake - (100 << 20)
    engine.run(lambda llm: llm.wake_up(["kv_cache"]))
    assert acceptance(engine, new) < 0.3

    engine.run(vllm_ssd.load_draft, Path(new))
    assert acceptance(engine, new) >= 0.95

    engine.run(lambda llm: llm.sleep())
    engine.run(vllm_ssd.load_draft, old)
    engine.run(lambda llm: llm.wake_up())
    engine.run(send_weights, old)
    assert acceptance(engine, old) >= 0.95
    assert engine.stats()["drafter_pid"] == pid


def test_weights_that_do_not_fit_are_refused(engine, tiny, tmp_path):
    pid = engine.stats()["drafter_pid"]
    with pytest.raises(RemoteError, match="vocab_size is 49280, but the draft's"):
        engine.run(vllm_ssd.load_draft, tiny("qwen3", padding=128))
    with pytest.raises(RemoteError, match="its config cannot be read"):
        engine.run(vllm_ssd.load_draft, tmp_path)
    assert engine.stats()["drafter_pid"] == pid


def test_a_failed_load_leaves_the_last_good_weights(engine, policies, tmp_path):
    engine.run(send_weights, policies[1])
    engine.run(lambda llm: llm.reset_prefix_cache())
    engine.run(vllm_ssd.load_draft, policies[1])
    shutil.copy(f"{policies[1]}/config.json", tmp_path)
    with pytest.raises(RemoteError, match="Cannot find any model weights"):
        engine.run(vllm_ssd.load_draft, tmp_path)
    wait_for(lambda: engine.stats()["drafter_up"], 300)
    assert acceptance(engine, policies[1]) >= 0.95


def test_a_drafter_that_dies_in_sleep_is_not_started_until_the_wake(engine):
    os.kill(engine.stats()["drafter_pid"], signal.SIGKILL)
    engine.run(lambda llm: llm.sleep())

    def drafters():
        children = psutil.Process(engine.pid).children()
        return [one for one in children if "vllm_ssd.drafter" in one.cmdline()]

    with pytest.raises(AssertionError, match="not within"):
        wait_for(drafters, 3)
    engine.run(lambda llm: llm.wake_up())
    wait_for(drafters, 30)


@pytest.mark.long
def test_a_kv_connector(policies, tmp_path):
    connector = {"kv_connector": "ExampleConnector", "kv_role": "kv_both"}
    connector["kv_connector_extra_config"] = {"shared_storage_path": str(tmp_path)}
    args = {"kv_transfer_config": connector, "enable_prefix_caching": False}
    with Engine(policies[0], ssd(policies[0]), **args) as engine:
        assert acceptance(engine, policies[0]) >= 0.95
        assert acceptance(engine, policies[0]) >= 0.95
        assert engine.metric("vllm:external_prefix_cache_hits") >= 32
        # What the connector supplies is no licence to reuse a stranger's prefix.
        for _ in range(2):
            with engine.counting() as grown:
                (output,) = engine.generate(random_prompts(200), {"max_tokens": 4})
        assert output.num_cached_tokens > 150 and grown["drafter_tokens"] >= 200
