"""What "ssd" asks of the engine, whatever drafts: its scheduler, widths and graphs."""

import logging
from typing import TYPE_CHECKING

from vllm.config import LoadConfig

from vllm_ssd.compat.check import overrides
from vllm_ssd.compat.config import MethodConfig
from vllm_ssd.config import checks, heads
from vllm_ssd.control.width import MOST_ROWS, ladder
from vllm_ssd.worker import graph_sizes

if TYPE_CHECKING:
    from vllm.config import ModelConfig, ParallelConfig, SpeculativeConfig, VllmConfig

logger = logging.getLogger("vllm.ssd")

_SCHEDULER = "vllm_ssd.worker.scheduler.make_scheduler"
# K where the rule can use fewer rows, and where all of them are always verified.
_AUTO_WIDTH, _FIXED_WIDTH = 15, 5
# Each of a request's K + 1 rows reserves a recurrent state, used or not.
_RECURRENT_WIDTH = 7


@overrides(MethodConfig)
class Steering(MethodConfig):
    def fit_to_vllm_config(self, config: "VllmConfig") -> None:
        spec, (most, cause) = self.spec_config, min(_width_limits(config))
        if not (spec.ssd_has_default_width and 0 < most < self.num_speculative_tokens):
            return
        logger.info(
            "SSD lowers its default num_speculative_tokens from %d to %d, to fit %s.",
            *(self.num_speculative_tokens, most, cause),
        )
        spec.num_speculative_tokens = most
        if spec.ssd_head and spec.ssd_depth > most:
            heads.configure(spec, spec.method, spec.draft_model_config.hf_config)

    def update_vllm_config(self, config: "VllmConfig") -> None:
        scheduler = config.scheduler_config
        if scheduler.scheduler_cls != _SCHEDULER:
            self.spec_config.ssd_users_scheduler = scheduler.scheduler_cls
            scheduler.scheduler_cls = _SCHEDULER
        if self.draft_lengths(config):
            graph_sizes.thin(config)
        _keep_the_drafts_weights_real(config)

    def draft_lengths(self, config: "VllmConfig") -> list[int] | None:
        if self.steers(config) and _has_graphs_at_any_width(config.model_config):
            return ladder(self.num_speculative_tokens)
        return None

    def max_verified_tokens(self, config: "VllmConfig") -> int | None:
        return MOST_ROWS if self.steers(config) else None

    def steers(self, config: "VllmConfig") -> bool:
        """Whether the rule chooses the width."""
        return _steers(self.spec_config, config.parallel_config, config.model_config)

    def knows_the_drafts(self, config: "VllmConfig") -> bool:
        """Whether the scheduler is told each draft's size and shape. A head's drafts
        stay on the device."""
        spec = self.spec_config
        return not spec.ssd_head and _hears_the_worker(spec, config.parallel_config)

    def trims(self, config: "VllmConfig") -> bool:
        """Whether the scheduler can give each request rows of its own."""
        is_async = config.scheduler_config.async_scheduling
        return not is_async and self.knows_the_drafts(config)


def default_width(spec: "SpeculativeConfig") -> int:
    target = spec.target_model_config
    rule_picks_width = (
        # The ratio test's distributions take memory for each of the K positions.
        spec.ssd_options.verify == "coupled"
        and _steers(spec, spec.target_parallel_config, target)
        and _has_graphs_at_any_width(target)
    )
    if not rule_picks_width:
        return _FIXED_WIDTH
    return _RECURRENT_WIDTH if checks.is_recurrent(target) else _AUTO_WIDTH


def _keep_the_drafts_weights_real(config: "VllmConfig") -> None:
    """A trainer starts with dummy weights. It sends the target's later, but never those
    of a separate draft."""
    spec, loading = config.speculative_config, config.load_config
    is_part_of_the_target = spec.ssd_head and spec.model == config.model_config.model
    if loading.load_format == "dummy" and not is_part_of_the_target:
        real = LoadConfig(download_dir=loading.download_dir)
        spec.draft_load_config = spec.draft_load_config or real


def _width_limits(config: "VllmConfig") -> list[tuple[int, str]]:
    """The largest K that each of the engine's settings allows."""
    scheduler, cache = config.scheduler_config, config.cache_config
    tokens = scheduler.max_num_batched_tokens
    limits = [(tokens - 1, "max_num_batched_tokens")]
    if config.lora_config:
        cause = "max_num_seqs drafts into max_num_batched_tokens, as LoRA needs"
        limits.append((tokens // scheduler.max_num_seqs - 1, cause))
    if cache.use_replayssm:
        limits.append((cache.replayssm_buffer_len - 1, "replayssm_buffer_len"))
    return limits


def _hears_the_worker(spec: "SpeculativeConfig", parallel: "ParallelConfig") -> bool:
    # An external launcher runs a scheduler in each rank, and they must all agree.
    return parallel.distributed_executor_backend != "external_launcher" and not (
        spec.enable_adaptive_verification
        or spec.prefill_context_kv_only
        or getattr(spec, "prefill_skip_draft_verification", False)  # Since vLLM 0.36.
    )


def _has_graphs_at_any_width(model: "ModelConfig") -> bool:
    """vLLM captures Mamba2 and short convolutions only with K + 1 rows a request."""
    return checks.is_delta_net(model) or not checks.is_recurrent(model)


def _steers(
    spec: "SpeculativeConfig", parallel: "ParallelConfig", model: "ModelConfig"
) -> bool:
    # Replicas that share experts step together, so all must draft as many tokens.
    in_step = parallel.data_parallel_size > 1 and model.is_moe
    return (
        spec.ssd_options.fallback == "auto"
        and _hears_the_worker(spec, parallel)
        and not (in_step or spec.num_speculative_tokens_per_batch_size)
    )
