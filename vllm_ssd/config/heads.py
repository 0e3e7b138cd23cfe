"""Which head a speculative config names, how deep it drafts, and what it refuses."""

from dataclasses import fields
from typing import TYPE_CHECKING, Any

from vllm_ssd.compat.heads import method_of_checkpoint, mtp_layers, resolve_head
from vllm_ssd.config.checks import is_recurrent
from vllm_ssd.config.options import HEAD_OPTIONS, NO_HEAD, Options

if TYPE_CHECKING:
    from vllm.config import SpeculativeConfig

# Each further token costs a pass, and a head was seldom trained to go deeper.
_AUTO_DEPTH = 4
_MAX_WIDTH = 63  # The merge holds all of a request's candidates in one kernel program.
_SHARED_OPTIONS = {*HEAD_OPTIONS, "shape", "staged"}


def method_of(spec: "SpeculativeConfig") -> str | None:
    """vLLM's name for the head, `NO_HEAD` for matches alone, or None for a draft model.
    If there is a `model`, its config must have been read."""
    if spec.ssd_options.head != "auto":
        return spec.ssd_options.head
    draft, target = spec.draft_model_config, spec.target_model_config
    if spec.model is None:
        method: str | None = "mtp" if mtp_layers(spec) else NO_HEAD
    else:
        method = method_of_checkpoint(spec)
    if method != "mtp" or (draft and draft.speculator_config_class):
        return method
    if getattr((draft or target).hf_config, "dspark_block_size", None):
        return "dspark"  # DeepSeek keeps these weights where MTP layers would be.
    if spec.model in (None, target.model):
        return method
    # vLLM reads any model that has MTP layers as just those layers.
    if is_recurrent(draft):
        return None  # It is refused as a draft model, for its recurrent state.
    raise ValueError(
        f"vLLM would load only the MTP layers of {spec.model}. If they were trained "
        """for this target, say so with "speculator_options": {"head": "mtp"}. """
        "Otherwise choose a draft model that has none."
    )


def configure(spec: "SpeculativeConfig", method: str, checkpoint: Any) -> None:
    """`checkpoint` is the Transformers config that the head comes with."""
    _refuse_options(spec, method)
    spec.ssd_depth = _depth(spec, method, checkpoint)
    head = resolve_head(spec, method, spec.ssd_depth or spec.num_speculative_tokens)
    if method != NO_HEAD and not head.uses_target_hidden_states:
        raise ValueError(
            f'The method "ssd" cannot draft with {spec.model}: {method!r} is neither a '
            "head that reads the target's hidden states nor a standalone model."
        )
    spec.ssd_head = head


def describe(spec: "SpeculativeConfig") -> str:
    """What drafts, once `configure` has run."""
    if not spec.ssd_depth:
        return "matches in the text alone"
    head = f"the {spec.method} head of {spec.model}, to a depth of {spec.ssd_depth}"
    return head + ", and matches in the text" * spec.ssd_options.staged


def has_a_pass_for_each_token(spec: "SpeculativeConfig") -> bool:
    """Such a head saves time by drafting less. One with several MTP layers must run
    them all, to keep each one's KV whole."""
    if not spec.ssd_depth or spec.ssd_head.parallel_drafting:
        return False
    return (getattr(spec.draft_model_config.hf_config, "n_predict", 0) or 1) == 1


def _refuse_options(spec: "SpeculativeConfig", method: str) -> None:
    options, width = spec.ssd_options, spec.num_speculative_tokens
    draft = "matches alone" if method == NO_HEAD else f"a head ({method})"
    for option in fields(Options):
        is_given = getattr(options, option.name) != option.default
        if is_given and option.name not in _SHARED_OPTIONS:
            raise ValueError(
                f"speculator_options[{option.name!r}] is for a standalone draft model, "
                f"and this config drafts with {draft}. Remove it."
            )
    faults = {
        "enable_adaptive_verification": spec.enable_adaptive_verification,
        f"num_speculative_tokens above {_MAX_WIDTH}": width > _MAX_WIDTH,
        "draft_temperature_scale": method == NO_HEAD
        and getattr(spec, "draft_temperature_scale", None) is not None,
        "parallel_drafting": method == NO_HEAD and spec.parallel_drafting,
        "a 'model'": method == NO_HEAD and spec.model is not None,
        "a 'depth'": method == NO_HEAD and options.depth != "auto",
        "'staged': false": method == NO_HEAD and not options.staged,
    }
    for fault in filter(faults.get, faults):
        raise ValueError(f'The method "ssd" does not support {fault} with {draft}.')
    if options.depth != "auto" and options.depth > width:
        raise ValueError(
            f"speculator_options['depth'] is {options.depth}, but a step verifies at "
            f"most num_speculative_tokens={width}. Lower the one or raise the other."
        )


def _depth(spec: "SpeculativeConfig", method: str, checkpoint: Any) -> int:
    if method == NO_HEAD:
        return 0
    if spec.ssd_options.depth != "auto":
        return spec.ssd_options.depth
    settings = checkpoint.to_dict() | (getattr(checkpoint, "dflash_config", None) or {})
    block = settings.get(f"{method}_block_size") or settings.get("block_size")
    if block and method not in ("eagle", "eagle3", "mtp"):
        # A block may begin with the committed token, from which nothing is drafted.
        has_anchor = not settings.get("sample_from_anchor", method == "dspark")
        return min(block - has_anchor, spec.num_speculative_tokens)
    depth = min(_AUTO_DEPTH, spec.num_speculative_tokens)
    # vLLM goes through a checkpoint's MTP layers a whole number of times.
    layers = settings.get("n_predict") or (method == "mtp" and mtp_layers(spec)) or 1
    return depth - depth % layers if depth > layers else depth
