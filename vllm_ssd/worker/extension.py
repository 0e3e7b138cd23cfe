"""What SSD adds to vLLM's workers: two calls, and a part in their warm-up and sleep."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vllm.config import ParallelConfig

_JOINED = "SSDExtension+"


class SSDExtension:
    model_runner: Any

    def init_worker_extension(self) -> None:
        from vllm_ssd.compat.worker import hook_worker  # Only a worker needs this.

        hook_worker(self)
        if users := getattr(super(), "init_worker_extension", None):
            users()

    def ssd_stats(self) -> dict[str, Any] | None:
        """None on the ranks that own no drafter."""
        speculator = self.model_runner.speculator
        return speculator and speculator.source.stats()

    def ssd_load_draft(self, model: str) -> str | None:
        """Gives the error, if there is one. To raise it could stop the engine."""
        speculator = self.model_runner.speculator
        return speculator and speculator.source.load(model)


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
