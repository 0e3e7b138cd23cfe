"""With the hooks that `patches/` adds to vLLM, nothing is wrapped or replaced."""

import os
import re
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from support.engines import PACED

pytestmark = pytest.mark.slow

PATCHES = sorted((Path(__file__).parents[2] / "patches").glob("*.patch"))
RUN = """
import sys, fastapi, vllm, vllm_ssd
from vllm.entrypoints.serve.instrumentator import metrics
from vllm.model_executor.layers import utils
from vllm.platforms import current_platform

model, copy = sys.argv[1:]
assert vllm.__file__.startswith(copy)
set_gemm, layers_set = utils.set_cpu_unquantized_gemm, []
utils.set_cpu_unquantized_gemm = lambda *args: layers_set.append(set_gemm(*args))
spec = dict(method="ssd", model=model, num_speculative_tokens=3)
llm = vllm.LLM(
    model, dtype="float32", enforce_eager=True, max_model_len=64, max_num_seqs=1,
    gpu_memory_utilization=0.2, kv_cache_memory_bytes=1 << 24, speculative_config=spec,
)
from vllm.v1.worker.gpu import model_runner, warmup
from vllm_ssd.compat.attention import CustomAttention

config, core = llm.llm_engine.vllm_config, llm.llm_engine.engine_core.engine_core
for untouched in (
    config.try_verify_and_update_config,
    config.get_decode_cudagraph_query_lens,
    metrics.attach_router,
    model_runner.RejectionSampler,
    warmup._cap_num_warmup_reqs,
    CustomAttention.__base__,
    core.model_executor.driver_worker.compile_or_warm_up_model,
    core.model_executor.driver_worker.sleep,
):
    assert untouched.__module__.startswith("vllm."), untouched

runner = llm.llm_engine.model_executor.driver_worker.model_runner
assert type(runner.rejection_sampler).__name__ == "CoupledVerifier"
assert type(core.scheduler.dynamic_sd_lookup).__name__ == "_Widths"
assert set(config.get_decode_cudagraph_query_lens(4)) == {1, 2, 4}
on_cpu = current_platform.is_cpu()
assert config.scheduler_config.async_scheduling != on_cpu == bool(layers_set)
metrics.attach_router(app := fastapi.FastAPI())
route = next(route for route in app.routes if route.path == "/metrics")
assert route.endpoint.__module__.startswith("vllm_ssd.")

llm.generate("Hello", vllm.SamplingParams(seed=1, max_tokens=40, ignore_eos=True))
stats = vllm_ssd.stats(llm)
assert stats["accepted_tokens"] == stats["drafted_tokens"] - stats["side_tokens"] > 15
llm.sleep()
assert runner.speculator._drafter._upkeep._is_asleep
llm.wake_up()
assert not runner.speculator._drafter._upkeep._is_asleep
assert len(vllm.EngineArgs.speculative_config_checks) == 1
assert runner.model_state.attn_hook and "prepare_attn" not in vars(runner.model_state)
assert model_runner.GPUModelRunner.sample_tokens.__code__.co_name != "with_hook"
"""


def test_the_patches_apply_and_are_used(tiny, tmp_path):
    installed = Path(find_spec("vllm").origin).parent
    changed = re.findall(
        r"^\+\+\+ b/(.*)", "".join(p.read_text() for p in PATCHES), re.M
    )

    def copy(source, destination):
        is_written = source.endswith(tuple(changed))
        (shutil.copyfile if is_written else os.symlink)(source, destination)

    shutil.copytree(installed, tmp_path / "vllm", copy_function=copy)
    for patch in PATCHES:
        subprocess.run(["git", "apply", patch], cwd=tmp_path, check=True)
    env = os.environ | PACED | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    env["PYTHONPATH"] = os.pathsep.join((str(tmp_path), env["PYTHONPATH"]))
    command = [sys.executable, "-P", "-c", RUN, tiny("qwen3"), tmp_path]
    subprocess.run(command, env=env, check=True)
