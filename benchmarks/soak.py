"""Mixed traffic to a real `vllm serve` on loopback, while its drafter keeps failing.

Passes if no request fails, the tokens are plain vLLM's but for near-ties, memory stays
flat, and nothing is left once the server has gone.
"""

import argparse
import json
import os
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import harness
from serving import Server, serve, tie_gap

CONCURRENCY = (1, 8, 2, 16, 4)
SAMPLING: list[dict[str, Any]] = [
    {"temperature": 0},
    {"temperature": 1},
    {"temperature": 0.7, "top_p": 0.9},
    {"temperature": 1, "top_k": 20, "frequency_penalty": 0.5},
    {"temperature": 0, "stop": ["."], "logprobs": 2},
]
FLAGS = (
    *("--dtype=float32", "--enforce-eager", "--async-scheduling"),
    *("--max-model-len=512", "--max-num-seqs=16"),
)
LEAST_TOKENS = 24
NEAR_TIE = 1e-3
MAX_GROWTH = 0.05
RESTART_SECONDS = 300
HEALTHY_SECONDS = 61  # A drafter that has been up for a minute is restarted at once.


def soak(
    server: Server, requests: list[dict[str, Any]], faults: int
) -> tuple[list[list[int]], list[int]]:
    """Each phase has one fault in mid-traffic, and ends once the drafter is back."""
    answers, memory = [], []
    size = -(-len(requests) // faults)
    for phase in range(faults):
        if phase and phase % len(CONCURRENCY) == 0:
            # Or the back-off would grow until no drafter came back in mid-traffic.
            time.sleep(HEALTHY_SECONDS)
        drafter, number = server.drafter(), (signal.SIGKILL, signal.SIGSTOP)[phase % 2]
        indices = range(len(requests))[phase * size :][:size]
        with ThreadPoolExecutor(CONCURRENCY[phase % len(CONCURRENCY)]) as pool:
            futures = [
                pool.submit(server.complete, requests[i], disconnects(i))
                for i in indices
            ]
            futures[len(futures) // 3].result()
            drafter.send_signal(number)
            answers += [future.result() for future in futures]
        deadline = time.monotonic() + RESTART_SECONDS
        while server.metric("ssd_restarts_total") <= phase:
            assert time.monotonic() < deadline, "The drafter did not come back."
            time.sleep(0.5)
        memory.append(sum(p.memory_full_info().uss for p in server.family()))
        print(
            f"{number.name}: {len(answers)} requests, {memory[-1] / 2**20:.0f} MiB, "
            f"{server.metric('ssd_hits_total'):.0f} hits so far",
            flush=True,
        )
    return answers, memory


def disconnects(index: int) -> bool:
    return index % 11 == 10


def make_requests(args: argparse.Namespace) -> list[dict[str, Any]]:
    rng, prompts = random.Random(0), harness.mixed_set(args.prompts, args.each)
    return [
        {
            "prompt": rng.choice(prompts)[: rng.choice([40, 150, 600])],
            "max_tokens": rng.randint(LEAST_TOKENS, args.max_tokens),
            "min_tokens": LEAST_TOKENS,
            "seed": seed,
            **rng.choice(SAMPLING),
        }
        for seed in range(args.requests)
    ]


def main() -> None:
    parser = harness.parser(__doc__)
    parser.set_defaults(max_tokens=48, model="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--requests", type=int, default=500)
    parser.add_argument("--faults", type=int, default=10)
    parser.add_argument(
        "--options", type=json.loads, default={}, help="speculator_options, as JSON"
    )
    parser.add_argument("--log", type=Path, default=Path("soak.log"))
    args = parser.parse_args()
    requests, shared_before = make_requests(args), set(os.listdir("/dev/shm"))
    spec = {"method": "ssd", "model": args.draft, "speculator_options": args.options}
    with serve(
        args.model, args.log, *FLAGS, "--speculative-config", json.dumps(spec)
    ) as server:
        answers, memory = soak(server, requests, args.faults)
        assert server.metric("ssd_restarts_total") == args.faults
        assert server.metric("ssd_drafter_passes_total") > 0
        assert server.metric("ssd_accepted_tokens_total") > 0
    assert set(os.listdir("/dev/shm")) <= shared_before, (
        "Shared memory was left behind."
    )

    ties = 0
    with serve(args.model, args.log, *FLAGS, "--logprobs-mode=raw_logits") as plain:
        with ThreadPoolExecutor(16) as pool:
            expected = list(pool.map(plain.complete, requests))
        for index, (ours, theirs) in enumerate(zip(answers, expected, strict=True)):
            if ours != (theirs[: len(ours)] if disconnects(index) else theirs):
                gap = tie_gap(plain, requests[index], ours, theirs)
                print(
                    f"Request {index} differs where plain's scores are {gap:.1e} apart."
                )
                assert gap < NEAR_TIE
                ties += 1
    # By then every concurrency has been seen once.
    growth = memory[-1] / memory[: len(CONCURRENCY)][-1] - 1
    assert growth < MAX_GROWTH, f"Memory grew by {growth:.1%}."
    print(f"Passed: {len(answers)} requests, {ties} near-ties, memory {growth:+.1%}.")


if __name__ == "__main__":
    main()
