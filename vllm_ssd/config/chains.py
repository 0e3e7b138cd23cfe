"""Why a target verifies chains and not trees, as far as its config can tell."""

from importlib.metadata import entry_points
from typing import TYPE_CHECKING, Any

from vllm import envs
from vllm.config import CUDAGraphMode

from vllm_ssd.compat import versions
from vllm_ssd.config.checks import is_delta_net, is_recurrent

if TYPE_CHECKING:
    from vllm.config import VllmConfig

MAX_TREE_WIDTH = 63  # Tree attention holds all of a row's ancestors in registers.
SHORTEST_CONTEXT = 8  # The start-up check needs room for a prompt and a tree.


def wants_trees(config: "VllmConfig") -> bool:
    shape = config.speculative_config.ssd_options.shape
    return shape != "chain" and config.num_speculative_tokens > 1


def reason(config: "VllmConfig") -> str | None:
    """The first feature that rules trees out, such as "MLA", or None."""
    options = config.speculative_config.ssd_options
    return options.needs_chains or first(_of_the_engine(config) | _of_the_model(config))


def refusal(reason: str) -> ValueError:
    return ValueError(
        f"speculator_options['shape'] cannot be 'tree' with {reason}. "
        "Use 'auto' or 'chain'."
    )


def first(reasons: dict[str, Any]) -> str | None:
    return next((reason for reason, holds in reasons.items() if holds), None)


def _of_the_engine(config: "VllmConfig") -> dict[str, Any]:
    parallel, model = config.parallel_config, config.model_config
    spec, passes = config.speculative_config, config.compilation_config.pass_config
    graphs = config.compilation_config.cudagraph_mode
    context_ranks = parallel.decode_context_parallel_size
    context_ranks *= parallel.prefill_context_parallel_size
    room = min(model.max_model_len, config.scheduler_config.max_num_batched_tokens)
    return {
        f"a vLLM newer than {versions.NEWEST}": versions.is_newer(),
        "pipeline parallelism": parallel.pipeline_parallel_size > 1,
        "context parallelism": context_ranks > 1,
        "experts under data parallelism": parallel.data_parallel_size > 1
        and model.is_moe,
        "micro-batches": parallel.use_ubatching,
        "a KV connector": config.kv_transfer_config
        and config.kv_transfer_config.kv_connector,
        "adaptive verification": spec.enable_adaptive_verification,
        "returned experts or hidden states": config.aux_output_config.enabled,
        "VLLM_BATCH_INVARIANT": envs.VLLM_BATCH_INVARIANT,
        "elastic expert parallelism": parallel.enable_elastic_ep,
        "custom logits processors": model.logits_processors
        or entry_points(group="vllm.logits_processors"),
        "attention fused with quantisation": passes.fuse_attn_quant,
        "cudagraph_mode FULL": graphs.mixed_mode() == CUDAGraphMode.FULL,
        "kv_sharing_fast_prefill": config.cache_config.kv_sharing_fast_prefill,
        "use_replayssm": config.cache_config.use_replayssm,
        f"num_speculative_tokens above {MAX_TREE_WIDTH}": (
            config.num_speculative_tokens > MAX_TREE_WIDTH
        ),
        f"a max_model_len or max_num_batched_tokens below {SHORTEST_CONTEXT}": (
            room < SHORTEST_CONTEXT
        ),
    }


def _of_the_model(config: "VllmConfig") -> dict[str, Any]:
    model = config.model_config
    return {
        "MLA": model.use_mla,
        "recurrent layers other than Qwen's Gated DeltaNet": is_recurrent(model)
        and not is_delta_net(model),
        "ALiBi": model.uses_alibi,
        "chunked attention": model.attention_chunk_size,
        "a model with rswa_window": model.rswa_window,
    }
