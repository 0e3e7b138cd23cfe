"""Tells vLLM what the method "ssd" is, and refuses what it cannot honour."""

from typing import TYPE_CHECKING

from vllm import envs

from vllm_ssd.compat.config import MethodConfig
from vllm_ssd.options import Options
from vllm_ssd.policy.back_off import ladder
from vllm_ssd.worker import checks, extension, metrics

if TYPE_CHECKING:
    from vllm.config import SpeculativeConfig, VllmConfig

_SCHEDULER = "vllm_ssd.worker.scheduler.make_scheduler"


class SSDConfig(MethodConfig):
    speculator_class = "vllm_ssd.worker.speculator.SSDSpeculator"
    supported_options = frozenset({"speculator_options"})
    shares_target_positions = False

    @property
    def max_model_len(self) -> None:
        """A request that outgrows the draft's context goes on without drafts."""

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
    def apply_options(cls, spec: "SpeculativeConfig") -> None:
        checks.check_pair(spec)
        parallel = spec.target_parallel_config
        extension.attach(parallel)
        metrics.attach()
        # Each replica of a dense model is later told that it is the only one.
        spec.ssd_replicas = max(parallel.data_parallel_size_local, envs.VLLM_DP_SIZE)
        spec.ssd_users_scheduler = None
        spec.ssd_device_ids = parallel.assigned_physical_gpu_ids

    def update_vllm_config(self, config: "VllmConfig") -> None:
        scheduler = config.scheduler_config
        if scheduler.scheduler_cls != _SCHEDULER:
            self.spec_config.ssd_users_scheduler = scheduler.scheduler_cls
            scheduler.scheduler_cls = _SCHEDULER

    def draft_lengths(self, config: "VllmConfig") -> list[int] | None:
        return ladder(self.num_speculative_tokens) if _backs_off(config) else None


def _backs_off(config: "VllmConfig") -> bool:
    spec = config.speculative_config
    # Replicas that share experts step together, so all must draft as many tokens.
    in_step = (
        config.parallel_config.data_parallel_size > 1 and config.model_config.is_moe
    )
    return (
        Options.parse(spec.speculator_options).fallback == "auto"
        and not spec.uses_dynamic_speculative_decoding()
        and not (spec.enable_adaptive_verification or spec.prefill_context_kv_only)
        and not (in_step or spec.ssd_users_scheduler)
    )
