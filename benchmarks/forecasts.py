"""Compares `plan`'s projections and the server's own estimate with what `bench` finds.

At each load and setting, `ssd` takes turns with plain decoding and with the stock
config that `plan` found best there.
"""

import argparse
import json
import math
import tempfile
from pathlib import Path
from typing import Any

import harness

from vllm_ssd.measure.ratios import Judge
from vllm_ssd.measure.results import DECODING

_SMALL_CACHE = "--engine-args", json.dumps({"kv_cache_memory_bytes": 1 << 29})


def compare(args: argparse.Namespace, hardware: str, row: dict) -> dict[str, Any]:
    """`row` is the plan's for one load."""
    load, speeds = row["concurrency"], row["tokens_per_second"]
    runs = harness.bench_once(
        *(args.keep / f"bench-{load}-{hardware}.json", args, [load]),
        *("--methods", "plain", "ssd", "--hardware", hardware, "--repeats", 1),
        *("--speculative-config", json.dumps(row["stock"]), *_SMALL_CACHE),
    )
    stock, plain = Judge(runs, runs).ratios(DECODING)
    estimate = plain.run.median("estimated_speedup") or math.nan
    return {
        "Requests": load,
        "Hardware": hardware,
        "Stock": stock.baseline.label,
        "Over stock: plan, measured": _cell(
            speeds["ssd"] / speeds["stock"], stock.speed
        ),
        "Over plain: estimate, measured": _cell(estimate, plain.speed),
    }


def _cell(forecast: float, measured: float) -> str:
    return f"{forecast:.2f}x, {measured:.2f}x ({forecast / measured - 1:+.0%})"


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--keep", type=Path, help="a folder for the JSON files")
    args = parser.parse_args()
    args.keep = args.keep or Path(tempfile.mkdtemp())
    planned = args.keep / "plan.json"
    if not planned.exists():
        harness.run("plan", args, "--concurrency", "1", "4", "--json", str(planned))
    settings = json.loads(planned.read_text())["settings"]
    harness.print_table(
        [compare(args, name, row) for name, rows in settings.items() for row in rows]
    )


if __name__ == "__main__":
    main()
