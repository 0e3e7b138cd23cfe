"""The `vllm.general_plugins` entry point.

It runs in every vLLM process, whether or not SSD is selected, and an exception here
would stop vLLM for everyone. So it registers names, and imports nothing heavy.
"""

import os

from vllm_ssd import portable, trace
from vllm_ssd.compat.config_keys import before_validation
from vllm_ssd.compat.versions import refuse_an_older_vllm
from vllm_ssd.config.options import KEY, KEY_FILE, METHOD, refuse_stray_options


def register() -> None:
    from vllm import envs

    # vLLM warns of any variable with its prefix that it does not know.
    ours = {portable.SWITCH, portable.GRAPHS_SWITCH, trace.SWITCH, KEY, KEY_FILE}
    for name in ours & os.environ.keys():
        envs.environment_variables.setdefault(name, lambda: None)
    try:
        from vllm.v1.worker.gpu.spec_decode.speculator_config import (
            register_speculative_method,
        )
    except ImportError:
        return  # Too old to have custom methods: it will call "ssd" unknown.
    register_speculative_method(METHOD, f"{__name__}.SSDConfig")
    before_validation(refuse_stray_options)


def __getattr__(name: str) -> type:
    """vLLM asks for `SSDConfig` once "ssd" is selected: the time for version errors."""
    if name != "SSDConfig":
        raise AttributeError(name)
    refuse_an_older_vllm()
    from vllm_ssd.worker.config import SSDConfig

    globals()[name] = SSDConfig  # vLLM looks it up again on every step.
    return SSDConfig
