"""What trees, overlap and matches are each worth. Further flags are passed on."""

from itertools import product

import harness
from harness import ssd

_FLAGS = "--repeats 1 --together 3"


def main() -> int:
    args, flags = harness.parser(__doc__).parse_known_args()
    contenders = [
        flag
        for staged, overlap, shape in product(
            (True, False), ("auto", False), ("tree", "chain")
        )
        for flag in ssd(shape=shape, overlap=overlap, staged=staged)
    ]
    return harness.run("bench", args, "--methods", *contenders, *_FLAGS.split(), *flags)


if __name__ == "__main__":
    raise SystemExit(main())
