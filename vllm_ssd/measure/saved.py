"""The file that keeps a bench's results. See docs/bench.md."""

import json
import math
import os
import platform
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

import msgspec
import psutil

from vllm_ssd.config.options import METHOD
from vllm_ssd.measure.contenders import EQUAL, OWN
from vllm_ssd.measure.results import DECODING, Run

FORMAT = 2
MAX_FILE_BYTES = 64 << 20
_PACKAGES = ("vllm-ssd", "vllm", "torch", "triton", "transformers")


@dataclass
class Hardware:
    devices: list[str]
    cores: int
    memory_gib: int
    platform: str


@dataclass
class Results:
    """Runs of one pair of models on one kind of machine."""

    hardware: Hardware
    versions: dict[str, str]
    settings: dict[str, Any]
    runs: list[Run]

    @classmethod
    def of_this_machine(cls, settings: dict[str, Any], runs: list[Run]) -> "Results":
        hardware = Hardware(
            sorted({run.device for run in runs if run.device}),
            len(os.sched_getaffinity(0)),
            round(psutil.virtual_memory().total / 2**30),
            platform.platform(),
        )
        versions = {"python": platform.python_version()} | {
            name: one.version for name in _PACKAGES for one in distributions(name=name)
        }
        ended = [run for run in runs if run.repeats or run.error]
        return cls(hardware, versions, settings, ended)

    @property
    def title(self) -> str:
        draft = self.settings.get("draft") or "itself"
        models = f"{self.settings.get('model')} drafted by {draft}"
        count = max((run.devices for run in self.runs), default=0)
        devices = ", ".join(self.hardware.devices)
        return f"{models}\non {count} x {devices}" if devices else models

    def save(self, path: Path) -> None:
        """Replaces the file whole, so that an interruption leaves the last one."""
        now = datetime.now(UTC).isoformat(timespec="seconds")
        content = {"format": FORMAT, "saved": now} | asdict(self)
        partial = path.with_name(f".{path.name}.{os.getpid()}")
        partial.write_text(json.dumps(content, indent=1, default=str) + "\n")
        partial.replace(path)


def load(path: Path) -> Results:
    with path.open("rb") as file:
        text = file.read(MAX_FILE_BYTES + 1)
    if len(text) > MAX_FILE_BYTES:
        raise ValueError(f"{path} is over {MAX_FILE_BYTES >> 20} MiB.")
    try:
        content = json.loads(text)
        version = content.get("format") if isinstance(content, dict) else None
        if version not in (1, FORMAT):
            raise ValueError(f"its format is {version!r}, not 1 or {FORMAT}")
        results = msgspec.convert(content, Results)
        _check_figures(results.runs)
    except (ValueError, msgspec.ValidationError, RecursionError) as error:
        raise ValueError(
            f"{path} is not a result that this version of bench can read: {error}."
        ) from None
    if version == 1:
        for run in results.runs:
            _upgrade_from_1(run, results)
    return results


def merge(files: Iterable[Results]) -> list[Results]:
    """Files are joined only if their speeds can be compared."""
    merged: dict[str, tuple[Results, dict[str, Run]]] = {}
    for results in files:
        names = ("model", "draft", "max_tokens", "engine_args")
        key = _key(
            [results.settings.get(name) for name in names],
            results.hardware.devices,
            results.hardware.cores,
            results.versions,
        )
        _, runs = merged.setdefault(key, (results, {}))
        for run in results.runs:
            _add(runs, run)
    return [replace(first, runs=list(runs.values())) for first, runs in merged.values()]


def _add(runs: dict[str, Run], run: Run) -> None:
    load = run.prompts_digest or run.prompts, run.concurrency, run.temperature
    key = _key(run.label, run.speculative_config, run.hardware, load)
    if known := runs.get(key):
        # One file may be a later copy of another, whose repeats then count once.
        repeats = known.repeats + [r for r in run.repeats if r not in known.repeats]
        measured = run if run.repeats else known
        turns = known.turns + [turn for turn in run.turns if turn not in known.turns]
        error = known.error and run.error
        run = replace(measured, repeats=repeats, turns=turns, error=error)
    runs[key] = run


def _key(*parts: Any) -> str:
    return json.dumps(parts, sort_keys=True)


def _check_figures(runs: list[Run]) -> None:
    for run in runs:
        figures = *run.repeats, *map(vars, run.turns)
        for name, value in (item for one in figures for item in one.items()):
            if value is not None and not 0 <= value < math.inf:
                raise ValueError(f"{run.label} has {name} = {value}")


def _upgrade_from_1(run: Run, results: Results) -> None:
    """Format 1 has one setting, no name for its prompts, and no speed of decoding."""
    run.prompts = f"{results.settings.get('prompts')} prompts"
    if run.device and not run.device.endswith(" core"):
        where = [EQUAL if run.shares_gpu else OWN]
        run.hardware = where if run.method.startswith(METHOD) else [EQUAL, OWN]
    for figures in run.repeats:
        if run.concurrency == 1 and (milliseconds := figures.get("ms_per_token")):
            figures[DECODING.speed] = 1000 / milliseconds
