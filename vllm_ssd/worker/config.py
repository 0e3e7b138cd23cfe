"""Tells vLLM what the method "ssd" is, and refuses what it cannot honour."""

import copy
import secrets
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any

from vllm import envs
from vllm.platforms import current_platform

from vllm_ssd.compat import server
from vllm_ssd.compat.check import overrides
from vllm_ssd.compat.config import DraftModelSpeculatorConfig, SpeculatorConfig
from vllm_ssd.compat.heads import stock_spec
from vllm_ssd.config import checks, heads
from vllm_ssd.config.options import Options
from vllm_ssd.worker import extension, host, metrics
from vllm_ssd.worker.steering import Steering, default_width

if TYPE_CHECKING:
    from vllm.config import SpeculativeConfig


@overrides(DraftModelSpeculatorConfig)
class SSDConfig(Steering, DraftModelSpeculatorConfig):
    """Sets up any draft. An instance describes a standalone draft model."""

    speculator_class = "vllm_ssd.worker.model.ModelSpeculator"
    supported_options = frozenset({"speculator_options", *checks.KEYS_OF_HEADS})
    shares_target_positions = False
    # vLLM asks the class before it lets a head have prefill_context_kv_only.
    projects_context_kv = True

    def __new__(cls, spec_config: "SpeculativeConfig") -> Any:
        """vLLM knows one class for our name, and each head needs its own."""
        if head := spec_config.ssd_head:
            return _mixed_into(head)(spec_config)
        for_a_model = super().__new__(cls)
        for_a_model.projects_context_kv = False
        return for_a_model

    @property
    def max_model_len(self) -> None:
        """None, since a request past the draft's context goes on with matches alone."""

    @classmethod
    def default_model(cls, spec: "SpeculativeConfig") -> None:
        """None, since `configure` looks for MTP layers."""

    @classmethod
    def configure(cls, spec: "SpeculativeConfig") -> None:
        spec.ssd_options = Options.parse(spec.speculator_options)  # Before a download.
        spec.ssd_head = None  # vLLM's config class for the head, if there is one.
        checks.check_combinations(spec)
        checks.check_speculative_options(spec)
        checks.check_target(spec.target_model_config)
        for address in spec.ssd_options.addresses:
            from vllm_ssd.fleet.address import key_for

            key_for(address)  # A missing key is refused before the models load.
        spec.ssd_has_default_width = spec.num_speculative_tokens is None
        if spec.ssd_has_default_width:
            spec.num_speculative_tokens = default_width(spec)

        # Only the checkpoint can tell a head, so it is first read as a draft model.
        as_a_model = copy.copy(spec)
        as_a_model.draft_tensor_parallel_size = 1
        as_a_model.draft_decode_context_parallel_size = None
        super().configure(as_a_model)
        if method := heads.method_of(as_a_model):
            checkpoint = as_a_model.draft_model_config or spec.target_model_config
            heads.configure(spec, method, checkpoint.hf_config)
        else:
            checks.check_draft_model_options(spec)
            vars(spec).update(vars(as_a_model))
            checks.check_pair(spec)

    @classmethod
    def resolve_num_speculative_tokens(cls, spec: "SpeculativeConfig") -> None:
        """It is the most that a step verifies, which no checkpoint decides."""

    @classmethod
    def apply_options(cls, spec: "SpeculativeConfig") -> None:
        parallel = spec.target_parallel_config
        extension.attach(parallel)
        server.on_each_app(_extend_the_api_server)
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


@overrides(SpeculatorConfig)
class HeadConfig(Steering):
    """To be mixed into vLLM's config class for a head. That class would size the head
    by K, so here it is asked at the head's depth."""

    speculator_class = "vllm_ssd.worker.head.HeadSpeculator"

    @property
    def prefer_dense_token_history(self) -> bool:
        """The matcher reads all of it in every step."""
        return self.spec_config.ssd_options.staged

    @property
    def num_lookahead_tokens(self) -> int:
        return self._stock.num_lookahead_tokens

    @property
    def num_prefill_lookahead_tokens(self) -> int:
        return self._stock.num_prefill_lookahead_tokens

    @property
    def _stock(self) -> Any:
        spec = self.spec_config
        return spec.ssd_head(stock_spec(spec, spec.ssd_depth))


def _extend_the_api_server(app: Any) -> None:
    import_module("vllm_ssd.compat.responses")
    metrics.add_route(app)


@cache
def _mixed_into(head: type) -> type:
    return type(f"SSD{head.__name__}", (HeadConfig, head), {"__module__": __name__})
