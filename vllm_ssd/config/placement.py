"""Where the drafter runs, and what that leaves for the target."""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache

from vllm_ssd.config.options import Options

# On a CPU the drafter gets one core in this many.
_CORES_PER_DRAFTER_CORE = 4


@dataclass(frozen=True)
class Host:
    """The devices of one machine, as one data-parallel replica on it sees them."""

    cores: Sequence[int]
    gpus: int = 0  # Visible ones.
    target_gpus: Sequence[int] = ()  # Of every replica; empty for a CPU target.
    spare_gpus: Sequence[int] = ()
    own_gpu: int = 0  # Of the rank that owns the drafter.
    replica: int = 0
    replicas: int = 1
    are_siblings: bool = False  # One command started the replicas, so they can meet.
    cpu_quota: float = math.inf  # A container's, in cores.
    is_busy: Callable[[int], bool] = lambda gpu: False  # Another program uses that GPU.


@dataclass(frozen=True)
class Placement:
    gpu: int | None = None  # A visible index.
    shares_gpu: bool = False
    cores: tuple[int, ...] = ()
    target_cores: tuple[int, ...] = ()  # Empty if the target is to be left as it is.
    # Under a CPU quota there are fewer threads than cores. The cores stay many, so that
    # the containers of one host do not all crowd onto the same few.
    threads: int = 1
    target_threads: int = 0
    addresses: tuple[str, ...] = ()  # Of drafters that run on their own.
    # Where replicas share a drafter: the one that starts it, and in that one's
    # placement, how many others there are.
    host_replica: int | None = None
    guests: int = 0

    @property
    def is_shared(self) -> bool:
        return bool(self.addresses) or self.host_replica is not None

    @property
    def is_guest(self) -> bool:
        return self.is_shared and not self.guests

    def borrows(self, options: Options) -> bool:
        return options.borrow_cores and not self.is_shared

    def __str__(self) -> str:
        if self.addresses:
            return ",".join(self.addresses)
        if self.gpu is not None:
            return f"cuda:{self.gpu}"
        return "cpu:" + ",".join(map(str, self.cores))


def place(draft_device: str, host: Host) -> Placement:
    kind, _, index = draft_device.partition(":")
    if kind == "tcp":
        return Placement(addresses=Options(draft_device).addresses)
    if kind == "cuda" or (kind == "auto" and host.target_gpus):
        return _on_gpu(int(index) if index else None, host)
    placement = _on_cores(_parse_cores(index) if index else None, host)
    return _among(1, placement, host) if index else placement


@cache  # Before an earlier engine in this process pinned it.
def available_cores() -> list[int]:
    """vLLM's CPU build pins a worker as it starts, but not the process above it."""
    pinned = {"GOMP_CPU_AFFINITY", "KMP_AFFINITY", "OMP_PLACES"} & set(os.environ)
    return sorted(os.sched_getaffinity(os.getppid() if pinned else 0))


def _on_gpu(asked: int | None, host: Host) -> Placement:
    if asked is not None and (asked >= host.gpus or not host.target_gpus):
        raise ValueError(
            f"speculator_options['draft_device'] is 'cuda:{asked}', but this engine "
            f"sees {host.gpus} GPU(s). Use 'auto', 'cpu' or a visible GPU's index."
        )
    if asked is not None:
        taken = asked in host.target_gpus or host.is_busy(asked)
        # A guest would not wait for a drafter that loads beside its own target.
        if taken or (host.replicas > 1 and not host.are_siblings):
            return Placement(asked, shares_gpu=True)
        return _among(1, Placement(asked), host)
    if host.are_siblings:
        if free := [gpu for gpu in host.spare_gpus if not host.is_busy(gpu)]:
            return _among(len(free), Placement(free[host.replica % len(free)]), host)
    else:
        # Replicas start at once, so each looks only among GPUs that no other does.
        for gpu in host.spare_gpus[host.replica :: host.replicas]:
            if not host.is_busy(gpu):
                return Placement(gpu)
    return Placement(host.own_gpu, shares_gpu=True)


def _among(devices: int, placement: Placement, host: Host) -> Placement:
    """The replicas are dealt out to the devices, and each device has one drafter."""
    first, *others = range(host.replica % devices, host.replicas, devices)
    if not (host.are_siblings and others):
        return placement
    guests = len(others) * (first == host.replica)
    return replace(placement, host_replica=first, guests=guests)


def _on_cores(asked: list[int] | None, host: Host) -> Placement:
    each = len(host.cores) // host.replicas
    share = host.cores[host.replica * each :][:each] if each else host.cores
    if asked and not set(asked) <= set(host.cores):
        raise ValueError(
            f"speculator_options['draft_device'] names cores {asked}, but this "
            f"process may use only {list(host.cores)}."
        )
    # Beside a GPU target the cores are idle, but for vLLM's own processes.
    divisor = 2 if host.target_gpus else _CORES_PER_DRAFTER_CORE
    cores = asked or share[-max(1, len(share) // divisor) :]
    rest = () if host.target_gpus else tuple(c for c in share if c not in cores)
    quota = host.cpu_quota / host.replicas
    threads = max(1, int(len(cores) * min(1, quota / len(share))))
    target_threads = max(0, int(min(len(rest), quota - threads)))
    return Placement(
        cores=tuple(cores),
        target_cores=rest if target_threads else (),
        threads=threads,
        target_threads=target_threads,
    )


def _parse_cores(text: str) -> list[int]:
    spans = [[int(n) for n in part.split("-")] for part in text.split(",")]
    return sorted({core for span in spans for core in range(span[0], span[-1] + 1)})
