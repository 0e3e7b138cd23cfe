"""Tells vLLM what the method "ssd" is, and refuses what it cannot honour."""

import secrets
from typing import TYPE_CHECKING

from vllm import envs
from vllm.platforms import current_platform

from vllm_ssd.compat.check import overrides
from vllm_ssd.compat.config import MethodConfig
from vllm_ssd.config import checks
from vllm_ssd.config.options import Options
from vllm_ssd.control.width import MOST_ROWS, ladder
from vllm_ssd.worker import extension, graph_sizes, host, metrics

if TYPE_CHECKING:
    from vllm.config import ModelConfig, ParallelConfig, SpeculativeConfig, VllmConfig

_SCHEDULER = "vllm_ssd.worker.scheduler.make_scheduler"
# K where the rule can use fewer rows, and where all of them are always verified.
_AUTO_WIDTH, _FIXED_WIDTH = 15, 5
# The recurrent models that have only Gated DeltaNet layers, by their `model_type`.
_DELTA_NETS = ("qwen3_next", "qwen3_5")


@overrides(MethodConfig)
class SSDConfig(MethodConfig):
    speculator_class = "vllm_ssd.worker.speculator.SSDSpeculator"
    supported_options = frozenset({"speculator_options"})
    shares_target_positions = False

    @property
    def max_model_len(self) -> None:
        """None, since a request past the draft's context goes on with matches alone."""

    @classmethod
    def default_model(cls, spec: "SpeculativeConfig") -> str:
        raise ValueError('The method "ssd" needs a draft: set "model" to its name.')

    @classmethod
    def configure(cls, spec: "SpeculativeConfig") -> None:
        spec.ssd_options = Options.parse(spec.speculator_options)  # Before a download.
        checks.check_combinations(spec)
        checks.check_speculative_options(spec)
        for address in spec.ssd_options.addresses:
            from vllm_ssd.fleet.address import key_for

            key_for(address)  # A missing key is refused before the models load.
        spec.draft_tensor_parallel_size = 1
        super().configure(spec)

    @classmethod
    def resolve_num_speculative_tokens(cls, spec: "SpeculativeConfig") -> None:
        if spec.num_speculative_tokens is None:
            # The ratio test's distributions take memory for each of the K positions.
            is_coupled = spec.ssd_options.verify == "coupled"
            target = spec.target_model_config
            rule_picks_width = (
                is_coupled
                and _steers(spec, spec.target_parallel_config, target)
                and _has_graphs_at_any_width(target)
            )
            spec.num_speculative_tokens = (
                _AUTO_WIDTH if rule_picks_width else _FIXED_WIDTH
            )

    @classmethod
    def apply_options(cls, spec: "SpeculativeConfig") -> None:
        checks.check_pair(spec)
        parallel = spec.target_parallel_config
        extension.attach(parallel)
        metrics.attach()
        # Each replica of a dense model is later told that it is the only one.
        spec.ssd_replicas = max(parallel.data_parallel_size_local, envs.VLLM_DP_SIZE)
        spec.ssd_users_scheduler = None
        spec.ssd_device_ids = parallel.assigned_physical_gpu_ids
        spec.ssd_meeting, spec.ssd_busy_gpus = None, []
        if parallel.data_parallel_size_local > 1 and not parallel.use_ray:
            spec.ssd_meeting = secrets.token_hex(8), secrets.token_hex(32)
            # The replicas must agree on this, and later their drafters would count.
            device = spec.ssd_options.draft_device
            if current_platform.is_cuda() and device.startswith(("auto", "cuda")):
                gpus = range(current_platform.device_count())
                spec.ssd_busy_gpus = list(filter(host.is_busy, gpus))

    def update_vllm_config(self, config: "VllmConfig") -> None:
        scheduler = config.scheduler_config
        if scheduler.scheduler_cls != _SCHEDULER:
            self.spec_config.ssd_users_scheduler = scheduler.scheduler_cls
            scheduler.scheduler_cls = _SCHEDULER
        if self.draft_lengths(config):
            graph_sizes.thin(config)

    def draft_lengths(self, config: "VllmConfig") -> list[int] | None:
        if self.steers(config) and _has_graphs_at_any_width(config.model_config):
            return ladder(self.num_speculative_tokens)
        return None

    def max_verified_tokens(self, config: "VllmConfig") -> int | None:
        return MOST_ROWS if self.steers(config) else None

    def steers(self, config: "VllmConfig") -> bool:
        """Whether the rule chooses the width."""
        return _steers(self.spec_config, config.parallel_config, config.model_config)

    def hears_the_worker(self, config: "VllmConfig") -> bool:
        return _hears_the_worker(self.spec_config, config.parallel_config)

    def trims(self, config: "VllmConfig") -> bool:
        """Whether the scheduler can give each request rows of its own."""
        is_async = config.scheduler_config.async_scheduling
        return not is_async and self.hears_the_worker(config)


def _hears_the_worker(spec: "SpeculativeConfig", parallel: "ParallelConfig") -> bool:
    # An external launcher runs a scheduler in each rank, and they must all agree.
    return parallel.distributed_executor_backend != "external_launcher" and not (
        spec.enable_adaptive_verification
        or spec.prefill_context_kv_only
        or getattr(spec, "prefill_skip_draft_verification", False)  # Since vLLM 0.36.
    )


def _has_graphs_at_any_width(model: "ModelConfig") -> bool:
    """vLLM captures Mamba2 and short convolutions only with K + 1 rows a request. A
    config does not name its recurrent layers, so only known models are trusted."""
    is_delta_net = model.hf_text_config.model_type.startswith(_DELTA_NETS)
    return is_delta_net or not checks.is_recurrent(model)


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
