"""Builds this package's CPU kernels, which are C for AVX2 and AVX-512, when needed.

Each takes under a second. Without the instructions or a compiler, callers use PyTorch.
"""

import ctypes
import os
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path

import torch

_HAS = torch.cpu.get_capabilities().get
LANES = 16 if _HAS("avx512_bw") else 8 if _HAS("avx2") else 0  # Floats in a vector.
PANEL = 2 * LANES  # As in vectors.h.

_FLAGS = ("-x", "c", "-O3", "-march=native", "-fopenmp", "-shared", "-fPIC")

_Note = Callable[[Callable[[], int]], None]
_notes: list[_Note] = []
_threads = ctypes.c_int(1)


@cache
def has_amx() -> bool:
    """Linux lets a process use AMX only once it has asked, which this does."""
    return bool(_HAS("amx_bf16")) and torch.cpu._init_amx()


@cache
def load(name: str, pointers: int, integers: int) -> Callable[..., None] | None:
    """The function `name` of `name.c`, which takes pointers and then integers.

    Its last parameter, the number of threads, is given for the caller.
    """
    if not LANES:
        return None
    source = Path(__file__).with_name(f"{name}.c")
    with tempfile.TemporaryDirectory() as folder:
        built = str(Path(folder, f"{name}.so"))
        compiler = os.environ.get("CXX", "g++")
        macros = f"-DLANES={LANES}", f"-DAMX={has_amx():d}"
        command = [compiler, *_FLAGS, *macros, str(source), "-o", built]
        try:
            subprocess.run(command, check=True, capture_output=True)
            function = ctypes.CDLL(built)[name]
        except (OSError, subprocess.CalledProcessError):
            return None
    function.argtypes = [ctypes.c_void_p] * pointers + [ctypes.c_int] * (integers + 1)

    def call(*args: object) -> None:
        if function(*args, torch.get_num_threads()):
            raise MemoryError(name)
        for note in _notes:
            note(partial(function, *args, _threads))

    return call


@contextmanager
def noting_calls(note: _Note) -> Iterator[None]:
    """In this block, `note` gets each call as a function that makes it again."""
    _notes.append(note)
    try:
        yield
    finally:
        _notes.remove(note)


def follow_thread_count() -> None:
    """Noted calls will run on as many threads as PyTorch has now."""
    _threads.value = torch.get_num_threads()
