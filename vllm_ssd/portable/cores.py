"""Moves this process from one set of cores to another, between two passes."""

import ctypes
import os
from contextlib import suppress

import torch

Cores = tuple[set[int], int]  # And the number of threads to compute with.
_PROCESS, _SOFT_PAUSE = ctypes.CDLL(None), 1


def current_cores() -> Cores:
    return os.sched_getaffinity(0), torch.get_num_threads()


def _end_idle_threads() -> None:
    """OpenMP's would spin for milliseconds, on cores that another process now needs."""
    with suppress(AttributeError):  # A build of PyTorch may have no OpenMP.
        _PROCESS.omp_pause_resource_all(_SOFT_PAUSE)


class CoreSwitch:
    def __init__(self) -> None:
        self.current = current_cores()

    def use(self, setting: Cores) -> None:
        if setting != self.current:
            if setting[1] < self.current[1]:
                _end_idle_threads()
            cores, threads = self.current = setting
            for thread in os.listdir("/proc/self/task"):
                with suppress(ProcessLookupError):
                    os.sched_setaffinity(int(thread), cores)
            torch._C.set_num_threads(threads)  # vLLM's CPU worker disables the alias.
