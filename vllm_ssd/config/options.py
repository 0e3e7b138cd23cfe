"""The `speculator_options` of "ssd", validated. See docs/options.md."""

import json
import re
from collections.abc import Mapping
from dataclasses import Field, dataclass, field, fields
from typing import Annotated, Any, Literal, Self

import msgspec
from msgspec import Meta

METHOD = "ssd"
AUTO_BUDGET, MAX_BUDGET = 32, 256
KEY, KEY_FILE = "VLLM_SSD_KEY", "VLLM_SSD_KEY_FILE"  # For a shared drafter.
HEAD_OPTIONS = ("head", "depth")
NO_HEAD = "suffix"  # As a `head`, vLLM's name for matches alone.
HEADS = ("eagle", "eagle3", "mtp", "dflash", "dspark", "dfly", NO_HEAD)
_MAX_TOP_K = 1_000_000
_MAX_TIMEOUT_MS = 3_600_000
_CORES = r"\d{1,4}(-\d{1,4})?"
ADDRESS = r"tcp://([A-Za-z0-9][A-Za-z0-9_.-]{0,252}|\[[0-9A-Fa-f:.]+\]):[0-9]{1,5}"
_DEVICES = rf"cuda:\d+|cpu(:{_CORES}(,{_CORES})*)?|{ADDRESS}(, *{ADDRESS}){{0,63}}"
_DEVICE = Annotated[str, Meta(pattern=rf"^({_DEVICES})\Z")]
_FRACTION = Annotated[float, Meta(ge=0, le=1)]


def _option(default: Any, allows: str, kind: Any) -> Any:
    """`kind` is the type of its values, other than a default of "auto"."""
    return field(default=default, metadata={"allows": allows, "kind": kind})


def _choice(*values: str) -> Any:
    """An option whose default is its first value."""
    return _option(values[0], " or ".join(map(repr, values)), Literal[values])


def _convert(option: Field, value: Any) -> Any:
    """Numbers and switches may come as text, as from a template or a variable."""
    if value == option.default == "auto":
        return value
    if option.name == "draft_device" and isinstance(value, list):
        value = ",".join(map(str, value))
    try:
        converted = msgspec.convert(value, option.metadata["kind"], strict=False)
        has_cores = str(converted).startswith("cpu:")
        ranges = re.findall(r"(\d+)-(\d+)", converted) if has_cores else []
        if all(int(first) <= int(last) for first, last in ranges):
            return converted
    except msgspec.ValidationError:
        pass
    raise ValueError(
        f"speculator_options[{option.name!r}] must be {option.metadata['allows']}, "
        f"not {value!r}."
    )


@dataclass(frozen=True)
class Options:
    draft_device: str = _option(
        "auto",
        "'auto', 'cuda:N', 'cpu', cores such as 'cpu:2-3', or up to 64 drafters' "
        "addresses such as 'tcp://127.0.0.1:7700'",
        _DEVICE,
    )
    budget: int | Literal["auto"] = _option(
        "auto",
        f"'auto' or an integer from 1 to {MAX_BUDGET}",
        Annotated[int, Meta(ge=1, le=MAX_BUDGET)],
    )
    fan_out: str = _choice("best_first", "geometric", "uniform")
    shape: str = _choice("auto", "tree", "chain")
    verify: str = _choice("coupled", "ratio")
    fallback: str = _choice("auto", "wait", "ngram", "skip")
    timeout_ms: float | Literal["auto"] = _option(
        "auto",
        f"'auto' or a number above 0 and up to {_MAX_TIMEOUT_MS}",
        Annotated[float, Meta(gt=0, le=_MAX_TIMEOUT_MS)],
    )
    saguaro_c: float = _option(1.0, "a number from 0 to 1", _FRACTION)
    draft_threshold: float | Literal["auto"] = _option(
        "auto", "'auto' or a number from 0 to 1", _FRACTION
    )
    staged: bool = _option(True, "true or false", bool)
    share_answers: bool = _option(False, "true or false", bool)
    overlap: bool | Literal["auto"] = _option("auto", "'auto', true or false", bool)
    borrow_cores: bool = _option(True, "true or false", bool)
    accept_top_k: int = _option(
        1,
        f"an integer from 1 to {_MAX_TOP_K}",
        Annotated[int, Meta(ge=1, le=_MAX_TOP_K)],
    )
    head: str = _choice("auto", *HEADS)
    depth: int | Literal["auto"] = _option(
        "auto", "'auto' or an integer above 0", Annotated[int, Meta(ge=1)]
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
    def addresses(self) -> tuple[str, ...]:
        """Those of the drafters that `draft_device` names, if it names any."""
        parts = dict.fromkeys(part.strip() for part in self.draft_device.split(","))
        return tuple(part for part in parts if part.startswith("tcp://"))

    @property
    def most_nodes(self) -> int:
        """Of one request, in a pass."""
        return AUTO_BUDGET if self.budget == "auto" else self.budget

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
    def has_papers_rule(self) -> bool:
        return self.fallback != "auto" or self.verify == "ratio"

    @property
    def uses_matches(self) -> bool:
        """Relaxed acceptance would take a match at its word, and so feed repetition."""
        return self.staged and self.accept_top_k == 1

    def overlaps(self, share: float) -> bool:
        """Whether the drafter reads nodes during a verification, if that would lose
        this share of each pass's time."""
        return not share if self.overlap == "auto" else self.overlap

    @classmethod
    def parse(cls, given: Mapping[str, Any] | None) -> Self:
        known, values = {option.name: option for option in fields(cls)}, {}
        for key, value in (given or {}).items():
            if key not in known:
                raise ValueError(
                    f"speculator_options has no key {key!r}. "
                    f"Its keys are: {', '.join(known)}."
                )
            values[key] = _convert(known[key], value)
        return cls(**values)


def refuse_stray_options(config: Mapping[str, Any]) -> None:
    """`config` is a whole speculative config, as the user gave it."""
    if config.get("method") != METHOD:
        return
    for key, value in config.items():
        if (name := key.replace("-", "_")) in {one.name for one in fields(Options)}:
            raise ValueError(
                f'{key!r} is an option of "ssd", and belongs one level down: '
                f'"speculator_options": {json.dumps({name: value}, default=repr)}.'
            )
