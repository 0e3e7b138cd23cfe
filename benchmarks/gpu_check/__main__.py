"""Tests and times the GPU path, and writes one JSON file. It downloads nothing.

Each stage is a process with a time limit, so a stage that fails or hangs costs only
itself. With no GPU the same stages run on small shapes, which checks the code and
says nothing about speed.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

_ROOT = Path(__file__).parents[2]
_KERNEL_TESTS = [
    f"tests/kernels/test_{name}.py" for name in ("triton", "merge_drafts", "delta_net")
]
_TESTS = "-m", "pytest", "-q", "-k", "not compiles", *_KERNEL_TESTS
# Seconds for each stage. Serving comes first, since that is what users run.
_LIMITS = {"serve": 420, "head": 420, "tests": 180, "kernels": 45}
_LIMITS |= {"todays_kernels": 90, "round": 100, "look_up": 30}
_LIMITS["engine"] = 510  # With the defaults, it captures graphs for a whole batch.


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, default=Path("gpu-check.json"))
    parser.add_argument("--stages", nargs="+", choices=_LIMITS, default=list(_LIMITS))
    parser.add_argument(
        "--patience", type=float, default=1, help="multiplies the limits"
    )
    args = parser.parse_args()
    report = {}
    for stage in args.stages:
        report[stage] = result = _run(stage, _LIMITS[stage] * args.patience)
        print(stage, json.dumps(result, indent=2), flush=True)
        args.json.write_text(json.dumps({"version": 1, "stages": report}, indent=2))
    return int(not all(result["passed"] for result in report.values()))


def _run(stage: str, limit: float) -> dict[str, Any]:
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        log, figures = Path(folder, "log"), Path(folder, "figures")
        figures.touch()
        module = ("-m", f"{__package__}.stages", stage, str(figures))
        with log.open("w") as output:
            process = subprocess.Popen(
                [sys.executable, *(_TESTS if stage == "tests" else module)],
                cwd=_ROOT,
                env=os.environ | {"HF_HUB_OFFLINE": "1", "TMPDIR": folder},
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        try:
            code: int | str = process.wait(limit)
        except subprocess.TimeoutExpired:
            code = f"over its limit of {limit:.0f} s"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        result: dict[str, Any] = {"passed": code == 0}
        result["seconds"] = round(time.monotonic() - began)
        for line in figures.read_text().splitlines():
            result |= json.loads(line)
        if code != 0 or stage == "tests":
            tail = log.read_text(errors="replace").splitlines()[-30 if code else -1 :]
            result |= {"exit": code, "log": tail}
    return result


if __name__ == "__main__":
    sys.exit(main())
