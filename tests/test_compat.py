"""A vLLM that lacks one of its private names gives an error that names it."""

import runpy
import sys
from contextlib import nullcontext
from importlib import import_module
from importlib.util import find_spec
from pkgutil import resolve_name
from types import SimpleNamespace

import pytest
from support.versions import since_0_36

from vllm_ssd.compat.check import MissingFromVllm, require, require_signature, resolve

RUNNER = "vllm.v1.worker.gpu"


@pytest.mark.parametrize(
    ("module", "owner", "name"),
    [
        ("config", "vllm.config:VllmConfig", "get_decode_cudagraph_query_lens"),
        ("config", "vllm.tokenizers", "get_tokenizer"),
        ("host", "vllm.utils.torch_utils", "_cgroup_cpu_limit"),
        ("runner", f"{RUNNER}.spec_decode.speculator:BaseSpeculator", "shutdown"),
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


def theirs(a, b=1, *, c=2):
    pass


@pytest.mark.parametrize(
    ("ours", "fits"),
    [
        (lambda a, b=1, *, c=2: None, True),
        (lambda a, b=1, c=2, from_another_release=None: None, True),
        (lambda a, *args, **kwargs: None, True),
        (lambda a, b=1: None, False),
        (lambda b, a, c=2: None, False),
        (lambda a, b=0, c=2: None, False),
        (lambda a, b, c, removed: None, False),
        (lambda a, *, renamed=None, **kwargs: None, False),
    ],
)
def test_what_can_stand_in_for_a_function(ours, fits):
    refusal = pytest.raises(MissingFromVllm, match=r"changed to \(a, b=1, c=2\)")
    with nullcontext() if fits else refusal:
        require_signature(theirs, ours)


@pytest.mark.parametrize(
    ("module", "owner", "name"),
    [
        ("compat.sampler", f"{RUNNER}.sample.sampler:Sampler", "sample"),
        ("compat.sampler", "vllm_ssd.compat.sampler:RejectionSampler", "_verify"),
        ("compat.paths", f"{RUNNER}.sample.penalties:PenaltiesState", "apply"),
        ("worker.model", "vllm_ssd.compat.runner:BaseSpeculator", "propose"),
        (
            "worker.config",
            "vllm_ssd.compat.config:DraftModelSpeculatorConfig",
            "configure",
        ),
        (
            "compat.scheduler",
            "vllm_ssd.compat.scheduler:Scheduler",
            "update_from_output",
        ),
        (
            "worker.scheduler",
            "vllm_ssd.compat.scheduler:Scheduler",
            "update_draft_token_ids",
        ),
    ],
)
def test_a_method_whose_parameters_have_changed(monkeypatch, module, owner, name):
    path = import_module(f"vllm_ssd.{module}").__file__
    monkeypatch.setattr(resolve_name(owner), name, lambda self, new, *rest: None)
    with pytest.raises(MissingFromVllm, match=r"changed to \(self, new, \*rest\)"):
        runpy.run_path(path)


@since_0_36
def test_feedback_passes_through_kv_checksums(monkeypatch):
    from vllm.v1.worker.gpu.async_utils import AsyncKVChecksumOutput

    from vllm_ssd.compat import runner, scheduler

    step = object.__new__(runner.AsyncOutput)
    step.model_runner_output = scheduler.ModelRunnerOutput(req_ids=[])
    wrapped = AsyncKVChecksumOutput(step, None)
    monkeypatch.setattr(runner.GPUModelRunner, "sample_tokens", lambda self, _: wrapped)
    runner.send_feedback.__wrapped__()
    worker = SimpleNamespace(
        speculator=SimpleNamespace(source=SimpleNamespace(feedback=7))
    )
    assert runner.GPUModelRunner.sample_tokens(worker, None) is wrapped
    assert scheduler.feedback_in(step.model_runner_output) == 7
