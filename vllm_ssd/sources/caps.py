"""A request's own limit on its draft tokens, which it gives as `{"ssd": N}`."""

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


@lru_cache(maxsize=64)
def _warn_once(value: str) -> None:
    logger.warning(
        "SSD ignores a request's {'ssd': %s}: the value must be a whole number of "
        "draft tokens, or 0 for none.",
        value,
    )
