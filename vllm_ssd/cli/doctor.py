"""`vllm-ssd doctor`: what would stop SSD here, and how to mend it."""

import argparse
import os
from collections.abc import Iterator
from dataclasses import replace
from importlib import import_module
from importlib.metadata import entry_points, version
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vllm_ssd import portable
from vllm_ssd.cli import arguments
from vllm_ssd.compat import versions
from vllm_ssd.config.options import METHOD
from vllm_ssd.measure.errors import explain

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.engine.arg_utils import EngineArgs

    from vllm_ssd.config.placement import Placement

Finding = tuple[str, str]
_OK, _WARN, _FAIL, _SKIP = "ok", "warn", "FAIL", "skip"
_GROUPS = {"ssd": "vllm.general_plugins", "ssd_portable": "vllm.platform_plugins"}


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("doctor", help="check the installation and a pair")
    arguments.add_pair(parser)
    parser.add_argument(
        "--speculative-config",
        type=arguments.json_object,
        default={},
        metavar="JSON",
        help="the one that you mean to serve with",
    )
    parser.add_argument(
        "--config", type=Path, metavar="YAML", help="that of `vllm serve --config`"
    )
    arguments.add_json(parser, "the findings")
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> int:
    spec = ({"model": args.draft} if args.draft else {}) | args.speculative_config
    _check_method(spec)
    # A speculative config with no model asks for MTP layers or matches.
    if not args.config and bool(args.model) != bool(spec):
        raise ValueError("To check a pair, give both --model and --draft.")
    if args.json and args.config and args.json == args.config.resolve():
        raise ValueError("--json and --config must be different files.")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    doctor, failed, findings = _Doctor(args, spec), False, []
    for name, check in doctor.checks():
        try:
            verdict, text = (
                (_SKIP, "Mend the failure above first.") if failed else check()
            )
        except Exception as error:
            verdict, text = _FAIL, explain(error)
        failed |= verdict == _FAIL
        print(f"{verdict:5}{name:11}{text}", flush=True)
        findings.append({"check": name, "verdict": verdict.lower(), "text": text})
    arguments.save_json(args.json, {"findings": findings})
    if not (args.model or args.config):
        print(
            "Give --model and --draft to check their tokenizers, placement and memory."
        )
    return int(failed)


def _check_method(spec: dict[str, Any]) -> None:
    if spec.get("method", METHOD) != METHOD:
        raise ValueError(f'doctor checks the method "ssd", not {spec["method"]!r}.')


class _Doctor:
    _config: "VllmConfig"
    _placement: "Placement"

    def __init__(self, args: argparse.Namespace, spec: dict[str, Any]) -> None:
        self._args, self._spec = args, spec

    def checks(self) -> Iterator[tuple[str, Any]]:
        yield from {"vLLM": self._version, "plugin": self._plugin}.items()
        yield from {"platform": self._platform, "internals": self._internals}.items()
        if self._args.model or self._args.config:
            yield from {"pair": self._pair, "shape": self._shape}.items()
            yield from {"placement": self._place, "memory": self._memory}.items()

    def _version(self) -> Finding:
        versions.refuse_an_older_vllm()
        if versions.is_newer():
            return _WARN, versions.warning_for_a_newer_vllm()
        return _OK, versions.installed()

    def _plugin(self) -> Finding:
        for name, group in _GROUPS.items():
            if name not in entry_points(group=group).names:
                return _FAIL, (
                    f"vLLM cannot find the entry point {name!r}. Install vllm-ssd in "
                    "vLLM's environment; having it on PYTHONPATH is not enough."
                )
        allowed = os.environ.get("VLLM_PLUGINS")
        if allowed is not None and "ssd" not in allowed.split(","):
            return (
                _FAIL,
                "VLLM_PLUGINS leaves it out. Add ssd,ssd_portable, or unset it.",
            )
        return _OK, f"vllm-ssd {version('vllm-ssd')}"

    def _platform(self) -> Finding:
        from vllm.platforms import current_platform

        from vllm_ssd_kernels.native import load

        if current_platform.is_cuda():
            count, name = (
                current_platform.device_count(),
                current_platform.get_device_name(),
            )
            return _OK, f"CUDA, {count} x {name}"
        if not current_platform.is_cpu():
            return _FAIL, (
                "vLLM found neither CUDA nor a CPU. Check the GPU's driver, or "
                f"set {portable.SWITCH}=1 and let VLLM_PLUGINS include ssd_portable."
            )
        if not load("int8_linear", 4, 3):
            return _WARN, "CPU. The drafter is slower without g++ and AVX2."
        return _OK, f"CPU ({type(current_platform).__name__})"

    def _internals(self) -> Finding:
        from vllm.platforms import current_platform

        # Each module checks what it relies on as it is imported.
        modules = ["compat.bare_model", "portable.pytorch", "compat.server"]
        modules += ["compat.host", "compat.worker", "compat.delta_net"]
        modules += ["worker.config", "worker.scheduler", "worker.model", "worker.head"]
        if current_platform.is_cpu():
            modules += ["portable.worker", "portable.attention"]
        for module in modules:
            import_module(f"vllm_ssd.{module}")
        return _OK, "This vLLM has the names and signatures that the plugin relies on."

    def _engine_args(self) -> "EngineArgs":
        """Flags replace what the file says."""
        from vllm.engine.arg_utils import EngineArgs

        from vllm_ssd.compat.serve_config import read_engine_args

        args = self._args
        if not args.config:
            spec = {"method": METHOD} | self._spec
            return EngineArgs(args.model, speculative_config=spec, **args.engine_args)
        saved = read_engine_args(args.config, args.model)
        spec = (saved.speculative_config or {"method": METHOD}) | self._spec
        _check_method({"method": None} | spec)
        return replace(saved, speculative_config=spec, **args.engine_args)

    def _pair(self) -> Finding:
        from vllm_ssd.config import checks, heads
        from vllm_ssd.measure.size import flops

        self._config = config = self._engine_args().create_engine_config()
        checks.check_engine(config)
        target, draft = (
            config.model_config,
            config.speculative_config.draft_model_config,
        )
        if (spec := config.speculative_config).ssd_head:
            return _OK, f"It drafts from {heads.describe(spec)}."
        if not checks.has_tokenizers(target, draft):
            return (
                _WARN,
                "One model has no tokenizer, so their token ids were not compared.",
            )
        if draft.max_model_len < target.max_model_len:
            return _WARN, (
                f"The tokenizers agree, but drafts stop at {draft.max_model_len:,} "
                "tokens. If requests run longer, choose a draft that does too."
            )
        if flops(draft) >= flops(target):
            return _WARN, (
                "The draft is no smaller than the target, so it cannot keep ahead. "
                "Choose one of about a tenth of its size, or less."
            )
        return _OK, "The tokenizers agree, and the draft can be branched."

    def _shape(self) -> Finding:
        from vllm_ssd.compat.attention import expected_obstacle
        from vllm_ssd.config import chains

        config = self._config
        if not chains.wants_trees(config):
            return _OK, "The target verifies chains, as its options ask."
        is_forced = config.speculative_config.ssd_options.shape == "tree"
        if reason := chains.reason(config) or expected_obstacle(config):
            if is_forced:
                raise chains.refusal(reason)
            return _OK, f"The target verifies chains: SSD has no trees with {reason}."
        if is_forced:
            return _OK, "The target verifies trees."
        return _OK, "The target verifies trees, unless start-up finds them slower."

    def _place(self) -> Finding:
        import torch

        from vllm_ssd.config.placement import place
        from vllm_ssd.worker.host import describe_host

        config = self._config
        if config.speculative_config.ssd_head:
            return _OK, "Drafting runs in the target's workers."
        options = config.speculative_config.ssd_options
        device = torch.device(config.device_config.device_type, 0)
        self._placement = where = place(
            options.draft_device, describe_host(config, device)
        )
        if where.addresses:
            return _OK, f"The engine will call {where}. That was not tried."
        if where.shares_gpu or (device.type == "cpu" and not where.target_cores):
            return _WARN, (
                f"The drafter does not have {where} to itself, so nothing overlaps. "
                "Leave it a GPU or a core, or use the method draft_model."
            )
        return _OK, f"The drafter runs on {where}."

    def _memory(self) -> Finding:
        import psutil

        from vllm_ssd.compat.host import gpu_memory
        from vllm_ssd.measure.size import least_bytes

        config, needs = (
            self._config,
            dict[int | None, float](),
        )  # By GPU; None is the host.
        target, ranks = (
            least_bytes(config.model_config),
            config.parallel_config.world_size,
        )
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
                return _FAIL, (
                    f"{reports[-1]} Free some, spread the target over more devices, or "
                    "choose smaller or quantised models."
                )
        return _OK, " ".join(reports)
