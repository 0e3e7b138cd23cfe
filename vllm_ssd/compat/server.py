"""The API server's `/metrics` route, and its way to reach the engines."""

import sys
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from typing import Any

from vllm_ssd.compat.check import MissingFromVllm, require, vllm_imports, wrap

_ROUTES = "vllm.entrypoints.serve.instrumentator"

if find_spec(_ROUTES) is None:
    raise MissingFromVllm(_ROUTES)


def on_each_app(hook: Callable[[Any], None]) -> None:
    """If this process is an API server, the hook gets each FastAPI app. That is before
    `/metrics` is added, so a route of that name hides vLLM's."""
    if _ROUTES in sys.modules:
        _hook_once(hook)


@cache
def _hook_once(hook: Callable[[Any], None]) -> None:
    with vllm_imports():
        from vllm.entrypoints.serve.instrumentator import metrics
        from vllm.v1.engine.core_client import AsyncMPClient

    require(AsyncMPClient, "call_utility_all_async", "engine_ranks_managed")

    @wrap(metrics)
    def attach_router(vllms: Any, app: Any) -> None:
        hook(app)
        vllms(app)


def vllm_registry() -> Any:
    """It holds vLLM's own metrics, which several API servers share."""
    with vllm_imports():
        from vllm.v1.metrics.prometheus import get_prometheus_registry

    return get_prometheus_registry()


async def call_every_worker(llm: Any, method: str) -> dict[int, list[Any]]:
    """The ranks' replies, by engine. `collective_rpc` gives only the first engine's."""
    core = llm.engine_core
    replies = await core.call_utility_all_async("collective_rpc", method)
    return dict(zip(core.engine_ranks_managed, replies, strict=True))
