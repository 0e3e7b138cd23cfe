"""Moves this process from one set of cores to another, between two passes."""

import os
from contextlib import suppress

import torch

Cores = tuple[set[int], int]  # And the number of threads to compute with.


def current_cores() -> Cores:
    return os.sched_getaffinity(0), torch.get_num_threads()


class CoreSwitch:
    def __init__(self) -> None:
        self.current = current_cores()

    def use(self, setting: Cores) -> None:
        if setting != self.current:
            cores, threads = self.current = setting
            for thread in os.listdir("/proc/self/task"):
                with suppress(ProcessLookupError):
                    os.sched_setaffinity(int(thread), cores)
            torch._C.set_num_threads(threads)  # vLLM's CPU worker disables the alias.
