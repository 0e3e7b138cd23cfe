import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from vllm_ssd import portable

pytestmark = pytest.mark.skipif(
    "TRITON_INTERPRET" not in os.environ, reason="needs the portable platform"
)


@pytest.fixture
def machine(monkeypatch):
    """No GPU, no other platform and no switch, until a test says otherwise."""
    import vllm.platforms

    machine = SimpleNamespace(builtin={"cuda": lambda: None}, plugins=[], gpu=False)
    monkeypatch.delenv(portable.SWITCH, raising=False)
    monkeypatch.setattr(vllm.platforms, "builtin_platform_plugins", machine.builtin)
    monkeypatch.setattr(portable, "entry_points", lambda group: machine.plugins)
    monkeypatch.setattr(portable, "_has_gpu", lambda: machine.gpu)
    return machine


def plugin(probe):
    return SimpleNamespace(name="other", module="other", load=lambda: probe)


def test_on_when_nothing_else_claims_the_machine(machine):
    machine.plugins += [plugin(lambda: None), plugin(lambda: 1 / 0)]
    assert portable.detect()


@pytest.mark.parametrize("claim", ["builtin", "plugin", "gpu"])
def test_off_and_harmless_otherwise_unless_forced(machine, monkeypatch, claim):
    machine.gpu = claim == "gpu"
    machine.builtin["cpu"] = lambda: "Cpu" if claim == "builtin" else None
    machine.plugins.append(plugin(lambda: "Other" if claim == "plugin" else None))
    monkeypatch.delenv("TRITON_INTERPRET")
    before = dict(os.environ)
    assert portable.detect() is None and dict(os.environ) == before
    monkeypatch.setenv(portable.SWITCH, "1")
    assert portable.detect()


def test_the_switch(machine, monkeypatch):
    monkeypatch.setenv(portable.SWITCH, "0")
    assert portable.detect() is None
    monkeypatch.setenv(portable.SWITCH, "yes")
    with pytest.raises(ValueError, match="must be 0 or 1"):
        portable.detect()


@pytest.mark.parametrize(
    ("asked", "given"), [(None, False), (True, True), (False, False)]
)
def test_async_scheduling_is_opt_in(tiny, asked, given):
    from vllm.engine.arg_utils import EngineArgs

    config = EngineArgs(tiny("llama"), async_scheduling=asked).create_engine_config()
    assert config.scheduler_config.async_scheduling is given
    assert config.parallel_config.distributed_executor_backend == "uni"


@pytest.mark.parametrize(
    ("feature", "message"),
    [
        ({"alibi_slopes": [1.0]}, "ALiBi"),
        ({"chunk_lookback": 1}, "chunk_lookback"),
    ],
)
def test_layer_features_that_are_not_implemented_are_refused(feature, message):
    from vllm_ssd.portable.attention import PortableAttention

    with pytest.raises(ValueError, match=message):
        PortableAttention(1, 64, 0.125, 1, **feature)


@pytest.mark.parametrize(
    "feature",
    [{"use_mla": True}, {"kv_cache_dtype": "nvfp4"}, {"attn_type": "encoder_only"}],
)
def test_backend_features_that_are_not_implemented_are_refused(feature):
    from vllm.platforms import current_platform
    from vllm.v1.attention.selector import AttentionSelectorConfig

    config = AttentionSelectorConfig(64, torch.float32, "auto", 16)
    assert current_platform.get_attn_backend_cls(None, config)
    with pytest.raises(ValueError, match="portable CPU platform cannot run"):
        current_platform.get_attn_backend_cls(None, config._replace(**feature))


@pytest.mark.parametrize(("is_whole", "last_seen"), [(True, 3), (False, 1)])
def test_an_images_tokens_see_each_other_in_layers_that_allow_it(is_whole, last_seen):
    from vllm_ssd.portable.attention import PortableMetadata

    batch = SimpleNamespace(causal=True, mm_req_doc_ranges={0: [(1, 3)]})
    batch.query_start_loc, batch.seq_lens = torch.tensor([0, 6]), torch.tensor([6])
    batch.block_table_tensor = torch.tensor([[1]])
    (read,) = PortableMetadata(batch, 16, None, None).reads(4, is_whole)
    seen = [row.nonzero()[:, 0].tolist() for row in read.mask == 0]
    assert seen[:2] == [[0], list(range(last_seen + 1))]
    assert seen[4:] == [[1, 2, 3, 4], [2, 3, 4, 5]]


@pytest.mark.parametrize("shape", [(1, 32), (1, 3, 32), (9, 32)])
def test_a_packed_layer_gives_the_same_product(shape):
    from vllm_ssd.portable.linear import pack_for_onednn, pack_linear_layers

    layer, x = torch.nn.Linear(32, 48).requires_grad_(False), torch.randn(shape)
    expected, layer.cpu_linear = layer(x), torch.nn.functional.linear
    pack_linear_layers([layer], pack_for_onednn)
    assert layer.weight.numel() == 0
    torch.testing.assert_close(layer.cpu_linear(x, layer.weight, layer.bias), expected)


def test_a_draft_is_rounded_but_not_a_layer_that_it_shares_with_the_target():
    from vllm_ssd.portable.linear import pack_models
    from vllm_ssd_kernels.int8_linear import Int8Linear

    torch.manual_seed(0)
    shared, own = (torch.nn.Linear(64, 64, dtype=torch.bfloat16) for _ in range(2))
    if not Int8Linear.suits(own.weight):
        pytest.skip("needs AVX2 and g++")
    x, errors = torch.eye(64, dtype=torch.bfloat16), []
    weights = [layer.weight.detach().clone() for layer in (shared, own)]
    shared.cpu_linear = own.cpu_linear = torch.nn.functional.linear
    with torch.no_grad():
        pack_models(torch.nn.Sequential(shared), torch.nn.Sequential(own, shared))
        for layer, weight in zip((shared, own), weights, strict=True):
            errors.append((layer.cpu_linear(x, None, None).T - weight).abs().max())
    assert errors[0] == 0 < errors[1] < 0.002


GROWTH = """
import psutil, torch
from vllm_ssd.portable import detect
from vllm_ssd.portable.linear import pack_for_onednn

assert detect()
product = pack_for_onednn(torch.randn(64, 64))
for counts in (range(4, 300), range(300, 900)):
    before = psutil.Process().memory_info().rss
    for rows in counts:
        product(torch.zeros(rows, 64), None)
print((psutil.Process().memory_info().rss - before) >> 20)
"""


def test_memory_stops_growing_with_new_row_counts():
    env = {k: v for k, v in os.environ.items() if not k.endswith("_CACHE_CAPACITY")}
    command = [sys.executable, "-c", GROWTH]
    output = subprocess.check_output(command, env=env | {portable.SWITCH: "1"})
    assert int(output.split()[-1]) < 100  # In MiB. The default caches take over 300.


def test_without_a_compiler_it_runs_uncompiled(tiny, monkeypatch):
    from vllm.config import CompilationMode
    from vllm.engine.arg_utils import EngineArgs
    from vllm.platforms import current_platform

    if not current_platform.is_cpu():
        pytest.skip("the platform is CUDA")
    monkeypatch.setenv("CXX", "no-such-compiler")
    config = EngineArgs(tiny("qwen3")).create_engine_config()
    assert config.compilation_config.mode == CompilationMode.NONE
