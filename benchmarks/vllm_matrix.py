"""Runs vLLM's own matrix of scheduling modes and sampling features against ssd.

The matrix is `test_with_eagle3_spec_decoding`, taken from an unpacked sdist of the
installed vLLM version. Only its models and its speculative method are changed, and what
would keep it from verifying trees.
"""

import argparse
import importlib
import inspect
import sys
from pathlib import Path
from typing import Any

import pytest

import vllm_ssd


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sdist", type=Path, help="the folder that holds its tests/")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tiny", type=Path, help="use tiny random models, made here")
    parser.add_argument("--shape", choices=("tree", "chain"), default="tree")
    args = parser.parse_args()
    if args.tiny:
        sys.path.append(str(Path(__file__).parents[1] / "tests"))
        tiny = importlib.import_module("support.models").TinyModels(args.tiny)
        args.model, args.draft = (
            tiny("qwen3", error, max_position_embeddings=4096) for error in (0, 0.005)
        )
    if (args.sdist / "vllm").exists():
        parser.error("unpack only tests/, or the sdist's vllm/ would hide the wheel")
    sys.path.insert(0, str(args.sdist))
    suite: Any = importlib.import_module("tests.v1.e2e.general.test_async_scheduling")
    run_tests = suite.run_tests

    def run_with_ssd(
        patch: Any, model: str, configs: list[tuple], params: list
    ) -> None:
        # The suite compares acceptance, which must not depend on the time things take.
        steady = {"fallback": "wait", "timeout_ms": 60_000, "shape": args.shape}
        ssd = {"method": "ssd", "model": args.draft, "speculator_options": steady}
        configs = [(*c[:3], c[3] and c[3] | ssd, *c[4:]) for c in configs]
        run_tests(patch, args.model, configs, params)

    class CheckedRunner(suite.VllmRunner):
        def __init__(self, model: str, **asked: Any) -> None:
            # As on a GPU. With the suite's CPU size, 33 blocks never run out.
            super().__init__(model, block_size=16, **asked)
            _check_in_effect(self.llm.llm_engine.vllm_config, asked)

        def __exit__(self, *error: Any) -> None:
            if self.llm.llm_engine.vllm_config.speculative_config and not error[0]:
                stats = vllm_ssd.stats(self.llm)
                print(stats)
                assert stats["hits"] > 0 and stats["restarts"] == 0
                assert bool(stats["side_tokens"]) == (args.shape == "tree")
            super().__exit__(*error)

    suite.run_tests, suite.VllmRunner = run_with_ssd, CheckedRunner
    fixtures = importlib.import_module("tests.conftest")
    schema = inspect.unwrap(fixtures.sample_json_schema)()
    with pytest.MonkeyPatch.context() as patch:
        inspect.unwrap(suite.test_with_eagle3_spec_decoding)(schema, patch)
    print("The matrix passed.")


def _check_in_effect(config: Any, asked: dict[str, Any]) -> None:
    """vLLM's CPU platform would silently change the first two."""
    executor = config.parallel_config.distributed_executor_backend
    assert executor == asked["distributed_executor_backend"]
    for name in (
        "async_scheduling",
        "async_scheduling_depth",
        "enable_chunked_prefill",
    ):
        assert getattr(config.scheduler_config, name) == asked[name], name


if __name__ == "__main__":
    main()
