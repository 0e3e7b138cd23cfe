"""How near each part is to its limit, on the portable platform."""

import argparse
import time
from collections.abc import Iterator
from typing import Any

from vllm_ssd.link.messages import Sampling
from vllm_ssd.measure.probes import TargetProbe
from vllm_ssd.measure.process import Remote
from vllm_ssd.portable import linear

_CONTEXTS, _NODES, _K = (400, 4096), [1, 4, 8], 5


class ProductProbe(TargetProbe):
    def products(self) -> Iterator[tuple[float, float]]:
        """Seconds in plain decoding steps, and in their matrix products."""
        spent = [0.0]

        def timed(product: linear.Product) -> linear.Product:
            def call(*args: Any) -> Any:
                began = time.perf_counter()
                result = product(*args)
                spent[0] += time.perf_counter() - began
                return result

            return call

        linear._products.update({n: timed(p) for n, p in linear._products.items()})
        engine, step = self._llm.llm_engine, self._llm.llm_engine.step
        steps = []

        def timed_step() -> Any:
            spent[0], began = 0.0, time.perf_counter()
            outputs = step()
            steps.append((time.perf_counter() - began, spent[0]))
            return outputs

        engine.step = timed_step
        list(self.answer({0: list(range(100, 250))}, 1, 40, 0.0, ignore_eos=True))
        yield from steps[1:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    args = parser.parse_args()
    spec = {"method": "ssd", "model": args.draft, "num_speculative_tokens": _K}
    engine_args = {"max_model_len": 4352, "max_num_seqs": 8}
    with Remote("limits:ProductProbe", args.model, spec, engine_args) as target:
        (setting,) = target.stream("setting")
        for alone, beside in target.stream("times", [_K + 1] * 3, [100, 101]):
            print(f"{_K + 1} rows: {alone:.3f} s, or {beside:.3f} beside the drafter")
        steps, products = map(sum, zip(*target.stream("products"), strict=True))
        print(f"A plain step takes {steps / products:.2f}x its matrix products.")
    probe = "vllm_ssd.measure.probes:DraftProbe"
    with Remote(probe, setting.load, setting.cores, env=setting.env) as draft:
        for context in _CONTEXTS:
            list(draft.stream("guesses", list(range(context)), [5, 6], Sampling(), 1))
            for rows, seconds in zip(
                _NODES, draft.stream("times", _NODES), strict=True
            ):
                print(f"Context {context}, {rows} nodes: {1000 * seconds:.1f} ms")


if __name__ == "__main__":
    main()
