"""Turns a vLLM that has changed into an error that names the change."""

import dis
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial, wraps
from pkgutil import resolve_name
from types import ModuleType
from typing import Any, TypeVar

from vllm_ssd.compat.versions import HOW_TO_INSTALL, installed

Class = TypeVar("Class", bound=type)


class MissingFromVllm(RuntimeError):
    def __init__(self, name: str, found: str | None = None) -> None:
        fault = f"has changed to {found}" if found else "lacks"
        super().__init__(
            f"vllm-ssd relies on {name}, which this vLLM ({installed()}) {fault}. "
            f"{HOW_TO_INSTALL}"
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


def require_parameters(function: Any, names: str) -> None:
    """The function or Triton kernel has exactly these parameters, in this order."""
    while hasattr(function, "fn"):  # Triton wraps a kernel once or twice.
        function = function.fn
    if list(inspect.signature(function).parameters) != names.split():
        raise _other_signature(function, names.split())


def require_signature(theirs: Callable[..., Any], ours: Callable[..., Any]) -> None:
    """Our function can be called in the place of vLLM's, with the same meaning."""
    expected, found = inspect.signature(ours), inspect.signature(theirs)
    if not _can_stand_in(expected, found):
        raise _other_signature(theirs, [*expected.parameters])


def wrap(owner: Any) -> Callable[[Callable[..., Any]], None]:
    """Decorates a function that takes the place of the owner's own of that name. It is
    called with that original, and then with the call's arguments."""

    def replace(ours: Callable[..., Any]) -> None:
        require(owner, ours.__name__)
        original = getattr(owner, ours.__name__)
        require_signature(original, partial(ours, original))

        @wraps(original)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            return ours(original, *args, **kwargs)

        setattr(owner, ours.__name__, wrapped)

    return replace


def overrides(base: type) -> Callable[[Class], Class]:
    """Decorates a subclass of vLLM's class, or a mixin for it, to check its methods."""

    def check(cls: Class) -> Class:
        for name in vars(cls):
            theirs = getattr(base, name, None)
            if inspect.isfunction(theirs) or inspect.ismethod(theirs):
                require_signature(theirs, getattr(cls, name))
        return cls

    return check


def _can_stand_in(ours: inspect.Signature, theirs: inspect.Signature) -> bool:
    our_order, their_order = (
        [p.name for p in one.parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
        for one in (ours, theirs)
    )
    if any(a != b for a, b in zip(our_order, their_order, strict=False)):
        return False
    our_defaults, their_defaults = _defaults(ours), _defaults(theirs)
    for name, default in our_defaults.items():
        if default not in (inspect.Parameter.empty, their_defaults.get(name, default)):
            return False
    only_ours = our_defaults.keys() - their_defaults.keys()
    if len(our_defaults) < len(ours.parameters):
        # With *args or **kwargs it takes new parameters, and would take a renamed one.
        return not only_ours
    # It may have further parameters for another release, if they are optional.
    return their_defaults.keys() <= our_defaults.keys() and all(
        our_defaults[name] is not inspect.Parameter.empty for name in only_ours
    )


def _defaults(signature: inspect.Signature) -> dict[str, Any]:
    """For each parameter but *args and **kwargs."""
    return {
        name: one.default
        for name, one in signature.parameters.items()
        if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)
    }


def _other_signature(function: Any, expected: list[str]) -> MissingFromVllm:
    found = inspect.signature(function).parameters.values()
    bare = [str(one.replace(annotation=one.empty)) for one in found]
    name = f"{function.__module__}.{function.__qualname__}"
    return MissingFromVllm(f"{name}({', '.join(expected)})", f"({', '.join(bare)})")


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
