"""What an engine and a shared drafter must agree on, in words for the log."""

import hashlib
import json
import os

from vllm.config import ModelConfig, VllmConfig

from vllm_ssd.compat.config import get_tokenizer
from vllm_ssd.config import checks
from vllm_ssd.sources.model import launch


def traits_of(config: VllmConfig) -> dict[str, str]:
    """A trait is left out where this side cannot know it, or has no wish."""
    draft = config.speculative_config.draft_model_config
    text, options = draft.hf_text_config, config.speculative_config.ssd_options
    traits: dict[str, object] = {}
    if not os.path.isdir(draft.model):  # A folder's name differs from host to host.
        traits["draft model"] = draft.model.lower()
    traits |= {f"draft's {name}": getattr(text, name, None) for name in checks.SHAPES}
    del traits["draft's quantization_config"]  # The drafter may have a quantised copy.
    traits["draft's RoPE"] = getattr(text, "rope_parameters", None)
    if checks.has_tokenizers(config.model_config, draft):
        traits["tokenizer"] = _fingerprint(draft)
    for name in ("verify", "saguaro_c", "fan_out"):
        traits[name] = getattr(options, name)
    traits["use of matches ('staged', 'accept_top_k')"] = options.uses_matches
    if options.budget != "auto":
        traits["budget"] = options.budget
    traits["use_fp64_gumbel"] = config.model_config.use_fp64_gumbel
    traits |= launch.grammar_switches(config)
    return {name: json.dumps(value, sort_keys=True) for name, value in traits.items()}


def _fingerprint(draft: ModelConfig) -> str:
    """Added tokens are left out, since releases of one family rename them."""
    tokenizer = get_tokenizer(
        draft.model, revision=draft.revision, trust_remote_code=draft.trust_remote_code
    )
    tokens = sorted(tokenizer.get_vocab().items() - tokenizer.get_added_vocab().items())
    digest = hashlib.blake2b(ascii(tokens).encode(), digest_size=6).hexdigest()
    return f"{len(tokens)} tokens with the hash {digest}"
