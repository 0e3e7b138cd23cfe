"""Start-up refusals: what SSD cannot do, it does not silently ignore."""

import logging
import os
from dataclasses import fields
from typing import get_args

from vllm.config import ModelConfig, SpeculativeConfig, VllmConfig
from vllm.platforms import current_platform

from vllm_ssd.compat import versions
from vllm_ssd.compat.config import (
    SpeculativeMethod,
    cached_tokenizer_from_config,
    file_or_path_exists,
    get_config,
    get_tokenizer,
)

logger = logging.getLogger("vllm.ssd")

_RECURRENT_LAYERS = {"mamba", "linear_attention", "conv"}  # Transformers' names.
_DELTA_NETS = "qwen3_next", "qwen3_5"  # How their `model_type` begins.
SHAPES = (
    *("model_type", "vocab_size", "hidden_size", "intermediate_size", "head_dim"),
    *("num_hidden_layers", "num_attention_heads", "num_key_value_heads"),
    *("tie_word_embeddings", "quantization_config"),
)
_COUPLED = "the verifier samples as plain vLLM does and keeps the matching prefix"
_OWN_VERIFIER = "speculator_options['verify'] chooses how drafts are verified"
_ONE_DEVICE = "the drafter runs on one device"
_FOR_A_HEAD = "it is for a head, and the draft is a standalone model"
# Each option's allowed values, and why there are no others.
_SPECULATIVE_OPTIONS: dict[str, tuple[tuple, str]] = {
    "rejection_sample_method": (("standard",), _OWN_VERIFIER),
    "prompt_lookup_min": ((None, 0), "it belongs to the method 'ngram'"),
    "prompt_lookup_max": ((None, 0), "it belongs to the method 'ngram'"),
    **{
        one.name: ((one.default,), "it belongs to the method 'suffix'")
        for one in fields(SpeculativeConfig)
        if one.name.startswith("suffix_")
    },
}
# vLLM's options that only some heads have.
KEYS_OF_HEADS = (
    *("dspark_draft_topk", "draft_lm_head_quantization"),
    *("draft_temperature_scale", "index_share_for_mtp_iteration", "xpress_topc"),
)
_DRAFT_MODEL_OPTIONS: dict[str, tuple[tuple, str]] = {
    "draft_sample_method": (("greedy",), "drafts use the request's own sampling"),
    "use_local_argmax_reduction": ((False,), _ONE_DEVICE),
    "draft_tensor_parallel_size": ((None, 1), _ONE_DEVICE),
    "draft_decode_context_parallel_size": ((None, 1), _ONE_DEVICE),
    "prefill_context_kv_only": ((False,), _FOR_A_HEAD),
    "parallel_drafting": ((None, False), _FOR_A_HEAD),
    **dict.fromkeys(KEYS_OF_HEADS, ((None,), _FOR_A_HEAD)),
}


def refused_keys(is_a_head: bool) -> set[str]:
    """vLLM's keys that have only their defaults under "ssd"."""
    if is_a_head:
        return {*_SPECULATIVE_OPTIONS, "enable_adaptive_verification"}
    return {*_SPECULATIVE_OPTIONS, *_DRAFT_MODEL_OPTIONS}


def check_speculative_options(spec: SpeculativeConfig) -> None:
    if spec.model in get_args(SpeculativeMethod) and not os.path.isdir(spec.model):
        raise ValueError(
            f'{spec.model!r} is a method, and "model" is for a checkpoint. Remove it, '
            f'or set "method" to {spec.model!r}.'
        )
    _refuse(spec, _SPECULATIVE_OPTIONS)


def check_draft_model_options(spec: SpeculativeConfig) -> None:
    _refuse(spec, _DRAFT_MODEL_OPTIONS)
    if spec.ssd_options.depth != "auto":
        raise ValueError(
            f"The method \"ssd\" does not support speculator_options['depth'] with "
            f"{spec.model}: {_FOR_A_HEAD}. num_speculative_tokens limits its drafts."
        )


def _refuse(spec: SpeculativeConfig, options: dict[str, tuple[tuple, str]]) -> None:
    for name, (allowed, reason) in options.items():
        if (value := getattr(spec, name, None)) not in allowed:
            raise ValueError(
                f'The method "ssd" does not support {name}={value!r}: {reason}. '
                "Remove it from the speculative config."
            )


def check_combinations(spec: SpeculativeConfig) -> None:
    """Those of our options with vLLM's."""
    options = spec.ssd_options
    ratio, adaptive = options.verify == "ratio", spec.enable_adaptive_verification
    if ratio and adaptive:
        raise ValueError(
            "enable_adaptive_verification needs 'verify': 'coupled': dropping a draft "
            "token for its own probability would bias the ratio test."
        )
    if versions.is_newer():
        logger.warning("%s", versions.warning_for_a_newer_vllm())
    if options.accept_top_k > 1:
        logger.warning(
            "SSD is lossy with accept_top_k=%d: the output is not the target model's, "
            "and depends on the draft and on timing.",
            options.accept_top_k,
        )


def check_engine(config: VllmConfig) -> None:
    """What is settled only after the speculative config is."""
    if not (current_platform.is_cuda() or current_platform.is_cpu()):
        name = current_platform.device_name
        raise ValueError(f'The method "ssd" runs on CUDA and CPUs, not on {name}.')
    parallel, method = (
        config.parallel_config,
        config.speculative_config.speculator_config,
    )
    if parallel.prefill_context_parallel_size > 1 and (
        reason := method.pcp_unsupported_reason(parallel)
    ):
        raise ValueError(
            f'The method "ssd" has no prefill context parallelism here: {reason}'
        )
    if (
        parallel.pipeline_parallel_size > 1
        and not config.scheduler_config.async_scheduling
    ):
        raise ValueError(
            'The method "ssd" needs async scheduling with pipeline parallelism: '
            "without it vLLM can schedule a draft before the token that it follows."
        )


def check_target(target: ModelConfig) -> None:
    if target.enable_trace_replay:
        raise ValueError(
            f'The method "ssd" does not support enable_trace_replay: {_COUPLED}.'
        )
    if target.is_diffusion:
        raise ValueError(
            f'The method "ssd" cannot verify for {target.model}: it is a diffusion '
            "model, with a sampler of its own."
        )


def check_pair(spec: SpeculativeConfig) -> None:
    target, draft = spec.target_model_config, spec.draft_model_config
    if reason := _why_not_a_draft(spec):
        raise ValueError(f'The method "ssd" cannot draft with {draft.model}: {reason}.')
    if has_tokenizers(target, draft):
        _check_tokenizers(target, draft)


def absolute(model: str) -> str:
    """A folder's name as another process would need it. A name on the Hub stays."""
    return os.path.abspath(model) if os.path.exists(model) else model


def why_not_a_replacement(draft: ModelConfig, model: str) -> str | None:
    """Only weights are replaced, so the checkpoint must have the draft's shapes."""
    try:
        config = get_config(model, draft.trust_remote_code).get_text_config()
    except Exception as error:
        return f"its config cannot be read ({error})"
    for name in SHAPES:
        ours, theirs = (getattr(c, name, None) for c in (draft.hf_text_config, config))
        if ours != theirs:
            return f"its {name} is {theirs!r}, but the draft's is {ours!r}"
    return None


def has_tokenizers(target: ModelConfig, draft: ModelConfig) -> bool:
    files = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json")
    return not target.skip_tokenizer_init and any(
        file_or_path_exists(draft.model, name, draft.revision) for name in files
    )


def _check_tokenizers(target: ModelConfig, draft: ModelConfig) -> None:
    """An id must mean the same to both. Either may have ids that the other lacks."""
    ours = cached_tokenizer_from_config(target)
    theirs = get_tokenizer(
        draft.model, revision=draft.revision, trust_remote_code=draft.trust_remote_code
    )
    meanings = {index: token for token, index in theirs.get_vocab().items()}
    differing = {
        index: token
        for token, index in ours.get_vocab().items()
        if meanings.get(index, token) != token
    }
    if not differing:
        return
    # Releases of one family rename their reserved tokens, and still draft well.
    added = {*ours.get_added_vocab().values()} & {*theirs.get_added_vocab().values()}
    index = min(differing.keys() - added or differing)
    difference = (
        f"Token id {index} is {differing[index]!r} for the target {target.model} but "
        f"{meanings[index]!r} for the draft {draft.model}."
    )
    if index not in added:
        raise ValueError(f"{difference} Choose a draft with the target's tokenizer.")
    logger.warning("%s Drafts near such special tokens will be rejected.", difference)


def is_recurrent(model: ModelConfig) -> bool:
    layers = getattr(model.hf_text_config, "layer_types", None) or ()
    has_such_layers = not _RECURRENT_LAYERS.isdisjoint(layers)
    return model.is_hybrid or model.has_inner_state or has_such_layers


def is_delta_net(model: ModelConfig) -> bool:
    """A config does not name its recurrent layers, so only known models are trusted."""
    return model.hf_text_config.model_type.startswith(_DELTA_NETS)


def _why_not_a_draft(spec: SpeculativeConfig) -> str | None:
    draft = spec.draft_model_config
    if is_recurrent(draft):
        return (
            "its recurrent state cannot be branched. Choose a model with attention "
            "layers only"
        )
    if draft.is_encoder_decoder:
        return "the drafter is given token ids only. Choose a decoder"
    return None
