"""The `speculator_options` of "ssd", validated. See docs/options.md."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal, Self

METHOD = "ssd"
STREAM_WAIT = "VLLM_SSD_STREAM_WAIT"  # It is accepted, and has no effect.
MAX_BUDGET = 256
# Under "ratio", a draft token is drawn from the likeliest this many.
RATIO_SUPPORT = 64
_MAX_TOP_K = 1_000_000
_MAX_TIMEOUT_MS = 3_600_000
_CORES = r"\d{1,4}(-\d{1,4})?"
_DEVICE = re.compile(rf"auto|cuda:\d+|cpu(:{_CORES}(,{_CORES})*)?")


def _option(default: Any, allows: str, check: Callable[[Any], Any]) -> Any:
    return field(default=default, metadata={"allows": allows, "check": check})


def _choice(*values: str) -> Any:
    """An option whose default is its first value."""
    return _option(values[0], " or ".join(map(repr, values)), values.__contains__)


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


def _is_fraction(value: Any) -> bool:
    return _is_number(value) and 0 <= value <= 1


def _is_device(value: Any) -> bool:
    if not (isinstance(value, str) and _DEVICE.fullmatch(value)):
        return False
    return all(int(a) <= int(b) for a, b in re.findall(r"(\d+)-(\d+)", value))


@dataclass(frozen=True)
class Options:
    draft_device: str = _option(
        "auto", "'auto', 'cuda:N', 'cpu' or cores such as 'cpu:2-3'", _is_device
    )
    budget: int | Literal["auto"] = _option(
        "auto",
        f"'auto' or an integer from 1 to {MAX_BUDGET}",
        lambda v: v == "auto" or (type(v) is int and 1 <= v <= MAX_BUDGET),
    )
    fan_out: str = _choice("best_first", "geometric", "uniform")
    shape: str = _choice("auto", "tree", "chain")
    verify: str = _choice("coupled", "ratio")
    fallback: str = _choice("auto", "wait", "ngram", "skip")
    timeout_ms: float | Literal["auto"] = _option(
        "auto",
        f"'auto' or a number above 0 and up to {_MAX_TIMEOUT_MS}",
        lambda v: v == "auto" or (_is_number(v) and 0 < v <= _MAX_TIMEOUT_MS),
    )
    saguaro_c: float = _option(1.0, "a number from 0 to 1", _is_fraction)
    draft_threshold: float | Literal["auto"] = _option(
        "auto",
        "'auto' or a number from 0 to 1",
        lambda v: v == "auto" or _is_fraction(v),
    )
    staged: bool = _option(True, "true or false", lambda v: type(v) is bool)
    overlap: bool | Literal["auto"] = _option(
        "auto", "'auto', true or false", lambda v: v == "auto" or type(v) is bool
    )
    borrow_cores: bool = _option(True, "true or false", lambda v: type(v) is bool)
    accept_top_k: int = _option(
        1,
        f"an integer from 1 to {_MAX_TOP_K}",
        lambda v: type(v) is int and 1 <= v <= _MAX_TOP_K,
    )

    def __post_init__(self) -> None:
        if self.saguaro_c < 1 and self.verify != "ratio":
            raise ValueError(
                "speculator_options['saguaro_c'] needs 'verify': 'ratio': it steers "
                "the ratio test's residual, and coupled verification has none."
            )
        if self.accept_top_k > 1 and self.verify == "ratio":
            raise ValueError(
                "speculator_options['accept_top_k'] needs 'verify': 'coupled': it is a "
                "rule for accepting tokens, and so is the ratio test."
            )
        if self.accept_top_k > 1 and self.fallback == "ngram":
            raise ValueError(
                "speculator_options['accept_top_k'] needs another 'fallback': it would "
                "accept an n-gram's copies of earlier text, and so make it repeat."
            )
        if self.overlap is False and self.fallback != "auto":
            raise ValueError(
                "speculator_options['overlap'] can be false only with 'fallback': "
                f"'auto': {self.fallback!r} is for a drafter that works ahead."
            )
        if self.shape == "tree" and self.needs_chains:
            raise ValueError(
                f"speculator_options['shape'] cannot be 'tree' with {self.needs_chains}"
                ", which is a method for chains. Use 'auto' or 'chain'."
            )

    @property
    def needs_chains(self) -> str | None:
        """The option that rules trees out, if one does."""
        names = ["verify", "accept_top_k", "fan_out"]
        # A fixed fallback measures nothing, so "auto" cannot tell that trees pay.
        names += ["fallback"] * (self.shape == "auto")
        for name in names:
            if (value := getattr(self, name)) != getattr(Options, name):
                return f"{name!r}: {value!r}"
        return None

    @property
    def uses_matches(self) -> bool:
        """Relaxed acceptance would take a match at its word, and so feed repetition."""
        return self.staged and self.accept_top_k == 1

    @classmethod
    def parse(cls, given: Mapping[str, Any] | None) -> Self:
        known = {option.name: option.metadata for option in fields(cls)}
        for key, value in (given or {}).items():
            if key not in known:
                raise ValueError(
                    f"speculator_options has no key {key!r}. "
                    f"Its keys are: {', '.join(known)}."
                )
            if not known[key]["check"](value):
                raise ValueError(
                    f"speculator_options[{key!r}] must be {known[key]['allows']}, "
                    f"not {value!r}."
                )
        return cls(**(given or {}))
