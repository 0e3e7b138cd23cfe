"""The checks that need no model."""

import os
from importlib import import_module
from importlib.metadata import entry_points, version

from vllm_ssd import portable
from vllm_ssd.cli.doctor.finding import FAIL, OK, WARN, Finding
from vllm_ssd.compat import versions

_GROUPS = {"ssd": "vllm.general_plugins", "ssd_portable": "vllm.platform_plugins"}


def _version() -> Finding:
    versions.refuse_an_older_vllm()
    if versions.is_newer():
        return WARN, versions.warning_for_a_newer_vllm()
    return OK, versions.installed()


def _plugin() -> Finding:
    for name, group in _GROUPS.items():
        if name not in entry_points(group=group).names:
            return FAIL, (
                f"vLLM cannot find the entry point {name!r}. Install vllm-ssd in "
                "vLLM's environment; having it on PYTHONPATH is not enough."
            )
    allowed = os.environ.get("VLLM_PLUGINS")
    if allowed is not None and "ssd" not in allowed.split(","):
        return (
            FAIL,
            "VLLM_PLUGINS leaves it out. Add ssd,ssd_portable, or unset it.",
        )
    return OK, f"vllm-ssd {version('vllm-ssd')}"


def _platform() -> Finding:
    from vllm.platforms import current_platform

    from vllm_ssd_kernels.native import load

    if current_platform.is_cuda():
        count, name = (
            current_platform.device_count(),
            current_platform.get_device_name(),
        )
        return OK, f"CUDA, {count} x {name}"
    if not current_platform.is_cpu():
        return FAIL, (
            "vLLM found neither CUDA nor a CPU. Check the GPU's driver, or "
            f"set {portable.SWITCH}=1 and let VLLM_PLUGINS include ssd_portable."
        )
    if not load("int8_linear", 4, 3):
        return WARN, "CPU. The drafter is slower without g++ and AVX2."
    return OK, f"CPU ({type(current_platform).__name__})"


def _internals() -> Finding:
    from vllm.platforms import current_platform

    # Each module checks what it relies on as it is imported.
    modules = ["compat.bare_model", "portable.pytorch", "compat.server"]
    modules += ["compat.host", "compat.worker", "compat.delta_net"]
    modules += ["compat.registries", "compat.responses"]
    modules += ["worker.config", "worker.scheduler", "worker.model", "worker.head"]
    if current_platform.is_cpu():
        modules += ["portable.worker", "portable.attention"]
    for module in modules:
        import_module(f"vllm_ssd.{module}")
    return OK, "This vLLM has the names and signatures that the plugin relies on."


CHECKS = {
    "vLLM": _version,
    "plugin": _plugin,
    "platform": _platform,
    "internals": _internals,
}
