"""One case of the table in docs/benchmarks.md. Further flags are passed on."""

import json
from typing import Any

import harness
from harness import ssd
from serving import free_port


def stock(method: str, k: int, **config: Any) -> list[str]:
    config |= {"method": method, "num_speculative_tokens": k}
    return ["--speculative-config", json.dumps(config)]


def engines(**args: Any) -> list[str]:
    """Three engines with the default cache would not fit in 24 GB."""
    return ["--engine-args", json.dumps({"kv_cache_memory_bytes": 1 << 30} | args)]


_EQUAL, _PLAIN = ["--hardware", "equal"], ["--methods", "plain"]
_RANDOM_DRAFT = {"method": "ssd", "draft_load_config": {"load_format": "dummy"}}
# Stock's K suits the CPU that the table names for the case.
CASES = {
    "greedy": [*stock("draft_model", 5), *ssd()],
    "sampled": [
        *stock("draft_model", 4, draft_sample_method="probabilistic"),
        *(*ssd(), "--temperature", "1"),
    ],
    "edits": [*stock("draft_model", 5), *stock("suffix", 5), *ssd(), *_EQUAL],
    "two": [*stock("draft_model", 2), *ssd(), *_EQUAL, "--concurrency", "2"],
    "many": [
        *(*_PLAIN, *stock("draft_model", 1), *ssd(), *_EQUAL, *engines()),
        *("--concurrency", "4", "16"),
    ],
    "failing": [
        *(*stock("suffix", 3), *_EQUAL),
        *("--speculative-config", json.dumps(_RANDOM_DRAFT)),
        *ssd(draft_device=f"tcp://127.0.0.1:{free_port()}"),
    ],
    "first-token": [*_PLAIN, *ssd(), *_EQUAL],
    # The prompts of a set begin alike, so the cache spares all but one long prefill.
    "context": [
        *(*stock("draft_model", 4), *ssd(), *_EQUAL),
        *engines(enable_prefix_caching=True),
    ],
    # These three need `--model` and `--draft` to name an EAGLE-3 head and its target.
    "head": [
        *(flag for k in (1, 2, 3) for flag in stock("eagle3", k)),
        *(*stock("suffix", 5), *stock("suffix", 15)),
        *(*ssd(), *engines(), "--together", "6"),
    ],
    "head-sampled": [
        *stock("eagle3", 1, draft_sample_method="probabilistic"),
        *stock("eagle3", 2, draft_sample_method="probabilistic"),
        *(*ssd(), *engines(), "--temperature", "1"),
    ],
    "head-many": [
        *(*_PLAIN, *stock("eagle3", 1), *ssd(), *engines(), "--concurrency", "16"),
    ],
}
_SETS = {"edits": ["edits"], "context": ["400", "4096"], "head": ["mixed", "edits"]}


def main() -> int:
    parser = harness.parser(__doc__)
    parser.add_argument("case", choices=CASES)
    parser.set_defaults(sets=None)
    args, flags = parser.parse_known_args()
    args.sets = args.sets or _SETS.get(args.case, ["mixed"])
    shared = "--methods", "--repeats", "3", "--together", "3"
    return harness.run("bench", args, *shared, *CASES[args.case], *flags)


if __name__ == "__main__":
    raise SystemExit(main())
