"""Tells vLLM what the method "ssd" is, and refuses what it cannot honour."""

import secrets
from typing import TYPE_CHECKING

from vllm import envs
from vllm.platforms import current_platform

from vllm_ssd.compat.config import MethodConfig
from vllm_ssd.options import Options
from vllm_ssd.policy.width import ladder
from vllm_ssd.worker import checks, extension, graph_sizes, launch, metrics

if TYPE_CHECKING:
    from vllm.config import ModelConfig, ParallelConfig, SpeculativeConfig, VllmConfig

_SCHEDULER = "vllm_ssd.worker.scheduler.make_scheduler"
# K where the rule can use fewer rows, and where all of them are always verified.
_AUTO_WIDTH, _FIXED_WIDTH = 15, 5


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
        options = Options.parse(spec.speculator_options)  # Before any download.
        checks.check_combinations(spec, options)
        checks.check_speculative_options(spec)
        spec.draft_tensor_parallel_size = 1
        super().configure(spec)

    @classmethod
    def resolve_num_speculative_tokens(cls, spec: "SpeculativeConfig") -> None:
        if spec.num_speculative_tokens is None:
            # The ratio test's distributions take memory for each of the K positions.
            is_coupled = Options.parse(spec.speculator_options).verify == "coupled"
            rule_picks_width = is_coupled and _steers(
                spec, spec.target_parallel_config, spec.target_model_config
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
            device = Options.parse(spec.speculator_options).draft_device
            if current_platform.is_cuda() and device.startswith(("auto", "cuda")):
                gpus = range(current_platform.device_count())
                spec.ssd_busy_gpus = list(filter(launch.is_busy, gpus))

    def update_vllm_config(self, config: "VllmConfig") -> None:
        scheduler = config.scheduler_config
        if scheduler.scheduler_cls != _SCHEDULER:
            self.spec_config.ssd_users_scheduler = scheduler.scheduler_cls
            scheduler.scheduler_cls = _SCHEDULER
        if self.draft_lengths(config):
            graph_sizes.thin(config)

    def draft_lengths(self, config: "VllmConfig") -> list[int] | None:
        """The widths that the rule chooses among, if it chooses."""
        steers = _steers(self.spec_config, config.parallel_config, config.model_config)
        return ladder(self.num_speculative_tokens) if steers else None

    def hears_the_worker(self, config: "VllmConfig") -> bool:
        return _hears_the_worker(self.spec_config, config.parallel_config)

    def trims(self, config: "VllmConfig") -> bool:
        """Whether the scheduler can give each request rows of its own."""
        is_async = config.scheduler_config.async_scheduling
        return not is_async and self.hears_the_worker(config)


def _hears_the_worker(spec: "SpeculativeConfig", parallel: "ParallelConfig") -> bool:
    # An external launcher runs a scheduler in each rank, and they must all agree.
    return parallel.distributed_executor_backend != "external_launcher" and not (
        spec.enable_adaptive_verification or spec.prefill_context_kv_only
    )


def _steers(
    spec: "SpeculativeConfig", parallel: "ParallelConfig", model: "ModelConfig"
) -> bool:
    # Replicas that share experts step together, so all must draft as many tokens.
    in_step = parallel.data_parallel_size > 1 and model.is_moe
    return (
        Options.parse(spec.speculator_options).fallback == "auto"
        and _hears_the_worker(spec, parallel)
        and not (in_step or spec.num_speculative_tokens_per_batch_size)
    )
