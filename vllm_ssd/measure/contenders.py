"""The engines that `bench` races, and the hardware that each of them gets."""

import json
import math
import shlex
import sys
from typing import TYPE_CHECKING, Any, NamedTuple

from vllm_ssd.config.options import METHOD

if TYPE_CHECKING:
    from vllm_ssd.config.placement import Placement

EQUAL, OWN = "equal", "own"
HARDWARE = {EQUAL: "equal hardware", OWN: "the drafter on its own hardware"}
NO_CORPUS = "suffix_decoding_corpus_tokens"  # At 0, `suffix` keeps no earlier answers.
_PARALLEL = ("tensor", "pipeline", "data")


class Contender(NamedTuple):
    method: str
    label: str
    config: dict[str, Any] | None
    only_sampled: bool = False  # When greedy, it would repeat another.
    # One entry for each measurement, naming the settings in which it counts. So
    # (("equal", "own"),) is measured once, and (("equal",), ("own",)) twice.
    hardware: tuple[tuple[str, ...], ...] = ()
    is_head: bool = False  # Its method is ours, and it drafts in the target's worker.
    sweeps_to: int = 0  # The largest K to try it at, if nobody has chosen its K.

    @property
    def options(self) -> dict[str, Any] | None:
        """None unless its method is ours, and it has a drafter to place."""
        if self.config and self.config.get("method") == METHOD and not self.is_head:
            return self.config.get("speculator_options") or {}
        return None

    def with_options(self, **options: Any) -> "Contender":
        if self.config is None or self.options is None:
            return self
        merged = {"speculator_options": self.options | options}
        return self._replace(config=self.config | merged)


class Field(NamedTuple):
    contenders: list[Contender]
    # How a CPU is divided when the drafter has cores of its own. None on GPUs.
    split: "Placement | None"


class Head(NamedTuple):
    method: str  # vLLM's name for it, which is "suffix" for matches alone.
    depth: int
    is_a_block: bool = False


def to_paste(config: dict[str, Any]) -> str:
    return f"--speculative-config {shlex.quote(json.dumps(config))}"


def head_of(
    model: str, config: dict[str, Any], engine_args: dict[str, Any]
) -> Head | None:
    """What an `ssd` config drafts with, or None if that is a standalone model."""
    from vllm.config import ParallelConfig
    from vllm.engine.arg_utils import EngineArgs

    try:
        args = EngineArgs(model, **engine_args | {"speculative_config": dict(config)})
        target = args.create_model_config()
        spec = args.create_speculative_config(target, ParallelConfig())
    except Exception:
        if "model" not in config:
            raise
        return None  # The engines that this stops will report it, and the rest go on.
    if not spec.ssd_head:
        return None
    return Head(spec.method, spec.ssd_depth, spec.ssd_head.parallel_drafting)


def assign_hardware(
    contenders: list[Contender], wanted: list[str], engine_args: dict[str, Any]
) -> Field:
    """Our method gets an engine for each wanted setting that the machine can offer."""
    from vllm.platforms import current_platform

    from vllm_ssd.compat.host import cpu_quota
    from vllm_ssd.config.placement import Host, available_cores, place

    ours = [one for one in contenders if one.method == METHOD]
    if ours and all(one.is_head for one in ours):
        if EQUAL not in wanted:
            raise ValueError(
                f"A head has no hardware of its own. Use --hardware {EQUAL}."
            )
        wanted = [EQUAL]
    split, first_gpu = None, None
    if current_platform.is_cpu():
        split = place("auto", Host(available_cores(), cpu_quota=cpu_quota()))
        has_spare = bool(split.target_cores)
    else:
        gpus = engine_args.get("device_ids") or range(current_platform.device_count())
        ranks = math.prod(engine_args.get(f"{n}_parallel_size", 1) for n in _PARALLEL)
        has_spare, first_gpu = len(gpus) > ranks, f"cuda:{gpus[0]}"
    settings = [n for n in HARDWARE if n in wanted and (has_spare or n == EQUAL)]
    if OWN in wanted and not has_spare:
        reason = "There is no spare GPU or core to give the drafter as its own."
        if not settings:
            raise ValueError(f"{reason} Use --hardware {EQUAL}.")
        print(f"{reason} Only equal hardware is measured.", file=sys.stderr)

    # On GPUs only our drafter moves, so one measurement of the others serves both.
    shared = tuple((name,) for name in settings) if split else ((EQUAL, OWN),)
    field = []
    for one in contenders:
        if one.options is None:
            field.append(one._replace(hardware=shared))
        elif first_gpu:
            field += _on_gpus(one, settings, first_gpu, has_spare)
        else:
            own = one.with_options(borrow_cores=False, draft_device="auto")
            forms = {EQUAL: one, OWN: own}
            field += [forms[name]._replace(hardware=((name,),)) for name in settings]
    return Field(field, split)


def _on_gpus(
    ours: Contender, settings: list[str], first_gpu: str, has_spare: bool
) -> list[Contender]:
    """A drafter that the user has placed stays there, and is measured once.

    These settings are a plan. A run is filed by where its drafter really was.
    """
    if (ours.options or {}).get("draft_device", "auto") != "auto":
        return [ours._replace(hardware=((settings[0],),))]
    beside = ours.with_options(draft_device=first_gpu) if has_spare else ours
    forms = {EQUAL: beside, OWN: ours}
    return [forms[name]._replace(hardware=((name,),)) for name in settings]
