"""Compares `plan`'s projections and the server's own estimate with what `bench` finds.

Stock is raced with each config that `plan` found best at some load or setting.
"""

import json
import math
import tempfile
from pathlib import Path

import harness

from vllm_ssd.measure import results, saved
from vllm_ssd.measure.ratios import Judge
from vllm_ssd.measure.results import DECODING

_LOADS = ["--concurrency", "1", "4"]
_SMALL_CACHE = ["--engine-args", json.dumps({"kv_cache_memory_bytes": 1 << 29})]


def compare(plan: dict, bench: saved.Results) -> None:
    print("| Requests | Hardware | Over stock: plan | Measured | Off by ", end="")
    print("| Over plain: estimate | Measured | Off by |")
    for case, runs in results.cases(bench.runs):
        rows = plan["settings"][case.hardware]
        (row,) = (row for row in rows if row["concurrency"] == case.concurrency)
        speeds = row["tokens_per_second"]
        stock, plain = Judge(runs, bench.runs).ratios(DECODING)
        forecasts = (
            speeds["ssd"] / speeds["stock"],
            plain.run.median("estimated_speedup") or math.nan,
        )
        cells = [
            f"{forecast:.2f}x | {found.speed:.2f}x | {forecast / found.speed - 1:+.0%}"
            for forecast, found in zip(forecasts, (stock, plain), strict=True)
        ]
        print(f"| {case.concurrency} | {case.hardware} | {' | '.join(cells)} |")


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--keep", type=Path, help="a folder for the two JSON files")
    parser.add_argument("--together", default="3")
    args = parser.parse_args()
    folder = args.keep or Path(tempfile.mkdtemp())
    planned, measured = folder / "plan.json", folder / "bench.json"
    if not planned.exists():
        harness.run("plan", args, *_LOADS, "--json", str(planned))
    plan = json.loads(planned.read_text())
    rows = (row for rows in plan["settings"].values() for row in rows)
    flags = ["--methods", "plain", "ssd", "--repeats", "1", "--together", args.together]
    for config in dict.fromkeys(json.dumps(row["stock"]) for row in rows):
        flags += ["--speculative-config", config]
    if not measured.exists():
        harness.run(
            "bench", args, *_LOADS, *_SMALL_CACHE, *flags, "--json", str(measured)
        )
    compare(plan, saved.load(measured))


if __name__ == "__main__":
    main()
