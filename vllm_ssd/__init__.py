"""Speculative speculative decoding for vLLM.

Installing the package is enough: select it with `"method": "ssd"`.
"""

import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vllm import LLM

__all__ = ["load_draft", "stats"]


def stats(llm: "LLM") -> dict[str, Any]:
    """What SSD has done in this engine since it started; see docs/metrics.md."""
    for rank in _ask_workers(llm, "ssd_stats"):
        return rank
    raise ValueError("This rank owns no drafter; ask the first of the last stage.")


def load_draft(llm: "LLM", model: str | os.PathLike[str]) -> None:
    """Give the drafter the weights of another checkpoint of the same model."""
    from vllm_ssd.config.checks import absolute

    for error in _ask_workers(llm, "ssd_load_draft", absolute(os.fspath(model))):
        raise ValueError(f"The drafter cannot load {model}: {error}")


def _ask_workers(llm: "LLM", method: str, *args: Any) -> list[Any]:
    config = llm.llm_engine.vllm_config.speculative_config
    if config is None or config.custom_method != "ssd":
        raise ValueError('This engine was not started with "method": "ssd".')
    return list(filter(None, llm.collective_rpc(method, args=args)))
