"""A request's own limits on its drafts: `{"ssd": N}`, and where it must end."""

import logging
import reprlib
from functools import lru_cache
from typing import Annotated

import msgspec
from vllm import SamplingParams

from vllm_ssd.config.options import METHOD

logger = logging.getLogger("vllm.ssd")

_CAP = Annotated[int, msgspec.Meta(ge=0)]


def cap_of(params: SamplingParams, most: int) -> int:
    extra = params.extra_args
    if isinstance(extra, dict) and extra.get(METHOD) is not None:
        try:
            return min(msgspec.convert(extra[METHOD], _CAP, strict=False), most)
        except (msgspec.ValidationError, UnicodeError):
            _warn_once(reprlib.repr(extra[METHOD]))
    return most


def end_of(params: SamplingParams, prompt_len: int, max_model_len: int) -> int:
    """The length at which the request stops, or 0 if it has no use for drafts. Its
    prompt gives the first token, and the last takes a step with or without one."""
    end = min(prompt_len + int(params.max_tokens or max_model_len), max_model_len)
    return end if end > prompt_len + 2 else 0


@lru_cache(maxsize=64)
def _warn_once(value: str) -> None:
    logger.warning(
        "SSD ignores a request's {'ssd': %s}: the value must be a whole number of "
        "draft tokens, or 0 for none.",
        value,
    )
