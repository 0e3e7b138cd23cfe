"""Runs the rig on one checkout. Each line of its input asks for some rounds."""

import json
import os
import sys
import tempfile
from importlib import import_module

import torch

from benchmarks.host_work.rig import Rig

_LEAD_IN = 20


def main(parts_name: str, checkout: str) -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # vLLM logs to the standard output.
    sys.path[:0] = checkout, f"{checkout}/kernels"
    torch.set_num_threads(1)
    parts = import_module(f"benchmarks.host_work.{parts_name}")
    with tempfile.TemporaryDirectory() as folder, torch.inference_mode():
        for line in sys.stdin:
            count, arguments = json.loads(line)
            rig = Rig(parts, folder, **arguments)
            for _ in range(_LEAD_IN):
                rig.round()
            rounds = [rig.round() for _ in range(count)]
            print(json.dumps(rounds), file=replies, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
