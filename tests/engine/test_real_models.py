"""SmolLM2-360M with the 135M as its draft, against the same engine with no drafts."""

import json
import os
import re
import signal
from pathlib import Path

import pytest
from support import pace
from support.engines import Engine, ssd, wait_for
from support.models import DRAFT, TARGET
from support.oracle import audit
from support.server import serve

from vllm_ssd import trace

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("real_draft")]

PROMPTS = [
    "The three primary colours are",
    "def fibonacci(n):\n",
    "Q: Tom has 3 apples and buys 4 more. How many has he now?\nA:",
]
SAMPLING = {
    "greedy": {"max_tokens": 20},
    "sampled": {"max_tokens": 20, "temperature": 1, "seed": 1},
    "top-p": {"max_tokens": 20, "temperature": 1, "top_p": 0.8, "seed": -2},
}
SHORT_STEPS = {pace.PASSES: "6"}  # A real draft's passes are slow, and K is only 4.


@pytest.fixture(scope="module")
def plain():
    with Engine(TARGET) as engine:
        return {name: engine.generate(PROMPTS, one) for name, one in SAMPLING.items()}


@pytest.fixture(
    scope="module",
    params=["Scheduler", pytest.param("AsyncScheduler", marks=pytest.mark.long)],
)
def engine(request, tmp_path_factory, all_cores):
    """The async one is also compiled and warmed up, as on a GPU."""
    is_async = request.param == "AsyncScheduler"
    path = tmp_path_factory.mktemp("trace") / "trace.json"
    with Engine(
        TARGET,
        ssd(DRAFT),
        env=SHORT_STEPS | {trace.SWITCH: str(path)},
        async_scheduling=is_async,
        enforce_eager=not is_async,
        max_num_seqs=4,
        cores=all_cores,
    ) as engine:
        engine.scheduler, engine.trace, engine.at_start = (
            request.param,
            path,
            engine.stats(),
        )
        yield engine


def expected(plain, sampling):
    return [list(output.outputs[0].token_ids) for output in plain[sampling]]


def test_the_scheduler_is_the_one_asked_for(engine):
    name = engine.run(
        lambda llm: type(llm.llm_engine.engine_core.engine_core.scheduler)
    )
    assert name.__name__ == engine.scheduler and name.__module__.startswith("vllm_ssd.")


def test_warm_up_is_not_counted(engine):
    assert engine.at_start["lookups"] == engine.at_start["drafts"] == 0


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("sampling", SAMPLING)
def test_same_tokens_as_plain(engine, plain, sampling, batch):
    with engine.counting() as grown:
        tokens = engine.tokens(PROMPTS[-batch:], SAMPLING[sampling])
    assert tokens == expected(plain, sampling)[-batch:]
    assert grown["acceptance"] > 0.3
    assert grown["hits"] > grown["lookups"] / 2


@pytest.mark.parametrize("sampling", ["greedy", "sampled"])
def test_each_draft_is_the_draft_models_own(engine, sampling):
    found = audit(engine, DRAFT, PROMPTS[:2], SAMPLING[sampling])
    assert found.drafted > 15 and found.fidelity == 1


def test_drafting_overlaps_verification(engine):
    """Draft passes begin between the start and the end of a pass of the target.

    The drafter is stopped until that pass begins, and the pass is held open until the
    drafter rests, so speed does not matter.
    """

    def record_passes(worker):
        lane, model = trace.Trace("model"), worker.model_runner.model
        proposer = worker.model_runner.speculator.source.proposer
        forward, serve, pid = (
            model.forward,
            proposer._serve,
            proposer.stats()["drafter_pid"],
        )

        def stop_and_serve(*args):
            os.kill(pid, signal.SIGSTOP)
            serve(*args)

        def recorded(*args, **kwargs):
            with lane.span("forward"):
                os.kill(pid, signal.SIGCONT)
                output = forward(*args, **kwargs)
                wait_for(worker.model_runner.speculator.source.is_idle, 60)
                return output

        worker.patch = pytest.MonkeyPatch()
        worker.patch.setattr(model, "forward", recorded)
        worker.patch.setattr(proposer, "_serve", stop_and_serve)

    engine.run(lambda llm: llm.collective_rpc(record_passes))
    engine.tokens(PROMPTS[:1], SAMPLING["greedy"])
    engine.run(lambda llm: llm.collective_rpc(lambda worker: worker.patch.undo()))
    events = [(e["name"], e["ph"], e["pid"]) for e in trace.read(engine.trace)]
    drafter = engine.stats()["drafter_pid"]
    os.kill(drafter, signal.SIGCONT)
    assert drafter != engine.pid
    symbols = {
        ("forward", "B", engine.pid): "(",
        ("forward", "E", engine.pid): ")",
        ("pass", "B", drafter): "b",
    }
    order = "".join(symbols.get(event, "") for event in events)
    verifications = [part.partition(")")[0] for part in order.split("(")[2:]]
    overlapped = sum("b" in inside for inside in verifications)
    assert overlapped > len(verifications) / 2, order


def test_auto_splits_the_cores(engine, all_cores):
    if "TRITON_INTERPRET" not in os.environ or len(all_cores) < 2:
        pytest.skip("needs a CPU target and two cores")
    target = os.sched_getaffinity(engine.pid)
    drafter = os.sched_getaffinity(engine.stats()["drafter_pid"])
    assert not target & drafter
    assert target | drafter == all_cores


def test_no_kernel_was_interpreted(engine):
    from vllm_ssd.portable.kernels import interpreted_launches

    engine.tokens(PROMPTS[:1], SAMPLING["top-p"] | {"max_tokens": 6})
    assert engine.run(lambda llm: interpreted_launches()) == {}


class TestServed:
    @pytest.fixture(scope="class")
    @staticmethod
    def server(tmp_path_factory):
        log = tmp_path_factory.mktemp("server") / "log"
        env = SHORT_STEPS | {"VLLM_LOG_STATS_INTERVAL": "1"}
        spec = ssd(DRAFT)
        with serve(TARGET, spec, log, "--async-scheduling", env=env) as server:
            yield server

    @pytest.mark.parametrize("sampling", SAMPLING)
    def test_streams_the_same_text_as_plain(self, server, plain, sampling):
        accepted = server.total("vllm:ssd_accepted_tokens_total")
        stream = server.client.completions.create(
            model=TARGET,
            prompt=PROMPTS,
            stream=True,
            extra_body={"ignore_eos": True, "return_token_ids": True},
            **{"temperature": 0} | SAMPLING[sampling],
        )
        tokens, texts = [[] for _ in PROMPTS], [""] * len(PROMPTS)
        for choice in (choice for chunk in stream for choice in chunk.choices):
            tokens[choice.index] += choice.token_ids
            texts[choice.index] += choice.text
        assert tokens == expected(plain, sampling)
        assert texts == [output.outputs[0].text for output in plain[sampling]]
        assert server.total("vllm:ssd_accepted_tokens_total") > accepted

    def test_metrics_and_log_line(self, server):
        server.client.completions.create(model=TARGET, prompt=PROMPTS[1], max_tokens=24)
        lookups = server.total("vllm:ssd_lookups_total")
        hits = server.total("vllm:ssd_hits_total")
        assert 0 <= server.total("vllm:ssd_late_hits_total") <= hits
        assert 0 < hits == lookups - server.total("vllm:ssd_misses_total")
        assert server.total("vllm:ssd_drafter_round_seconds_total") > 0
        assert server.total("vllm:ssd_restarts_total") == 0
        assert server.total("vllm:spec_decode_num_accepted_tokens_total") > 0
        (sample,) = server.samples("vllm:ssd_draft_kv_cache_usage_perc")
        assert sample.labels == {"model_name": TARGET, "engine": "0"}
        log = server.log.read_text()
        assert re.search(r"SSD metrics: Look-ups.*Drafter: up, Width: \d.*up: \d", log)
        assert re.search("'auto' chose draft_device: .*; shape: tree; overlap", log)
        assert server.total("vllm:ssd_drafter_up") == 1
        verifying = server.total("vllm:ssd_verify_seconds_total")
        assert 0 < verifying < server.total("vllm:ssd_step_seconds_total")
        assert log.count("on the portable platform") == (
            "TRITON_INTERPRET" in os.environ
        )

    def test_the_dashboards_metrics_are_all_scraped(self, server):
        path = Path(__file__).parents[2] / "deploy" / "grafana.json"
        board = json.loads(path.read_text())
        queries = [one["expr"] for panel in board["panels"] for one in panel["targets"]]
        for query in [*queries, board["templating"]["list"][1]["query"]]:
            names = re.findall(r"vllm:\w+", query)
            labels = {"model_name", *re.findall(r"by \((\w+)\)", query)}
            assert names, query
            for name in names:
                assert any(labels <= s.labels.keys() for s in server.samples(name)), (
                    name
                )

    @pytest.mark.parametrize(("cap", "drafts"), [(0, False), ("lots", True)])
    def test_a_requests_own_cap(self, server, cap, drafts):
        before = server.total("vllm:ssd_drafts_total")
        server.client.completions.create(
            model=TARGET, prompt=PROMPTS[1], extra_body={"vllm_xargs": {"ssd": cap}}
        )
        assert (server.total("vllm:ssd_drafts_total") > before) == drafts
        assert (
            "ignores a request's {'ssd': 'lots'}" in server.log.read_text()
        ) == drafts


@pytest.fixture(scope="module")
def self_drafting():
    """With `staged`, some draft tokens would not be the model's own."""
    with Engine(DRAFT, ssd(DRAFT, options={"staged": False}), SHORT_STEPS) as engine:
        yield engine


@pytest.mark.parametrize("sampling", SAMPLING)
def test_a_model_accepts_its_own_drafts(self_drafting, sampling):
    with self_drafting.counting() as grown:
        self_drafting.tokens(PROMPTS, SAMPLING[sampling] | {"max_tokens": 40})
    assert grown["drafted_tokens"] > 70
    assert grown["acceptance"] >= 0.98


def _under_a_schema():
    from vllm.sampling_params import StructuredOutputsParams

    keys = "the_customers_full_postal_address", "whether_the_invoice_has_been_paid"
    schema = {"type": "object", "required": list(keys), "additionalProperties": False}
    schema["properties"] = {key: {"type": "boolean"} for key in keys}
    return {
        "structured_outputs": StructuredOutputsParams(json=schema),
        "ignore_eos": False,
    }


@pytest.mark.parametrize(
    ("prompt", "params"),
    [
        ("no " * 12, {"repetition_penalty": 1.5}),
        ("1, 2, 3, 4,", {"logit_bias": {216: -100}}),  # That is the space.
        ("Here is some JSON:", None),
    ],
    ids=["a penalty", "a bias", "a grammar"],
)
def test_a_model_accepts_its_own_drafts_under(self_drafting, prompt, params):
    """`test_agents.py` has the other options, and compares the tokens with plain's."""

    def run():
        with self_drafting.counting() as grown:
            self_drafting.tokens([prompt], (params or _under_a_schema()))
        return grown["accepted_tokens"] > 15 and grown

    assert wait_for(run, 120)["acceptance"] >= 0.95
