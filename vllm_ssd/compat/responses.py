"""Keeps a stream of `/v1/responses` whole when one chunk holds many tokens."""

from typing import Any

from vllm_ssd.compat.check import vllm_imports, wrap

with vllm_imports():
    from vllm.entrypoints.openai.responses import serving


@wrap(serving)
def split_delta(vllms: Any, delta: Any) -> list[Any]:
    """vLLM sends a chunk's text before its tool calls. If the chunk begins with the end
    of a call, that closes the call early, and its end then fails for lack of a name."""
    return sorted(vllms(delta), key=lambda part: not _continues_a_call(part))


def _continues_a_call(part: Any) -> bool:
    function = part.tool_calls and part.tool_calls[0].function
    return bool(function) and not function.name
