"""Turns the engine's config into what a drafter and the rule are started with."""

import os
from typing import Any

import torch
from vllm.config import CompilationMode, ModelConfig, VllmConfig
from vllm.platforms import current_platform

from vllm_ssd import portable
from vllm_ssd.compat import registries
from vllm_ssd.compat.config import get_config, get_draft_load_config, rope_overrides
from vllm_ssd.compat.host import gpu_memory
from vllm_ssd.config.placement import Placement
from vllm_ssd.control.rule import Setting
from vllm_ssd.link.messages import Load
from vllm_ssd.sources.source import CPU_KNEE, GPU_KNEE

# The most tokens in one pass, and so the longest that an answer can be held up.
_CPU_PASS_TOKENS, _GPU_PASS_TOKENS = 64, 512
_CPU_KV_BYTES = 1 << 30
_SHARED_GPU_KV_SHARE = 0.025
_OWN_GPU_SHARE = 0.85
# These describe the worker's rank, threads or cache, and would mislead the drafter.
_WORKER_VARIABLES = (
    *("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_", "VLLM_DP_"),
    *("OMP_", "GOMP_", "KMP_", "MKL_NUM_THREADS", "VLLM_CPU_KVCACHE_SPACE"),
    *("VLLM_PP_", "VLLM_ELASTIC_EP_", "PROMETHEUS_MULTIPROC_DIR"),
)


def load_message(config: VllmConfig, placement: Placement) -> Load:
    max_kv_bytes = _CPU_KV_BYTES if placement.gpu is None else None
    if placement.shares_gpu:
        assert placement.gpu is not None
        max_kv_bytes = int(gpu_memory(placement.gpu)[1] * _SHARED_GPU_KV_SHARE)
    target, spec = config.model_config, config.speculative_config
    options = spec.ssd_options
    return Load(
        engine_args=_engine_args(config, placement),
        options=options,
        num_slots=config.scheduler_config.max_num_seqs,
        width=config.num_speculative_tokens,
        max_kv_bytes=max_kv_bytes,
        vocab_size=target.get_vocab_size(),
        use_fp64_gumbel=target.use_fp64_gumbel,
        lent_cores=placement.target_cores * placement.borrows(options),
        lent_threads=placement.target_threads * placement.borrows(options),
        tokenizer={
            "tokenizer_name": target.tokenizer,
            # It may be the Hub's subclass of str, which msgspec does not encode.
            "revision": target.tokenizer_revision and str(target.tokenizer_revision),
            "tokenizer_mode": target.tokenizer_mode,
            "trust_remote_code": target.trust_remote_code,
        },
        grammar_switches=grammar_switches(config),
        registered=registries.export(
            spec.draft_model_config, get_draft_load_config(config)
        ),
    )


def grammar_switches(config: VllmConfig) -> dict[str, bool]:
    return {
        name: getattr(config.structured_outputs_config, name)
        for name in ("disable_any_whitespace", "disable_additional_properties")
    }


def rule_setting(config: VllmConfig, placement: Placement) -> Setting:
    options = config.speculative_config.ssd_options
    on_cpu, share = current_platform.is_cpu(), float(placement.shares_gpu)
    if placement.is_shared:
        share = 0.0
    elif on_cpu and not placement.target_threads:
        share = 1.0
    elif on_cpu and options.borrow_cores:
        share = placement.threads / (placement.threads + placement.target_threads)
    # Another host's hardware is first guessed to be of this one's kind.
    drafts_on_cpu = on_cpu if placement.addresses else placement.gpu is None
    return Setting(
        config.num_speculative_tokens,
        options.most_nodes,
        config.speculative_config.speculator_config.trims(config),
        options.overlaps(share),
        share,
        CPU_KNEE if on_cpu else GPU_KNEE,
        CPU_KNEE if drafts_on_cpu else GPU_KNEE,
    )


def environment(placement: Placement) -> dict[str, str]:
    env = {k: v for k, v in os.environ.items() if not k.startswith(_WORKER_VARIABLES)}
    env |= {"GLOO_SOCKET_IFNAME": "lo", "VLLM_NO_USAGE_STATS": "1"}
    env["OMP_NUM_THREADS"] = str(placement.threads)
    # By default its idle threads spin for milliseconds, on cores that the target needs.
    env["GOMP_SPINCOUNT"] = "20000"
    if env.get("VLLM_LOGGING_LEVEL", "").upper() != "DEBUG":
        env["VLLM_LOGGING_LEVEL"] = "ERROR"  # Or the log would show two engines.
    if placement.gpu is not None:
        visible = env.get("CUDA_VISIBLE_DEVICES")
        gpu = visible.split(",")[placement.gpu] if visible else str(placement.gpu)
        env["CUDA_VISIBLE_DEVICES"] = gpu
    elif not current_platform.is_cpu():
        env |= {portable.SWITCH: "1", "CUDA_VISIBLE_DEVICES": ""}
        if "VLLM_PLUGINS" in env:
            env["VLLM_PLUGINS"] += ",ssd_portable"
    return env


def draft_backend(gpu: int) -> str | None:
    """On SM 10.x vLLM prefers FlashInfer, whose cache our kernel cannot read."""
    major = current_platform.get_device_capability(gpu).major
    return "TRITON_ATTN" if major == 10 else None


def _safe_dtype(draft: ModelConfig, placement: Placement) -> torch.dtype:
    """The target's, unless that is float16, in which other models can overflow."""
    if draft.dtype != torch.float16 or draft.quantization:
        return draft.dtype
    saved = get_config(
        draft.model, draft.trust_remote_code, draft.revision, draft.code_revision
    )
    if saved.dtype == torch.float16:
        return torch.float16
    gpu = placement.gpu
    has_bfloat16 = gpu is None or current_platform.has_device_capability(80, gpu)
    return torch.bfloat16 if has_bfloat16 else torch.float32


def _engine_args(config: VllmConfig, placement: Placement) -> dict[str, Any]:
    spec, loading = config.speculative_config, get_draft_load_config(config)
    draft = spec.draft_model_config
    eager = spec.enforce_eager
    if eager is None:
        eager = draft.enforce_eager or (
            config.compilation_config.mode == CompilationMode.NONE
            and placement.gpu is None
            and current_platform.is_cpu()
        )
    tokens = _CPU_PASS_TOKENS if placement.gpu is None else _GPU_PASS_TOKENS
    args = {
        "model": spec.model,
        # A restart must load the same commit, even if the branch has moved since.
        "revision": getattr(draft.revision, "resolved", spec.revision),
        "code_revision": spec.code_revision,
        "quantization": spec.quantization,
        "kv_cache_dtype": spec.kv_cache_dtype,
        "moe_backend": spec.moe_backend,
        "attention_backend": spec.attention_backend and spec.attention_backend.name,
        "dtype": str(_safe_dtype(draft, placement)).removeprefix("torch."),
        "hf_overrides": rope_overrides(spec) or None,
        "max_model_len": draft.max_model_len,
        "trust_remote_code": draft.trust_remote_code,
        "config_format": draft.config_format,
        "hf_token": config.model_config.hf_token,
        "seed": draft.seed,
        "load_format": loading.load_format,
        "download_dir": loading.download_dir,
        "model_loader_extra_config": loading.model_loader_extra_config,
        "ignore_patterns": loading.ignore_patterns,
        "safetensors_load_strategy": loading.safetensors_load_strategy,
        "pt_load_map_location": loading.pt_load_map_location,
        "use_tqdm_on_load": False,
        "enforce_eager": eager,
        "compilation_config": {"cudagraph_mode": "NONE"},
        "max_num_batched_tokens": tokens,
        "max_num_seqs": tokens,  # Without tree attention, each node is a sequence.
    }
    if placement.gpu is not None:
        args["enable_sleep_mode"] = config.model_config.enable_sleep_mode or None
        # vLLM wants this share to be free even when the cache's size is given, and a
        # drafter that restarts beside the target finds only what it had before.
        args["gpu_memory_utilization"] = (
            0.001 if placement.shares_gpu else _OWN_GPU_SHARE
        )
        args["attention_backend"] = args["attention_backend"] or draft_backend(
            placement.gpu
        )
    return {name: value for name, value in args.items() if value is not None}
