"""From a stock speculative config to the one for `ssd` that keeps its draft."""

from dataclasses import replace
from typing import Any

from vllm.config import SpeculativeConfig
from vllm.engine.arg_utils import EngineArgs

from vllm_ssd.compat.serve_config import as_served
from vllm_ssd.config.checks import refused_keys
from vllm_ssd.config.options import HEADS, METHOD, NO_HEAD

# The rule chooses the width, and the verifier is our own.
_DROPPED = ("num_speculative_tokens", "method", "synthetic_", "fly_")


def from_stock(args: EngineArgs, stock: dict[str, Any]) -> dict[str, Any]:
    stock = {key.replace("-", "_"): value for key, value in stock.items()}
    method = _resolved(args, stock).method
    if method in ("ngram", "ngram_gpu"):
        method = NO_HEAD
    if method not in (*HEADS, "draft_model"):
        raise ValueError(f'The method "ssd" has no counterpart for {method!r}.')
    refused = refused_keys(is_a_head=method != "draft_model")
    spec = {"method": METHOD} | {
        key: value
        for key, value in stock.items()
        if not (key in refused or key.startswith(_DROPPED))
    }
    if method == NO_HEAD:
        spec.pop("model", None)
    if method == "draft_model" or _is_recognised(args, spec, method):
        return spec
    return spec | {"speculator_options": {"head": method}}


def _is_recognised(args: EngineArgs, spec: dict[str, Any], method: str) -> bool:
    try:
        return _resolved(args, spec).method == method
    except ValueError:  # It was taken for another kind of draft.
        return False


def _resolved(args: EngineArgs, spec: dict[str, Any]) -> SpeculativeConfig:
    return as_served(replace(args, speculative_config=dict(spec))).speculative_config
