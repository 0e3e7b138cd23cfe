"""What SSD adds to vLLM's workers: two calls, and a part in their warm-up and sleep."""

from contextlib import AbstractContextManager, nullcontext
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vllm.config import ParallelConfig

_JOINED = "SSDExtension+"


class SSDExtension:
    # Only a worker needs `compat`, so these methods import it themselves.

    def init_worker_extension(self) -> None:
        from vllm_ssd.compat.sleep import pass_sleep_on
        from vllm_ssd.compat.warm_up import call_around_warm_up, limit_warm_up_steps

        call_around_warm_up(self)
        limit_warm_up_steps()
        pass_sleep_on(self)
        if users := getattr(super(), "init_worker_extension", None):
            users()

    def around_warm_up(self) -> AbstractContextManager[None]:
        from vllm_ssd.compat.runner import speculator_of

        speculator = speculator_of(self)
        return speculator.around_warm_up(self) if speculator else nullcontext()

    def ssd_stats(self) -> dict[str, Any] | None:
        """None on the ranks that own no drafter."""
        from vllm_ssd.compat.runner import speculator_of

        speculator = speculator_of(self)
        return speculator.stats() if speculator else None

    def ssd_load_draft(self, model: str) -> str | None:
        """Gives the error, if there is one. To raise it could stop the engine."""
        from vllm_ssd.compat.runner import speculator_of

        speculator = speculator_of(self)
        return speculator.load_draft(model) if speculator else None


def attach(parallel_config: "ParallelConfig") -> None:
    """vLLM takes one extension, by name. A user's own is carried inside our name."""
    theirs = parallel_config.worker_extension_cls
    if not theirs.startswith(__name__):
        name = _JOINED + theirs.replace(".", ":") if theirs else SSDExtension.__name__
        parallel_config.worker_extension_cls = f"{__name__}.{name}"


def __getattr__(name: str) -> type:
    if not name.startswith(_JOINED):
        raise AttributeError(name)
    theirs = resolve_name(name.removeprefix(_JOINED).replace(":", "."))
    return globals().setdefault(name, type(name, (SSDExtension, theirs), {}))
