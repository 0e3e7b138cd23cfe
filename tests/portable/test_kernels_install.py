import inspect
import json
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from vllm_ssd.compat.check import MissingFromVllm
from vllm_ssd.portable.kernels import registry, twins
from vllm_ssd.portable.kernels.registry import check_signatures, original


def test_every_twin_is_compared_with_vllm():
    marked = {
        suffix
        for path in Path(__file__).parent.glob("test_kernels_*.py")
        for test in runpy.run_path(path).values()
        for mark in (
            vars(test).get("pytestmark", ()) if inspect.isfunction(test) else ()
        )
        if mark.name == "twins"
        for suffix in mark.args
    }
    suffixes = tuple(f".{suffix}" for suffix in marked)
    assert [name for name in twins() if not name.endswith(suffixes)] == []


def test_each_twin_has_vllms_parameters():
    assert twins()
    check_signatures()


@pytest.mark.parametrize("suffix", ["apply_min_p", "_ranks_kernel"])
def test_a_kernel_with_a_new_parameter_is_refused(monkeypatch, suffix):
    def changed(logits, expanded_idx_mapping, min_p, new=None):
        pass

    (name,) = (name for name in twins() if name.endswith(suffix))
    monkeypatch.setattr(
        registry, "original", lambda one: changed if one == name else original(one)
    )
    with pytest.raises(MissingFromVllm, match=r"changed to \(.*new=None\)"):
        check_signatures()


INSTALL = """
import json, torch
from vllm.v1.worker.gpu.sample import sampler
from vllm.v1.worker.gpu.spec_decode import rejection_sampler
from vllm_ssd.portable.kernels import install, interpreted_launches

install()
install()
logits, zero, one = torch.randn(1, 8), torch.zeros(1, dtype=int), torch.ones(1)
step = (logits, None, zero, torch.arange(2), zero, zero, zero, zero, one, zero, 1)
sampler.gumbel_sample(logits, zero, one, zero, zero, False, False)
rejection_sampler.rejection_sample(*step)
with_twins = interpreted_launches()
for _ in range(2):
    rejection_sampler.rejection_sample(*step, synthetic_conditional_rates=one)
print(json.dumps([with_twins, interpreted_launches()]))
"""


def test_install_rebinds_imports_and_counts_what_is_left():
    result = subprocess.run(
        [sys.executable, "-c", INSTALL], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    with_twins, after = json.loads(result.stdout.splitlines()[-1])
    assert with_twins == {}
    name = "vllm.v1.worker.gpu.spec_decode.rejection_sampler_utils._rejection_kernel"
    assert after[name] == 2
    assert (result.stdout + result.stderr).count(f"{name} has no CPU version") == 1
