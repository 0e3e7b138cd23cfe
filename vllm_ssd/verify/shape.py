"""Whether the target verifies trees or chains, for the engine and for each request."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from vllm import SamplingParams, envs
from vllm.config import VllmConfig

from vllm_ssd.compat import versions
from vllm_ssd.compat.attention import allow_custom_attention
from vllm_ssd.compat.runner import RequestState
from vllm_ssd.compat.target import Target
from vllm_ssd.verify.check import SHORTEST_CONTEXT, disagreement
from vllm_ssd.verify.shapes import MAX_TREE_WIDTH
from vllm_ssd.verify.trees import Trees
from vllm_ssd_kernels.tree_attention import has_kernel

logger = logging.getLogger("vllm.ssd")


class Shape:
    def __init__(self, config: VllmConfig) -> None:
        self.trees: Trees | None = None
        options = config.speculative_config.ssd_options
        method = config.speculative_config.speculator_config
        self._is_heard = method.knows_the_drafts(config)
        self._is_forced = options.shape == "tree"
        self._is_wanted = options.shape != "chain" and config.num_speculative_tokens > 1
        self._refuse(options.needs_chains or _engines_reason(config))

    @contextmanager
    def checked(self, worker: Any, states: RequestState) -> Iterator[None]:
        """Around the warm-up: a tree is tried before any CUDA graph holds our
        attention, and again through the graphs."""
        if self._is_wanted:
            target = Target(worker)
            self._refuse(_models_reason(target, states))
        if self._is_wanted:
            self._use(target, Trees(target.groups, states))
            self._check(worker, target)
        yield
        if self.trees and target.has_graphs:
            self._check(worker, target)
            if not self.trees:
                target.capture_again()

    def can_branch(self, params: SamplingParams) -> bool:
        """vLLM reads the draft as a chain to apply these."""
        features = {
            "a thinking_token_budget": params.thinking_token_budget is not None,
            # Only a scheduler that is told a tree's shape can mask it for a grammar.
            "structured outputs": params.structured_outputs and not self._is_heard,
        }
        if reason := _first(features):
            _say_once(reason)
        return not reason

    def _check(self, worker: Any, target: Target) -> None:
        assert self.trees
        if fault := disagreement(worker, self.trees, target.max_tokens):
            logger.warning("SSD verifies chains, since %s. Please report this.", fault)
            self._use(target, None)

    def _use(self, target: Target, trees: Trees | None) -> None:
        self.trees = target.verifier.trees = trees
        target.hook_attention(trees.prepare if trees else None)

    def _refuse(self, reason: str | None) -> None:
        if reason and self._is_wanted:
            if self._is_forced:
                raise ValueError(
                    f"speculator_options['shape'] cannot be 'tree' with {reason}. "
                    "Use 'auto' or 'chain'."
                )
            logger.info("SSD verifies chains: it has no trees with %s.", reason)
            self._is_wanted = False


@cache
def _say_once(feature: str) -> None:
    logger.info("SSD verifies chains for requests with %s.", feature)


def _engines_reason(config: VllmConfig) -> str | None:
    parallel, model = config.parallel_config, config.model_config
    spec, passes = config.speculative_config, config.compilation_config.pass_config
    context_ranks = parallel.decode_context_parallel_size
    context_ranks *= parallel.prefill_context_parallel_size
    return _first(
        {
            f"a vLLM newer than {versions.NEWEST}": versions.is_newer(),
            "pipeline parallelism": parallel.pipeline_parallel_size > 1,
            "context parallelism": context_ranks > 1,
            "replicas that share experts": parallel.data_parallel_size > 1
            and model.is_moe,
            "micro-batches": parallel.use_ubatching,
            "a KV connector": config.kv_transfer_config
            and config.kv_transfer_config.kv_connector,
            "adaptive verification": spec.enable_adaptive_verification,
            "returned experts or hidden states": config.aux_output_config.enabled,
            "VLLM_BATCH_INVARIANT": envs.VLLM_BATCH_INVARIANT,
            "elastic expert parallelism": parallel.enable_elastic_ep,
            "attention that is not causal": model.is_mm_prefix_lm,
            "a window that keeps the prompt": model.rswa_window,
            "attention fused with quantisation": passes.fuse_attn_quant,
            f"num_speculative_tokens above {MAX_TREE_WIDTH}": (
                config.num_speculative_tokens > MAX_TREE_WIDTH
            ),
        }
    )


def _models_reason(target: Target, states: RequestState) -> str | None:
    device = states.draft_tokens.device
    layers = [layer for group in target.groups for layer in group.values()]
    if min(states.max_model_len, target.max_tokens) < SHORTEST_CONTEXT:
        return f"a max_model_len or max_num_batched_tokens below {SHORTEST_CONTEXT}"
    if not target.has_plain_positions:
        return "a model that has positions or states of its own"
    if names := target.chain_processors:
        return f"custom logits processors ({', '.join(names)})"
    if target.graphs_hold_prompts:
        return "cudagraph_mode FULL"
    if not allow_custom_attention(
        layers, lambda layer: has_kernel(device, layer.dtype, layer.head_size)
    ):
        return "this model's layers, attention backend or KV cache type"
    return None


def _first(reasons: dict[str, Any]) -> str | None:
    return next((reason for reason, holds in reasons.items() if holds), None)
