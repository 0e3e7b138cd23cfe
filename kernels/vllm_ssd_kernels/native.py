"""Builds this package's CPU kernels, which are C for AVX2 and AVX-512, when needed.

Each takes under a second. Without the instructions or a compiler, callers use PyTorch.
"""

import ctypes
import os
import subprocess
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path

import torch

_HAS = torch.cpu.get_capabilities().get
LANES = 16 if _HAS("avx512_bw") else 8 if _HAS("avx2") else 0  # Floats in a vector.
PANEL = 2 * LANES  # As in vectors.h.

_FLAGS = ("-x", "c", "-O3", "-march=native", "-fopenmp", "-shared", "-fPIC")


@cache
def has_amx() -> bool:
    """Linux lets a process use AMX only once it has asked, which this does."""
    return bool(_HAS("amx_bf16")) and torch.cpu._init_amx()


@cache
def load(name: str, pointers: int, integers: int) -> Callable[..., None] | None:
    """The function `name` of `name.c`, which takes pointers and then integers."""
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
    function.argtypes = [ctypes.c_void_p] * pointers + [ctypes.c_int] * integers

    def call(*args: object) -> None:
        if function(*args):
            raise MemoryError(name)

    return call
