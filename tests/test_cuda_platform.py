"""What `vllm serve` would start on H100s, up to the first use of a real one."""

import json
import os
import re
from dataclasses import fields
from pathlib import Path

import pytest
from support import stand_in_cuda
from support.engines import Host, RemoteError
from support.heads import save_head
from support.server import free_port
from support.stand_in_cuda import MEMORY
from support.versions import since_0_36

from vllm_ssd.config.options import HEAD_OPTIONS, Options

ROOT = Path(__file__).parents[1]
ASYNC_AND_STEERED = {"AsyncScheduler", "SteersWidth"}
GIB = 1 << 30
SIZES = {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128}
SIZES |= {"num_hidden_layers": 28, "hidden_size": 1024, "dtype": "bfloat16"}
TOKEN_BYTES = 28 * 8 * 2 * 128 * 2

# Between them, these have each documented value of each option.
OPTIONS = [
    {"draft_device": "cuda:1", "budget": 16, "timeout_ms": 500, "staged": True},
    {"draft_device": "cpu", "borrow_cores": False, "fallback": "ngram"},
    {"fallback": "wait", "fan_out": "uniform", "draft_threshold": "auto"},
    {"draft_device": f"cpu:{min(os.sched_getaffinity(0))}", "draft_threshold": 0.3},
    {"fallback": "skip", "accept_top_k": 3, "overlap": True},
    {"overlap": False, "shape": "tree", "share_answers": True},
    *map(
        json.loads,
        re.findall(
            r"```json\n(\{.*?\})\n```", (ROOT / "docs/paper.md").read_text(), re.S
        ),
    ),
]


@pytest.fixture(scope="module")
def host():
    with Host(stand_in_cuda.install, forked=False) as host:
        yield host


@pytest.fixture
def cuda(host):
    return lambda *args, **kwargs: host.run(
        lambda _: stand_in_cuda.serve(*args, **kwargs)
    )


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Configs alone, in the shape of Qwen3-0.6B, since no weights are loaded."""
    import transformers

    folder, paths = tmp_path_factory.mktemp("configs"), {}
    own_sizes = {"Mamba2": {}, "Lfm2": {"full_attn_idxs": [2]}, "Qwen3Next": {}}
    own_sizes |= {"DeepseekV3": {}, "GptOss": {}}
    for name, sizes in (
        dict.fromkeys(("Qwen3", "Qwen3Moe"), SIZES) | own_sizes
    ).items():
        config = getattr(transformers, f"{name}Config")
        paths[name] = str(folder / name)
        architectures = [f"{name}ForCausalLM"]
        config(architectures=architectures, **sizes).save_pretrained(paths[name])
    return paths


@pytest.fixture
def serve(cuda, models):
    def serve(flags="", gpus=2, spec=None, target="Qwen3", **machine):
        config = {
            "method": "ssd",
            "model": models["Qwen3"],
            "num_speculative_tokens": 5,
        }
        config |= spec or {}
        config = json.dumps({k: v for k, v in config.items() if v is not None})
        argv = [models[target], "--speculative-config", config, *flags.split()]
        replicas = cuda(argv, gpus, **machine)
        assert all(one.graphs == one.graphs_at_first for one in replicas)
        return replicas

    return serve


def placed(replicas):
    return [(one.placement.gpu, one.placement.shares_gpu) for one in replicas]


@pytest.mark.parametrize("gpus", [1, 2, 8])
def test_the_readmes_command(cuda, real_draft, gpus):
    readme = (ROOT / "README.md").read_text().replace("\\\n", "")
    (engine,) = cuda(re.search(r"^vllm serve (.*)", readme, re.M)[1], gpus)
    assert engine.async_scheduling and engine.schedulers > ASYNC_AND_STEERED
    assert engine.graphs == engine.graphs_at_first
    assert engine.graphs[0] == "FULL_AND_PIECEWISE"
    assert engine.query_lens == dict.fromkeys((1, 2, 4, 8, 16), engine.max_num_seqs)
    assert placed([engine]) == [(0, True) if gpus == 1 else (1, False)]
    assert engine.drafter.gpus == 1 and engine.drafter.compiled
    assert engine.wants_trees


@pytest.mark.parametrize(
    ("target", "flags", "capability", "reason"),
    [
        ("Qwen3Next", "--kv-cache-dtype fp8", (9, 0), None),
        (
            "Qwen3",
            "--attention-backend FLEX_ATTENTION",
            (9, 0),
            "the attention backend FLEX_ATTENTION",
        ),
        ("Qwen3", "--attention-backend TRITON_ATTN", (10, 0), None),
        pytest.param(
            "GptOss", "--kv-cache-dtype fp8", (8, 9), None, marks=pytest.mark.long
        ),
        ("DeepseekV3", "", (9, 0), "MLA"),
        ("Mamba2", "", (9, 0), "recurrent layers other than Qwen's Gated DeltaNet"),
    ],
)
def test_the_configs_tell_the_shape(host, models, target, flags, capability, reason):
    argv = [models[target], "--speculative-config", '{"method": "ssd"}', *flags.split()]
    found = host.run(lambda _: stand_in_cuda.reason_for_chains(argv, capability))
    assert found == reason


def test_an_engine_that_has_no_trees(serve):
    assert not serve("-pp 2", 8)[0].wants_trees
    with pytest.raises(RemoteError, match="cannot be 'tree' with pipeline parallelism"):
        serve("-pp 2", 8, {"speculator_options": {"shape": "tree"}})


@pytest.mark.parametrize(
    ("family", "target"),
    [
        # Each family has one kind of target in CI: dense, hybrid or MLA.
        pytest.param(family, target, marks=() if target == in_ci else pytest.mark.long)
        for family, in_ci in {
            "eagle": "Qwen3",
            "eagle3": "DeepseekV3",
            "mtp": "Qwen3Next",
            "dflash": "Qwen3",
            "dspark": "Qwen3Next",
        }.items()
        for target in ("Qwen3", "Qwen3Next", "DeepseekV3")
    ],
)
def test_a_heads_config_needs_only_its_method_changed(
    cuda, models, tmp_path, family, target
):
    config = json.loads(Path(models[target], "config.json").read_text())
    keys = {"num_speculative_tokens": 3}
    if family == "mtp":
        config["num_nextn_predict_layers"] = 1
        if target == "Qwen3":
            config |= {"model_type": "qwen2", "architectures": ["MiMoForCausalLM"]}
    else:
        sizes = {name: config[name] for name in ("vocab_size", "hidden_size")}
        keys["model"] = save_head(family, tmp_path / "head", **sizes)
    (tmp_path / "config.json").write_text(json.dumps(config))

    def start(**spec):
        return cuda([str(tmp_path), "--speculative-config", json.dumps(spec)], 1)[0]

    assert start(method=family, **keys).method == family
    changed = start(method="ssd", **keys)
    assert (changed.head.method, changed.head.depth) == (family, 3)
    del keys["num_speculative_tokens"]
    ours = start(method="ssd", **keys)
    assert ours.async_scheduling and ours.schedulers > ASYNC_AND_STEERED
    assert ours.graphs_at_first == ours.graphs == ours.head.graphs
    assert ours.query_lens == ours.head.query_lens and max(ours.query_lens) == (
        8 if target == "Qwen3Next" else 16
    )
    assert ours.head.depth == 4 and "ReturnsTokensAtOnce" not in ours.schedulers


def test_stock_speculation_is_left_as_it_is(serve):
    (engine,) = serve(spec={"method": "draft_model"})
    assert "StampsRequests" not in engine.schedulers and engine.method == "draft_model"


def test_every_option_is_among_those_tried():
    assert {name for one in OPTIONS for name in one} | {*HEAD_OPTIONS} == {
        f.name for f in fields(Options)
    }


@pytest.mark.parametrize("options", OPTIONS, ids="+".join)
def test_our_options(serve, options):
    (engine,) = serve(spec={"speculator_options": options})
    assert vars(engine.load.options).items() >= options.items()
    assert ("SteersWidth" in engine.schedulers) == ("fallback" not in options)
    if options.get("draft_device", "").startswith("cpu"):
        assert engine.env["VLLM_SSD_PORTABLE"] == "1" and engine.placement.cores
        assert engine.env["CUDA_VISIBLE_DEVICES"] == ""


@pytest.mark.parametrize(
    ("flags", "spec", "query_lens"),
    [
        ("", {"enable_adaptive_verification": True}, {6}),
        (
            "",
            {"num_speculative_tokens_per_batch_size": [[1, 8, 5], [9, 256, 0]]},
            {1, 6},
        ),
    ],
    ids=["adaptive verification", "a schedule"],
)
def test_settings_that_choose_the_width_themselves(serve, flags, spec, query_lens):
    (engine,) = serve(flags, spec=spec)
    assert (
        "SteersWidth" not in engine.schedulers and set(engine.query_lens) == query_lens
    )
    assert {"AsyncScheduler", "StampsRequests"} < engine.schedulers


def test_sync_scheduling_with_the_deprecated_graph_sizes(serve):
    (engine,) = serve("--no-async-scheduling --cudagraph-capture-sizes 6 12 24")
    assert engine.schedulers & ASYNC_AND_STEERED == {"SteersWidth"}
    assert "TrimsDrafts" in engine.schedulers
    assert max(n * rows for n, rows in engine.decode_graphs) == 24


def test_a_users_scheduler_is_steered_too(serve):
    name = "vllm.v1.core.sched.async_scheduler.AsyncScheduler"
    (engine,) = serve(f"--scheduler-cls {name}")
    assert engine.schedulers > ASYNC_AND_STEERED


@pytest.mark.parametrize(
    ("flags", "k", "capability"),
    [("", 15, (9, 0)), ("--max-num-seqs 32", 5, (9, 0)), ("", 15, (10, 0))],
)
def test_no_more_graphs_than_stock_and_width_0_as_far_as_plain(
    cuda, serve, models, flags, k, capability
):
    machine, spec = {"capability": capability}, {"num_speculative_tokens": k}
    (ours,) = serve(flags, spec=spec, **machine)
    (stock,) = serve(flags, spec=spec | {"method": "draft_model"}, **machine)
    (plain,) = cuda([models["Qwen3"], *flags.split()], 2, **machine)
    print(len(ours.decode_graphs), len(stock.decode_graphs), stock.draft_graphs)
    assert len(ours.decode_graphs) <= len(stock.decode_graphs) + stock.draft_graphs
    assert max(plain.decode_graphs) in ours.decode_graphs
    assert max(stock.decode_graphs) in ours.decode_graphs


@pytest.mark.parametrize(
    ("target", "query_lens"),
    [("Mamba2", {6}), ("Lfm2", {6}), ("Qwen3Next", {1, 2, 4, 8})],
)
def test_a_recurrent_target_gets_only_graphs_that_vllm_can_capture(
    serve, target, query_lens
):
    """Mamba2 and short convolutions are captured only with K + 1 rows a request."""
    (engine,) = serve(target=target, spec={"num_speculative_tokens": None})
    assert {rows for _, rows in engine.decode_graphs} == query_lens
    assert max(query_lens) == engine.load.width + 1
    assert "SteersWidth" in engine.schedulers


def test_request_sizes_that_the_user_set_are_kept(serve):
    flag = '--compilation-config {"decode_cudagraph_capture_request_sizes":[1,3,200]}'
    (engine,) = serve(flag)
    assert {requests for requests, _ in engine.decode_graphs} == {1, 3, 200}


def test_eager_mode(serve):
    (engine,) = serve("--enforce-eager")
    assert engine.graphs[0] == "NONE" and not engine.drafter.compiled


def test_a_trainers_engine_gives_the_draft_real_weights(serve):
    (engine,) = serve("--load-format dummy")
    assert engine.load.engine_args["load_format"] == "auto"
    (engine,) = serve(spec={"draft_load_config": {"load_format": "dummy"}})
    assert engine.load.engine_args["load_format"] == "dummy"


def test_a_trainers_engine_gives_real_weights_only_to_a_separate_head(serve, tmp_path):
    head = save_head("eagle3", tmp_path / "head", vocab_size=151936, hidden_size=1024)
    (engine,) = serve("--load-format dummy", spec={"model": head})
    assert engine.head.load_format == "auto"
    (engine,) = serve("--load-format dummy", spec={"model": None}, target="DeepseekV3")
    assert (engine.head.method, engine.head.load_format) == ("mtp", "dummy")


def test_a_bfloat16_draft_does_not_follow_its_target_into_float16(serve):
    (engine,) = serve("--dtype float16")
    assert engine.load.engine_args["dtype"] == "bfloat16"


def test_the_drafts_own_keys_reach_its_engine(serve):
    spec = {
        "quantization": "fp8",
        "max_model_len": 512,
        "attention_backend": "TRITON_ATTN",
    }
    (engine,) = serve("--kv-cache-dtype fp8", spec=spec)
    args = engine.load.engine_args
    assert (args["quantization"], args["max_model_len"]) == ("fp8", 512)
    assert "kv_cache_dtype" not in args and engine.drafter.backend == "TRITON_ATTN"


@pytest.mark.parametrize(
    ("flags", "gpus", "expected"),
    [
        ("-tp 2", 2, [(0, True)]),
        ("-tp 4", 8, [(4, False)]),
        ("-tp 8", 8, [(0, True)]),
        ("-pp 2", 2, [(1, True)]),
        ("-dp 2", 2, [(0, True), (1, True)]),
        ("-dp 2 -tp 2", 8, [(4, False), (5, False)]),
        ("-dp 3 -tp 2", 8, [(6, False), (7, False), (6, False)]),
        ("--device-ids 5,3", 8, [(3, False)]),
        ("--device-ids 5", 8, [(5, True)]),
    ],
)
def test_each_replica_takes_a_spare_gpu_or_shares_its_own(serve, flags, gpus, expected):
    replicas = serve(flags, gpus)
    assert placed(replicas) == expected
    for one in replicas:
        assert one.schedulers > ASYNC_AND_STEERED
        assert one.env["CUDA_VISIBLE_DEVICES"] == str(one.placement.gpu)


def test_replicas_share_the_drafter_of_the_only_spare_gpu(serve):
    host, *guests = (one.placement for one in serve("-dp 3", 4))
    assert (host.gpu, host.shares_gpu, host.guests) == (3, False, 2)
    assert [(one.is_guest, one.host_replica) for one in guests] == [(True, 0)] * 2


def standalone_drafter(model):
    from argparse import Namespace

    from vllm_ssd.cli.drafter import load_of

    given = {"speculative_config": {}, "engine_args": {}, "model": model}
    args = Namespace(max_clients=8, max_requests=4, **given)
    return stand_in_cuda._drafter(load_of(args, "tcp://127.0.0.1:7700", "k" * 32))


def test_a_standalone_drafter_fills_its_gpu(host, models):
    model = models["Qwen3"]
    drafter = host.run(lambda _: stand_in_cuda.on_gpus(1, standalone_drafter, model))
    assert drafter.compiled and (drafter.kv_bytes, drafter.gpu_share) == (None, 0.85)


def test_a_target_that_fills_its_node_calls_another_host(serve):
    spec = {"speculator_options": {"draft_device": "tcp://drafter:7700"}}
    with pytest.raises(RemoteError, match="not loopback, so it needs a key"):
        serve("-tp 8", 8, spec)
    (engine,) = serve("-tp 8", 8, spec, env={"VLLM_SSD_KEY": "k" * 32})
    assert engine.placement.is_guest and engine.placement.gpu is None


def test_replicas_that_share_experts_keep_one_width(serve):
    replicas = serve("-dp 2", 8, target="Qwen3Moe")
    assert placed(replicas) == [(2, False), (3, False)]
    assert all("SteersWidth" not in one.schedulers for one in replicas)


@pytest.mark.parametrize(
    ("flags", "gpus", "device", "expected"),
    [
        ("", 8, "auto", [(3, False)]),
        ("", 2, "auto", [(0, True)]),
        ("", 2, "cuda:1", [(1, True)]),
        ("-dp 2", 8, "auto", [(3, False), (4, False)]),
    ],
)
def test_a_gpu_that_another_program_uses(serve, flags, gpus, device, expected):
    spec = {"speculator_options": {"draft_device": device}}
    assert placed(serve(flags, gpus, spec, used={1: 60 * GIB, 2: 2 * GIB})) == expected


@pytest.mark.parametrize(
    ("device", "expected"),
    [("auto", (0, True)), ("cuda:0", (0, True)), ("cuda:3", (3, False))],
)
def test_under_an_external_balancer_only_a_named_gpu_is_spare(serve, device, expected):
    spec = {"speculator_options": {"draft_device": device}}
    flags = "-dp 2 --data-parallel-rank 1"
    assert placed(serve(flags, 4, spec, target="Qwen3Moe")) == [expected]


def test_gpus_are_counted_among_the_visible_ones(serve):
    env = {"CUDA_VISIBLE_DEVICES": "6,2,4"}
    (engine,) = serve("", 8, used={2: 40 * GIB}, env=env)
    assert (
        placed([engine]) == [(2, False)] and engine.env["CUDA_VISIBLE_DEVICES"] == "4"
    )
    with pytest.raises(RemoteError, match="sees 3 GPU"):
        serve("", 8, {"speculator_options": {"draft_device": "cuda:3"}}, env=env)


def test_a_drafter_fills_its_own_gpu_and_takes_a_fortieth_of_a_shared_one(serve):
    (own,), (shared,) = serve(gpus=2), serve(gpus=1)
    assert own.drafter.kv_bytes is None and own.drafter.gpu_share == 0.85
    assert shared.drafter.kv_bytes == pytest.approx(MEMORY / 40, rel=0.1)
    assert shared.drafter.gpu_share < 0.01


def test_a_long_context_does_not_grow_the_drafters_share(serve):
    (engine,) = serve("--max-model-len 32768", gpus=1)
    assert engine.drafter.kv_bytes <= MEMORY / 40 < 32768 * TOKEN_BYTES


def test_a_small_batch_needs_no_more_than_it_can_fill(serve):
    (engine,) = serve("--max-num-seqs 2 --max-model-len 4096", gpus=1)
    assert 2 * 4096 < engine.drafter.kv_bytes / TOKEN_BYTES < 5 * 4096


def test_blackwell_gets_a_cache_that_our_kernel_can_read(serve):
    (engine,) = serve(capability=(10, 0))
    assert engine.drafter.backend == "TRITON_ATTN"


def peaks(argv, usage):
    from support import meta_worker

    return meta_worker.peaks(argv, usage)


@since_0_36
@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize("usage", ["OPENAI_API_SERVER", "LLM_CLASS"])
def test_qwen3_32b_peaks_no_higher_than_with_stocks_short_draft(host, tmp_path, usage):
    """Two layers show the peak of all 64, since weights and KV are left out."""
    import transformers

    shared = SIZES | {"num_hidden_layers": 2, "architectures": ["Qwen3ForCausalLM"]}
    large = {"hidden_size": 5120, "intermediate_size": 25600, "num_attention_heads": 64}
    for name, sizes in (("target", large), ("draft", {"intermediate_size": 3072})):
        transformers.Qwen3Config(**shared | sizes).save_pretrained(tmp_path / name)

    def measure(**spec):
        spec = json.dumps(spec | {"model": str(tmp_path / "draft")})
        argv = [str(tmp_path / "target"), "--speculative-config", spec]
        return host.run(lambda _: stand_in_cuda.on_gpus(1, peaks, argv, usage))

    absent = {"draft_device": f"tcp://127.0.0.1:{free_port()}"}
    ours = measure(method="ssd", speculator_options=absent)
    stock = measure(method="draft_model", num_speculative_tokens=5)
    print(ours, stock)
    assert ours.k == 15 and ours.has_trees and len(ours.gib) == 3
    for name, gib in ours.gib.items():
        assert 1 < gib <= stock.gib[name] + 0.5, name


def bench_field(_, gpus, wanted, args):
    from vllm_ssd.measure.contenders import Contender, assign_hardware

    stock, ours = (Contender(m, m, {"method": m}) for m in ("suffix", "ssd"))
    field = stand_in_cuda.on_gpus(gpus, assign_hardware, [stock, ours], wanted, args)
    return [(one.hardware, one.options) for one in field.contenders]


def test_bench_moves_only_our_drafter_between_the_settings(host):
    both, two_ranks = ["equal", "own"], {"tensor_parallel_size": 2}
    assert host.run(bench_field, 2, both, {}) == [
        ((("equal", "own"),), None),
        ((("equal",),), {"draft_device": "cuda:0"}),
        ((("own",),), {}),
    ]
    assert host.run(bench_field, 2, both, two_ranks)[1:] == [((("equal",),), {})]
    with pytest.raises(RemoteError, match="no spare GPU"):
        host.run(bench_field, 1, ["own"], {})
