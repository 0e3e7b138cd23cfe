"""Turns a vLLM that has changed into an error that names what is missing."""

import dis
import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.metadata import version
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

SUPPORTED_VLLM = ">=0.35,<0.36"


class MissingFromVllm(RuntimeError):
    def __init__(self, name: str) -> None:
        super().__init__(
            f"vllm-ssd relies on {name}, which this vLLM ({version('vllm')}) lacks. "
            f"Install an unmodified release: uv pip install 'vllm{SUPPORTED_VLLM}'"
        )


@contextmanager
def vllm_imports() -> Iterator[None]:
    """For a block of imports from vLLM's internal modules."""
    try:
        yield
    except ImportError as error:
        if not (error.name or "").startswith("vllm."):
            raise
        raise MissingFromVllm(f"a name in {error.name} ({error.msg})") from error


def resolve(name: str) -> Any:
    """The object with this qualified name."""
    try:
        return resolve_name(":".join(name.rsplit(".", 1)))
    except (ImportError, AttributeError) as error:
        raise MissingFromVllm(name) from error


def require(owner: Any, *names: str) -> None:
    """A module or class has these attributes. A class may set them on its instances."""
    for name in names:
        if not (hasattr(owner, name) or name in _instance_attributes(owner)):
            module = f"{owner.__module__}." if isinstance(owner, type) else ""
            raise MissingFromVllm(f"{module}{owner.__name__}.{name}")


def require_in_source(module: ModuleType, *texts: str) -> None:
    """For names that exist only inside the module's functions."""
    source = inspect.getsource(module)
    for text in texts:
        if text not in source:
            raise MissingFromVllm(f"{text!r} in {module.__name__}")


@cache
def _instance_attributes(owner: Any) -> set[str]:
    """The fields that a class declares, and the attributes that its methods set."""
    names: set[str] = set()
    for cls in getattr(owner, "__mro__", ()):
        names.update(inspect.get_annotations(cls))
        for method in filter(inspect.isfunction, vars(cls).values()):
            if inspect.isfunction(function := inspect.unwrap(method)):
                steps = dis.get_instructions(function)
                names.update(one.argval for one in steps if one.opname == "STORE_ATTR")
    return names
