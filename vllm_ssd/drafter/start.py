"""Loads the draft, and puts a drafter together from the parts that it needs."""

from collections.abc import Iterator
from contextlib import contextmanager

from vllm_ssd.config.options import Options
from vllm_ssd.drafter import clients
from vllm_ssd.drafter.loop import Drafter
from vllm_ssd.link.channel import Listener
from vllm_ssd.link.messages import Load, Ready
from vllm_ssd.tree.grower import Grower, Limits, rehearse


@contextmanager
def started(
    load: Load, listener: Listener, owner: bytes | None
) -> Iterator[tuple[Drafter, Ready]]:
    """The drafter must run inside the block, which is in inference mode."""
    import torch

    from vllm_ssd.drafter.model.engine import DraftEngine

    engine = DraftEngine(load)
    rehearse()
    clients.rehearse()
    with torch.inference_mode():
        model = model_class(load.options)(load, engine)
        slowest_pass = model.warm_up()
        ready = Ready(model.describe(), slowest_pass, model.max_tokens)
        parts = load, model, make_grower(model.limits, load.options), listener
        if not load.guests:
            yield Drafter(*parts), ready
            return
        from vllm_ssd.fleet.admission import Admission
        from vllm_ssd.fleet.drafter import SharedDrafter

        drafter = SharedDrafter(*parts)
        drafter.admission = Admission(
            load, ready, model.limits.max_len, listener, owner
        )
        yield drafter, ready


def model_class(options: Options) -> type:
    if options.verify == "ratio":
        from vllm_ssd.paper.ratio_draws import RatioModel

        return RatioModel
    from vllm_ssd.drafter.model.model import DraftModel

    return DraftModel


def make_grower(limits: Limits, options: Options) -> Grower:
    if options.verify == "ratio" or options.fan_out != "best_first":
        from vllm_ssd.paper.grower import PaperGrower

        return PaperGrower(limits, options)
    return Grower(limits, options.uses_matches)
