"""A vLLM that lacks one of its private names gives an error that names it."""

import runpy
import sys
from importlib import import_module
from importlib.util import find_spec
from pkgutil import resolve_name

import pytest

from vllm_ssd.compat.check import MissingFromVllm, require, resolve

RUNNER = "vllm.v1.worker.gpu"


@pytest.mark.parametrize(
    ("module", "owner", "name"),
    [
        ("config", "vllm.config:VllmConfig", "get_decode_cudagraph_query_lens"),
        ("config", "vllm.tokenizers", "get_tokenizer"),
        ("host", "vllm.utils.torch_utils", "_cgroup_cpu_limit"),
        ("runner", f"{RUNNER}.spec_decode.speculator:BaseSpeculator", "reset_state"),
        (
            "sampler",
            f"{RUNNER}.spec_decode.rejection_sampler:RejectionSampler",
            "_verify",
        ),
        ("scheduler", "vllm.v1.outputs", "ModelRunnerOutput"),
        ("rehearsal", f"{RUNNER}.warmup", "_warmup_block_counter"),
        ("target", f"{RUNNER}.cudagraph_utils:CudaGraphManager", "release_graphs"),
        ("bare_model", "vllm.distributed.parallel_state", "_groups"),
    ],
)
def test_a_name_that_has_gone(monkeypatch, module, owner, name):
    path = find_spec(f"vllm_ssd.compat.{module}").origin
    import_module(f"vllm_ssd.compat.{module}")
    monkeypatch.delattr(resolve_name(owner), name)
    with pytest.raises(MissingFromVllm, match=f"relies on .*{name}.*uv pip install"):
        runpy.run_path(path)


def test_a_module_that_has_gone(monkeypatch):
    monkeypatch.setitem(sys.modules, f"{RUNNER}.states", None)
    with pytest.raises(MissingFromVllm, match=f"{RUNNER}.states"):
        runpy.run_path(find_spec("vllm_ssd.compat.runner").origin)


def test_a_kernel_that_has_gone():
    with pytest.raises(MissingFromVllm, match=f"{RUNNER}.states._no_such_kernel"):
        resolve(f"{RUNNER}.states._no_such_kernel")


def test_attributes_that_only_instances_have():
    class Base:
        declared: int

        def __init__(self):
            self.assigned = 1

    class Child(Base):
        pass

    require(Child, "declared", "assigned")
    with pytest.raises(MissingFromVllm, match=r"Child\.renamed"):
        require(Child, "renamed")
