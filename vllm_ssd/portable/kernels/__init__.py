"""NumPy and PyTorch twins of the Triton kernels that vLLM's model runner launches.

Without a GPU those kernels run under Triton's interpreter, at milliseconds to
seconds a launch. A kernel without a twin still does, and is counted.
"""

import warnings
from functools import cache
from importlib import import_module

from vllm_ssd.portable.kernels.interpreter import count_launches, interpreted_launches
from vllm_ssd.portable.kernels.registry import TWINS, Twin, check_signatures

__all__ = ["install", "interpreted_launches", "twins"]

_MODULES = (
    "batch",
    "block_table",
    "constraints",
    "drafting",
    "experts",
    "heads",
    "logprobs",
    "operators",
    "penalties",
    "prompt_embeds",
    "rejection",
    "rope",
    "sampling",
    "states",
    "truncation",
)


def twins() -> dict[str, Twin]:
    """Every twin, by the qualified name of what it replaces in vLLM."""
    for module in _MODULES:
        import_module(f"{__name__}.{module}")
    return TWINS


@cache
def install() -> None:
    """Put the twins in place of vLLM's kernels, for the rest of this process."""
    from vllm.triton_utils.dispatcher import register_kernels

    twins()
    check_signatures()  # This also remembers each original while it can be looked up.
    with warnings.catch_warnings():
        # It inspects every global of every module, deprecated ones included.
        warnings.simplefilter("ignore")
        register_kernels(TWINS)
    count_launches()
