"""Prints the tables of docs/replay.md."""

import argparse
import json
import os
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from pathlib import Path

os.environ |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}

from benchmarks.harness import print_table
from benchmarks.replay.ablations import ABLATIONS, speed_without
from benchmarks.replay.cases import PROFILES, cases
from benchmarks.replay.fixed import BEST, search, speed_of_the_best
from benchmarks.replay.runs import play, recovery

# Tokens a second under the rule of 83f52b5, by profile and case.
_RELEASED = Path(__file__).with_name("released.json")


def _judge(profile_name: str, case_name: str) -> tuple[float, float, float | None]:
    """The speeds of the rule and of the best fixed setting, and the rule's recovery if
    the case has a change."""
    profile = PROFILES[profile_name]
    case = cases(profile)[case_name]
    run, changes = play(profile, case), case.before is not case.after
    speeds = run.speed(*case.stretch), speed_of_the_best(profile_name, case_name)
    return *speeds, recovery(profile, case, run) if changes else None


def _search(profile: str) -> dict[str, str]:
    return {name: str(search(profile, name)) for name in cases(PROFILES[profile])}


def _cell(*ratios: float | None) -> str:
    """Each is in bold if it misses its target."""
    pairs = zip(ratios, (0.95, 0.97, 0.9), strict=True)
    return " / ".join(
        f"{ratio:.2f}" if ratio >= least else f"**{ratio:.3f}**"
        for ratio, least in pairs
        if ratio is not None
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--search", action="store_true", help="find the best fixed settings again"
    )
    names = list(cases(PROFILES["own GPU"]))
    cells = list(product(PROFILES, names))
    with ProcessPoolExecutor() as pool:
        if parser.parse_args().search:
            found = dict(zip(PROFILES, pool.map(_search, PROFILES), strict=True))
            BEST.write_text(json.dumps(found, indent=1) + "\n")
        judged = dict(
            zip(cells, pool.map(_judge, *zip(*cells, strict=True)), strict=True)
        )
        ablated = list(pool.map(speed_without, ABLATIONS))
    released = json.loads(_RELEASED.read_text())

    rows = {name: {"Case": name} for name in names}
    for (profile, name), (speed, best, recovered) in judged.items():
        others = best, released[profile][name]
        rows[name][profile] = _cell(*(speed / other for other in others), recovered)
    print_table(list(rows.values()))
    print_table(
        [
            {
                "Without": name,
                "Profile": one.profile,
                "Case": one.case,
                "Speed": f"{speed / judged[one.profile, one.case][0]:.2f}",
            }
            for (name, one), speed in zip(ABLATIONS.items(), ablated, strict=True)
        ]
    )


if __name__ == "__main__":
    main()
