"""The checks of a target and its draft. Each calls what `vllm serve` itself would."""

import argparse
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from vllm_ssd.cli.doctor.finding import FAIL, OK, WARN, Finding
from vllm_ssd.config.options import METHOD
from vllm_ssd.measure.contenders import to_paste

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.engine.arg_utils import EngineArgs

    from vllm_ssd.config.placement import Placement


class Deployment:
    _config: "VllmConfig"
    _placement: "Placement"

    def __init__(self, args: argparse.Namespace) -> None:
        self._args = args
        # The config that was checked, if it is not the one that was given.
        self._instead: dict[str, Any] | None = None

    def checks(self) -> Iterator[tuple[str, Callable[[], Finding]]]:
        yield from {"pair": self._pair, "shape": self._shape}.items()
        if self._instead:
            yield (
                "config",
                lambda: (OK, f"For SSD, use {to_paste(self._instead or {})}"),
            )
        yield from {"placement": self._place, "memory": self._memory}.items()

    def _engine_args(self) -> "EngineArgs":
        """Flags replace what the file says."""
        from vllm.engine.arg_utils import EngineArgs

        from vllm_ssd.cli.doctor.stock import from_stock
        from vllm_ssd.compat.serve_config import read_engine_args

        args, flags = self._args, self._args.speculative_config
        if args.config:
            saved = read_engine_args(args.config, args.model)
            saved = replace(saved, **args.engine_args)
        else:
            saved = EngineArgs(args.model, **args.engine_args)
        in_file = _speculative_config_of(saved)
        saved = replace(saved, spec_method=None, spec_model=None, spec_tokens=None)
        if args.draft and in_file.get("method") != METHOD:
            in_file = {}  # It is for another draft, and for another method.
        given = in_file | ({"model": args.draft} if args.draft else {}) | flags
        spec = given if in_file else {"method": METHOD} | given
        if spec.get("method") != METHOD:
            spec = from_stock(saved, spec)
        self._instead = None if spec == given else spec
        return replace(saved, speculative_config=dict(spec))

    def _pair(self) -> Finding:
        from vllm_ssd.compat.serve_config import as_served
        from vllm_ssd.config import checks, heads
        from vllm_ssd.measure.size import flops

        self._config = config = as_served(self._engine_args())
        checks.check_engine(config)
        _require_a_backend(config)
        spec = config.speculative_config
        target, draft = config.model_config, spec.draft_model_config
        if spec.ssd_head and not spec.ssd_depth:
            return OK, (
                f"It drafts from {heads.describe(spec)}. Give --draft to check a head "
                "or a smaller model with the target's tokenizer, which would gain more."
            )
        if spec.ssd_head:
            return OK, f"It drafts from {heads.describe(spec)}."
        if not checks.has_tokenizers(target, draft):
            return (
                WARN,
                "One model has no tokenizer, so their token ids were not compared.",
            )
        if draft.max_model_len < target.max_model_len:
            return WARN, (
                f"The tokenizers agree, but drafts stop at {draft.max_model_len:,} "
                "tokens. If requests run longer, choose a draft that does too."
            )
        if flops(draft) >= flops(target):
            return WARN, (
                "The draft is no smaller than the target, so it cannot keep ahead. "
                "Choose one of about a tenth of its size, or less."
            )
        return OK, "The tokenizers agree, and the draft can be branched."

    def _shape(self) -> Finding:
        from vllm_ssd.compat.attention import expected_obstacle
        from vllm_ssd.config import chains

        config = self._config
        if not chains.wants_trees(config):
            return OK, "The target verifies chains, as its options ask."
        is_forced = config.speculative_config.ssd_options.shape == "tree"
        if reason := chains.reason(config) or expected_obstacle(config):
            if is_forced:
                raise chains.refusal(reason)
            return OK, f"The target verifies chains: SSD has no trees with {reason}."
        if is_forced:
            return OK, "The target verifies trees."
        return OK, "The target verifies trees, unless start-up finds them slower."

    def _place(self) -> Finding:
        import torch

        from vllm_ssd.config.placement import place
        from vllm_ssd.worker.host import describe_host

        config = self._config
        if config.speculative_config.ssd_head:
            return OK, "Drafting runs in the target's workers."
        options = config.speculative_config.ssd_options
        device = torch.device(config.device_config.device_type, 0)
        self._placement = where = place(
            options.draft_device, describe_host(config, device)
        )
        if where.addresses:
            return self._call_drafters()
        self._check_the_drafters_config()
        if where.shares_gpu or (device.type == "cpu" and not where.target_cores):
            return WARN, (
                f"The drafter does not have {where} to itself, so nothing overlaps. "
                "Leave it a GPU or a core, or use the method draft_model."
            )
        return OK, f"The drafter runs on {where}."

    def _call_drafters(self) -> Finding:
        """An engine starts without them, so a drafter that is down is a warning."""
        from vllm_ssd.fleet.sources import dial

        reports, verdict = [], OK
        dialers = dial(self._config, self._placement)
        for address, dialer in zip(self._placement.addresses, dialers, strict=True):
            dialer.has_tried.wait()
            if dialer.connection:
                reports.append(f"The drafter at {address} takes this engine.")
            else:
                verdict = WARN
                reports.append(
                    f"The engine would go without {address}: {dialer.fault}."
                )
            dialer.close()
        return verdict, " ".join(reports)

    def _check_the_drafters_config(self) -> None:
        from vllm.platforms import current_platform

        from vllm_ssd.drafter.model.config import draft_config
        from vllm_ssd.sources.model.launch import load_message

        # A drafter on a GPU target's cores has another platform than this process.
        if (self._placement.gpu is None) == current_platform.is_cpu():
            _require_a_backend(
                draft_config(load_message(self._config, self._placement))
            )

    def _memory(self) -> Finding:
        import psutil

        from vllm_ssd.compat.host import gpu_memory
        from vllm_ssd.measure.size import least_bytes

        config, needs = self._config, dict[int | None, float]()  # None is the host.
        target = least_bytes(config.model_config)
        ranks = config.parallel_config.world_size
        if config.device_config.device_type == "cpu":
            needs[None] = target
        else:
            needs |= dict.fromkeys(
                range(config.parallel_config.local_world_size), target / ranks
            )
        if not (config.speculative_config.ssd_head or self._placement.addresses):
            gpu = self._placement.gpu
            draft = least_bytes(config.speculative_config.draft_model_config)
            needs[gpu] = needs.get(gpu, 0) + draft
        reports = []
        for gpu, need in needs.items():
            if gpu is None:
                name, free = "the host", psutil.virtual_memory().available
            else:
                name, free = f"cuda:{gpu}", gpu_memory(gpu)[0]
            reports.append(
                f"Weights take about {need / 2**30:.1f} GiB of the "
                f"{free / 2**30:.1f} free on {name}."
            )
            if need > free:
                return FAIL, (
                    f"{reports[-1]} Free some, spread the target over more devices, or "
                    "choose smaller or quantised models."
                )
        return OK, " ".join(reports)


def _require_a_backend(config: "VllmConfig") -> None:
    from vllm_ssd.compat.attention import expected_backend

    # MLA's backends are chosen by what only the loaded layers know.
    if not (config.model_config.is_attention_free or config.model_config.use_mla):
        expected_backend(config)


def _speculative_config_of(args: "EngineArgs") -> dict[str, Any]:
    """With the `--spec-*` flags, which are short for three of its keys."""
    config = dict(args.speculative_config or {})
    short = {"method": args.spec_method, "model": args.spec_model}
    for key, value in (short | {"num_speculative_tokens": args.spec_tokens}).items():
        if value is not None and key in config:
            raise ValueError(
                f"vLLM refuses {key!r} both in speculative-config and as a spec-* flag."
            )
        if value is not None:
            config[key] = value
    return config
