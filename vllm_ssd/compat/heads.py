"""vLLM's configs for its heads, which `ssd` resolves as the stock methods would."""

import copy
from pkgutil import resolve_name
from typing import Any, get_args

from vllm.config import SpeculativeConfig, VllmConfig

from vllm_ssd.compat.check import require, vllm_imports

with vllm_imports():
    from vllm.config.speculative import MTPModelTypes
    from vllm.v1.worker.gpu.spec_decode.eagle.config import (
        Eagle3SpeculatorConfig,
        EagleSpeculatorConfig,
    )
    from vllm.v1.worker.gpu.spec_decode.mtp.config import MTPSpeculatorConfig
    from vllm.v1.worker.gpu.spec_decode.speculator_config import SpeculatorConfig

require(SpeculativeConfig, "__post_init__", "hf_config_override", "custom_method")
require(MTPSpeculatorConfig, "transformers_backend_hf_overrides")
require(SpeculatorConfig, "base_method", "uses_target_hidden_states")

# What `ssd` decides for a head, beside its depth. Its noise is the target's own.
_DECIDED = {
    "custom_method": None,
    "speculator_options": None,
    "draft_sample_method": "greedy",
    "draft_temperature_scale": None,  # The model runner applies it.
    "subfolder": None,  # vLLM has already turned it into `model`.
}


def method_of_checkpoint(spec: SpeculativeConfig) -> str | None:
    """vLLM's name for the head in `draft_model_config`, or None if that is no head."""
    draft = spec.draft_model_config
    if draft.speculator_config_class:
        return resolve_name(draft.speculator_config_class).base_method
    if "eagle" in (architecture := draft.architecture.lower()):
        return "eagle3" if "eagle3" in architecture else "eagle"
    families = Eagle3SpeculatorConfig, EagleSpeculatorConfig, MTPSpeculatorConfig
    return next((one.base_method for one in families if one.matches(spec)), None)


def mtp_layers(spec: SpeculativeConfig) -> int:
    """How many the target's own checkpoint has, by its config."""
    if overrides := MTPSpeculatorConfig.transformers_backend_hf_overrides(spec):
        return overrides["n_predict"]
    target = copy.deepcopy(spec.target_model_config.hf_config)
    try:
        config = SpeculativeConfig.hf_config_override(target)
    except ValueError:  # Some families say so if a checkpoint has none.
        return 0
    is_mtp = config.model_type in get_args(MTPModelTypes)
    return (getattr(config, "n_predict", 0) or 0) if is_mtp else 0


def resolve_head(
    spec: SpeculativeConfig, method: str, depth: int
) -> type[SpeculatorConfig]:
    """Fills in `spec` as the stock method would at that depth, with all of its checks.
    Gives vLLM's config class for the head."""
    stock = stock_spec(spec, depth)
    stock.method = method
    stock.__post_init__()
    ours = {*_DECIDED, "num_speculative_tokens"}
    vars(spec).update({k: v for k, v in vars(stock).items() if k not in ours})
    return type(stock.speculator_config)


def stock_spec(spec: SpeculativeConfig, depth: int, **fields: Any) -> SpeculativeConfig:
    """A copy, as it would be under the stock method with `depth` speculative tokens."""
    stock = copy.copy(spec)
    vars(stock).update(_DECIDED, num_speculative_tokens=depth, **fields)
    return stock


def stock_config(config: VllmConfig, depth: int, **fields: Any) -> VllmConfig:
    """Likewise for the engine's config. The head's first pass reads the target's whole
    batch, so its CUDA graphs are still for the target's query lengths."""
    lengths = config.get_decode_cudagraph_query_lens(config.uniform_decode_query_len)
    stock = copy.copy(config)
    stock.speculative_config = stock_spec(
        config.speculative_config, depth, ssd_query_lengths=lengths, **fields
    )
    return stock
