"""What each option is worth, greedy and sampled. Further flags are passed on."""

import harness
from harness import ssd

# Each three take turns, so their speeds can be compared closely.
_FLAGS = "--temperature 0 1 --repeats 1 --together 3 --hardware equal"
# The paper's setting, in which one thing is changed at a time.
_PAPER = {"budget": 16, "fallback": "wait", "draft_threshold": 0, "staged": False}
_GEOMETRIC = _PAPER | {"fan_out": "geometric"}
_CONTENDERS = [
    *ssd(),
    *ssd(overlap=False),
    *ssd(staged=False),
    *ssd(fallback="wait"),
    *ssd(fallback="ngram"),
    *ssd(fallback="skip"),
    *ssd(_PAPER, k=4),
    *ssd(_GEOMETRIC, k=4),
    *ssd(_PAPER, k=4, fan_out="uniform"),
    *ssd(_GEOMETRIC, k=4, verify="ratio"),
    *ssd(_GEOMETRIC, k=4, verify="ratio", saguaro_c=0.5),
    *ssd(accept_top_k=3),
]


def main() -> int:
    args, flags = harness.parser(__doc__).parse_known_args()
    return harness.run(
        "bench", args, "--methods", *_CONTENDERS, *_FLAGS.split(), *flags
    )


if __name__ == "__main__":
    raise SystemExit(main())
