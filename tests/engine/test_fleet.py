"""Real engines on a real `vllm-ssd drafter`."""

import json
import os
import random
import subprocess
import sys
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import count
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families
from support import pace
from support.engines import Engine, RemoteError, ssd, wait_for
from support.fuzz import spoilt
from support.models import VOCAB, random_prompts
from support.server import free_port

import vllm_ssd
from vllm_ssd.fleet.address import key_for
from vllm_ssd.fleet.channel import GuestChannel
from vllm_ssd.link.messages import (
    PROTOCOL,
    Add,
    Constraints,
    Failed,
    Grammar,
    Hello,
    Leave,
    Plan,
    Progress,
    Ready,
    Remove,
    Sampling,
    Scope,
    Step,
)
from vllm_ssd.tree.priorities import Aim

pytestmark = pytest.mark.slow

K, OPTIONS = 4, {"budget": 8}
PROMPTS = random_prompts(5, 20)
PARAMS = {"temperature": 1, "seed": 3, "max_tokens": 120}
ENV = {pace.PASSES: "8"}


class Drafter:
    def __init__(self, model, log):
        self.address, self.log = f"tcp://127.0.0.1:{free_port()}", log
        self._url = f"http://127.0.0.1:{(port := free_port())}"
        args = {"dtype": "float32", "enforce_eager": True, "max_model_len": 1024}
        args |= {"kv_cache_memory_bytes": 8 << 20}  # Too little for the flood.
        command = [Path(sys.executable).with_name("vllm-ssd"), "drafter", model]
        command += [f"--listen={self.address}", f"--http-port={port}"]
        command += ["--engine-args", json.dumps(args)]
        command += ["--speculative-config", json.dumps(ssd(model, K, OPTIONS))]
        env = os.environ | {pace.SWITCH: "1", "VLLM_LOGGING_LEVEL": "DEBUG"}
        with log.open("w") as output:
            self.process = subprocess.Popen(
                command, stdout=output, stderr=output, env=env
            )

    def get(self, path):
        assert self.process.poll() is None, self.log.read_text()[-4000:]
        try:
            with urllib.request.urlopen(self._url + path, timeout=30) as response:
                return response.status, response.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()
        except OSError:
            return None

    def figure(self, name):
        families = text_string_to_metric_families(self.get("/metrics")[1])
        samples = [one for family in families for one in family.samples]
        (value,) = (s.value for s in samples if s.name == f"vllm:ssd_shared_{name}")
        return value


@pytest.fixture(scope="module")
def drafter(tiny, tmp_path_factory):
    drafter = Drafter(tiny("qwen3", 0.05), tmp_path_factory.mktemp("drafter") / "log")
    try:
        drafter.first_health = wait_for(lambda: drafter.get("/health"), 120)
        yield drafter
    finally:
        drafter.process.kill()
        drafter.process.wait()


@pytest.fixture(scope="module")
def engines(tiny, drafter):
    spec = ssd(tiny("qwen3", 0.05), K, OPTIONS | {"draft_device": drafter.address})
    with ExitStack() as stack:
        found = [
            stack.enter_context(
                Engine(tiny("qwen3"), spec, ENV, spare=False, max_model_len=1024)
            )
            for _ in range(3)
        ]
        wait_for(lambda: drafter.get("/health") == (200, "ok"), 300)
        wait_for(lambda: all(one.stats()["drafter_up"] for one in found), 60)
        yield found


def answer(engine):
    """The tokens, and the hit rate."""
    with engine.counting() as grown:
        tokens = engine.tokens(PROMPTS, PARAMS)
    return tokens, grown["hits"] / grown["lookups"]


@pytest.fixture(scope="module")
def local(tiny):
    """Plain's tokens, and the hit rate of a local drafter."""
    with Engine(tiny("qwen3"), ssd(tiny("qwen3", 0.05), K, OPTIONS), ENV) as engine:
        rate = answer(engine)[1]
    with Engine(tiny("qwen3")) as plain:
        return plain.tokens(PROMPTS, PARAMS), rate


def test_three_engines_do_as_well_as_with_a_drafter_each(drafter, local, engines):
    assert drafter.first_health == (503, "loading") and local[1] > 0.5
    with ThreadPoolExecutor(3) as pool:
        for tokens, rate in pool.map(answer, engines):
            assert tokens == local[0] and rate >= local[1] - 0.05
    assert drafter.figure("clients") == 3 and drafter.figure("passes_total") > 100


def test_one_floods_it_and_the_others_keep_drafting(drafter, local, engines):
    flooder, *others = engines
    with ThreadPoolExecutor(2) as pool:
        answers = [pool.submit(answer, one) for one in others]
        for seed in count():
            flooder.tokens(random_prompts(*[900] * 16, seed=seed), {"max_tokens": 4})
            if all(one.done() for one in answers):
                break
    assert flooder.stats()["misses_not_followed"] > 0
    for tokens, rate in (one.result() for one in answers):
        assert tokens == local[0] and rate >= local[1] - 0.15


def test_an_engine_cannot_change_the_others_drafter(tiny, local, engines):
    first, second, _ = engines
    with pytest.raises(RemoteError, match="serves other engines too"):
        first.run(vllm_ssd.load_draft, tiny("qwen3"))
    first.run(lambda llm: llm.sleep())
    tokens, rate = answer(second)
    first.run(lambda llm: llm.wake_up())
    assert tokens == local[0] and rate >= local[1] / 2


def traits_with(llm, draft):
    from vllm.engine.arg_utils import EngineArgs

    from vllm_ssd.fleet.traits import traits_of

    config = EngineArgs(draft, speculative_config=ssd(draft)).create_engine_config()
    return traits_of(config)


def greet(channel, traits=None):
    channel.sent = 0
    channel.send(Hello(PROTOCOL, traits or channel.traits, K, VOCAB))
    answers = wait_for(
        lambda: [one for one in channel.receive(1) if type(one) in (Ready, Failed)], 60
    )
    return answers[-1]


@pytest.fixture
def channel(tiny, drafter, engines):
    traits = engines[0].run(traits_with, tiny("qwen3", 0.05))
    channel = GuestChannel(drafter.address, key_for(drafter.address))
    channel.traits = traits
    assert channel.event(30).name == "HANDSHAKE_SUCCEEDED"
    yield channel
    channel.hang_up()


def test_another_model_or_tokenizer_is_named(tiny, tmp_path, drafter, engines, channel):
    traits = engines[0].run(traits_with, tiny("llama"))
    assert 'model_type is "llama", but' in greet(channel, traits).error
    for file in Path(tiny("qwen3")).iterdir():
        (tmp_path / file.name).write_bytes(file.read_bytes())
    tokenizer = json.loads((tmp_path / "tokenizer.json").read_text())
    vocab = tokenizer["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))
    traits = engines[0].run(traits_with, str(tmp_path))
    assert "the engine's tokenizer is" in greet(channel, traits).error


def report_finished_requests(engines):
    """An in-process engine tells its worker of them only with its next step."""
    for engine in engines:
        engine.run(lambda llm: llm.llm_engine.step())


def a_visit(rng):
    grammar = (
        Grammar("xgrammar", "REGEX", "[a-z ]*", [9]) if rng.random() < 0.1 else None
    )
    given = Constraints(
        3, 1.2, 0.5, 0.5, {7: 2.0}, [[4, 5]], 9, [2], [7, 8, 9], grammar
    )
    sampling, aim = Sampling(1.0, 3, 20, 0.9, 0.01), Aim(8, 0.1, K, True, True)
    return [
        Add(0, [4, 5, 6, 7], sampling, Scope(b"scope", 3, True), aim, given),
        Add(1, [8], Sampling(), aim=aim),
        Step([Progress(n, [7, 8], 3, aim) for n in (0, 1)], True),
        Step([Progress(0, [9], 3, aim._replace(served=bytes(16)))]),
        Remove(1),
    ]


def test_the_drafter_outlives_whatever_a_guest_says(drafter, local, engines, channel):
    rng, refused = random.Random(0), 0
    for _ in range(int(os.environ.get("SSD_TEST_FUZZ_VISITS", 250))):
        while not isinstance(greet(channel), Ready):
            pass  # Those were answers to the last visit.
        messages = a_visit(rng)
        bad = rng.randrange(len(messages))
        for index, message in enumerate(messages):
            if index == bad:
                channel.sent += 1
                channel.socket.send(spoilt(rng, message))
            else:
                channel.send(message)

            def is_answer(one):
                is_plan = type(one) is Plan and one.seen == channel.sent
                return is_plan or type(one) is Failed

            def answers():
                found = list(filter(is_answer, channel.receive(5)))
                assert drafter.process.poll() is None, drafter.log.read_text()[-3000:]
                return found

            while not (found := answers()):
                pass
            if type(found[-1]) is Failed:
                refused += 1
                break
        channel.send(Leave())
    assert refused > 50 and answer(engines[0])[0] == local[0]
    report_finished_requests(engines)
    wait_for(lambda: drafter.figure("requests") == 0, 30)
    assert drafter.figure("kv_cache_usage_perc") == 0


def test_it_drains_on_sigterm_and_the_engines_serve_on(
    drafter, local, engines, channel
):
    report_finished_requests(engines)
    assert isinstance(greet(channel), Ready)
    channel.send(Add(0, [8], Sampling(), aim=Aim(8, 0.1, K, True, True)))
    wait_for(lambda: drafter.figure("requests"), 30)
    drafter.process.terminate()
    wait_for(lambda: channel.beat() or drafter.get("/health") == (503, "draining"), 30)
    channel.send(Remove(0))
    assert drafter.process.wait(20) == 0
    assert engines[0].tokens(PROMPTS, PARAMS) == local[0]
    log = drafter.log.read_text()
    assert key_for(drafter.address) not in log and "the same VLLM_SSD_KEY" in log
