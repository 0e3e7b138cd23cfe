"""The config of a speculative method, and its say in the config of the engine."""

from typing import Any

from vllm.config import SpeculativeConfig, VllmConfig

from vllm_ssd.compat.check import require, vllm_imports, wrap

with vllm_imports():
    from vllm.config.speculative import _ROPE_HF_OVERRIDE_KEYS, SpeculativeMethod
    from vllm.model_executor.model_loader.utils import get_draft_load_config
    from vllm.tokenizers import cached_tokenizer_from_config, get_tokenizer
    from vllm.transformers_utils.config import get_config
    from vllm.transformers_utils.repo_utils import file_or_path_exists
    from vllm.v1.worker.gpu.spec_decode.speculator_config import (
        DraftModelSpeculatorConfig,
        SpeculatorConfig,
    )

require(
    DraftModelSpeculatorConfig,
    *("configure", "apply_options", "default_model", "max_model_len"),
    "resolve_num_speculative_tokens",
    *("shares_target_positions", "supported_options", "speculator_class"),
)


class MethodConfig(SpeculatorConfig):
    """vLLM's class, with the hooks that `patches/` would add to it."""

    def fit_to_vllm_config(self, config: VllmConfig) -> None:
        """Called before anything is sized by `num_speculative_tokens`."""

    def update_vllm_config(self, config: VllmConfig) -> None:
        """Called before the CUDA graphs are chosen, each time that a config resolves.

        That is once in the process that builds it and again in the engine's, and vLLM
        refuses a config whose graphs differ the second time.
        """

    def draft_lengths(self, config: VllmConfig) -> list[int] | None:
        """The lengths that get CUDA graphs at any batch size, if not just vLLM's."""
        return None

    def max_verified_tokens(self, config: VllmConfig) -> int | None:
        """The most rows that the scheduler gives decoding requests in one step."""
        return None


def rope_overrides(spec: SpeculativeConfig) -> dict[str, Any]:
    """The draft's RoPE settings, if the target's `hf_overrides` may have changed them.

    vLLM has applied those to the draft's config, but as a function, which no message
    can carry.
    """
    config = spec.draft_model_config.hf_text_config.to_dict()
    names = _ROPE_HF_OVERRIDE_KEYS if spec.target_model_config.hf_overrides else ()
    return {name: config[name] for name in names if name in config}


def method_of(config: VllmConfig) -> MethodConfig | None:
    method = config.speculative_config and config.speculative_config.speculator_config
    return method if isinstance(method, MethodConfig) else None


@wrap(VllmConfig)
def try_verify_and_update_config(vllms: Any, self: VllmConfig) -> None:
    if method := method_of(self):
        method.fit_to_vllm_config(self)
    vllms(self)
    if method := method_of(self):
        method.update_vllm_config(self)


@wrap(VllmConfig)
def get_decode_cudagraph_query_lens(
    vllms: Any, self: VllmConfig, decode_query_len: int
) -> dict[int, int]:
    if lengths := getattr(self.speculative_config, "ssd_query_lengths", None):
        return lengths  # This is a head's copy of the config.
    method, sampled = method_of(self), decode_query_len - self.num_speculative_tokens
    if method and sampled > 0 and (lengths := method.draft_lengths(self)):
        return {sampled + k: self.scheduler_config.max_num_seqs for k in lengths}
    return vllms(self, decode_query_len)
