"""A vLLM platform for machines that the installed wheel has no kernels for.

It runs vLLM's ordinary scheduler, model runner and samplers on a CPU, with PyTorch
in place of the compiled kernels. It knows nothing of SSD.
"""

import glob
import os
from importlib.metadata import entry_points

from vllm_ssd.compat.platform import builtin_platform_probes

SWITCH = "VLLM_SSD_PORTABLE"
GRAPHS_SWITCH = "VLLM_SSD_CPU_GRAPHS"
_PLATFORM = "vllm_ssd.portable.platform.PortablePlatform"
_GPU_DEVICE_FILES = ("/dev/nvidia[0-9]*", "/dev/kfd")


def read_switch(name: str) -> str:
    value = os.environ.get(name, "")
    if value not in ("", "0", "1"):
        raise ValueError(f"{name} must be 0 or 1, not {value!r}.")
    return value


def detect() -> str | None:
    """The `vllm.platform_plugins` entry point: our platform's name, if it applies."""
    switch = read_switch(SWITCH)
    if switch == "0" or (switch == "" and (_has_gpu() or _claimed_by_another())):
        return None
    # vLLM keeps Triton on without a driver only if no device is meant to be visible.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.environ["TRITON_INTERPRET"] = "1"
    # oneDNN and PyTorch each cache a product's plan for every row count that they see.
    # At their default sizes, a server's memory grows for thousands of requests.
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "256")
    os.environ.setdefault("LRU_CACHE_CAPACITY", "128")
    return _PLATFORM


def _has_gpu() -> bool:
    """A GPU with a broken driver must give vLLM's error, not a slow CPU server."""
    return any(glob.glob(pattern) for pattern in _GPU_DEVICE_FILES)


def _claimed_by_another() -> bool:
    from vllm import envs

    probes = builtin_platform_probes()
    probes += [
        lambda plugin=plugin: plugin.load()()
        for plugin in entry_points(group="vllm.platform_plugins")
        if plugin.module != __name__
        and (envs.VLLM_PLUGINS is None or plugin.name in envs.VLLM_PLUGINS)
    ]
    for probe in probes:
        try:
            if probe() is not None:
                return True
        except Exception:
            continue  # vLLM runs the same probe, and reports its failure.
    return False
