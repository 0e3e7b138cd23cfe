"""Whether the target verifies trees or chains, for the engine and for each request."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from vllm import SamplingParams
from vllm.config import VllmConfig

from vllm_ssd.compat.attention import allow_custom_attention
from vllm_ssd.compat.runner import RequestState, get_tp_group
from vllm_ssd.compat.target import Target
from vllm_ssd.config import chains
from vllm_ssd.verify import cost
from vllm_ssd.verify.check import disagreement
from vllm_ssd.verify.trees import Trees

logger = logging.getLogger("vllm.ssd")


class Shape:
    def __init__(self, config: VllmConfig) -> None:
        self.trees: Trees | None = None
        method = config.speculative_config.speculator_config
        self._is_heard = method.knows_the_drafts(config)
        self._is_forced = config.speculative_config.ssd_options.shape == "tree"
        self._is_wanted = chains.wants_trees(config)
        self._refuse(chains.reason(config))

    @contextmanager
    def checked(self, worker: Any, states: RequestState) -> Iterator[None]:
        """Around the warm-up: a tree is tried and timed before any CUDA graph holds our
        kernels, and tried again through the graphs."""
        if self._is_wanted:
            target = Target(worker)
            self._refuse(_loaded_models_reason(target))
        if self._is_wanted:
            self._use(target, Trees(target, states))
            self._check(worker, target)
        if self.trees and not self._is_forced:
            self._time(worker, target)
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
        if reason := chains.first(features):
            _say_once(reason)
        return not reason

    def _check(self, worker: Any, target: Target) -> None:
        assert self.trees
        if fault := disagreement(worker, self.trees, target.max_tokens):
            logger.warning("SSD verifies chains, since %s. Please report this.", fault)
            self._use(target, None)

    def _time(self, worker: Any, target: Target) -> None:
        trees = self.trees

        def use_ours(is_ours: bool) -> None:
            self._use(target, trees if is_ours else None)

        try:
            timings = cost.timings(worker, target.max_tokens, use_ours)
        except Exception as fault:  # Such as a lack of memory at the long context.
            if get_tp_group().world_size > 1:  # The other ranks may be waiting.
                fault.add_note("SSD was timing trees. 'shape': 'tree' skips that.")
                raise
            logger.warning("SSD verifies chains, since timing trees failed: %r", fault)
            return use_ours(False)
        use_ours(all(timing.pays for timing in timings))
        logger.info(
            "SSD verifies %s. A step on its tree kernels, against vLLM's, takes %s.",
            "trees" if self.trees else "chains, since trees would be slower",
            ", and ".join(map(str, timings)),
        )

    def _use(self, target: Target, trees: Trees | None) -> None:
        self.trees = target.verifier.trees = trees
        target.hook_attention(trees.prepare if trees else None)
        target.hook_commit(trees.keep_accepted if trees else None)

    def _refuse(self, reason: str | None) -> None:
        if reason and self._is_wanted:
            if self._is_forced:
                raise chains.refusal(reason)
            logger.info("SSD verifies chains: it has no trees with %s.", reason)
            self._is_wanted = False


@cache
def _say_once(feature: str) -> None:
    logger.info("SSD verifies chains for requests with %s.", feature)


def _loaded_models_reason(target: Target) -> str | None:
    if not target.has_known_state:
        return "a model that has positions or states of its own"
    if names := target.chain_processors:
        return f"custom logits processors ({', '.join(names)})"
    if target.graphs_hold_prompts:
        return "cudagraph_mode FULL"
    if recurrent := [one for group in target.recurrent for one in group.values()]:
        from vllm_ssd.compat.delta_net import has_windows_by_token, is_plain_delta_net

        if not (all(map(is_plain_delta_net, recurrent)) and has_windows_by_token()):
            return "this model's recurrent layers, or their cache's layout"
    return allow_custom_attention(
        [layer for group in target.groups for layer in group.values()]
    )
