"""How near each part is to its limit, on the portable platform."""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from vllm_ssd.link.messages import Sampling
from vllm_ssd.measure.engine import TimedEngine
from vllm_ssd.measure.probes import DraftProbe
from vllm_ssd.measure.process import Remote
from vllm_ssd.portable import linear
from vllm_ssd_kernels.int8_linear import Int8Linear

_ROWS, _CONTEXTS, _NODES = [1, 4, 8, 16, 32, 64], (400, 4096), [1, 4, 8, 16, 32]
_PROMPT = "Explain how a hash table works, and then write one in Python."
_REPEATS = 5


class Stopwatch:
    def __init__(self) -> None:
        self.seconds = 0.0

    def timed(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            began = time.perf_counter()
            result = function(*args, **kwargs)
            self.seconds += time.perf_counter() - began
            return result

        return call


class StepProbe(TimedEngine):
    def __init__(self, *args: Any) -> None:
        from vllm_ssd.link.client import DrafterClient
        from vllm_ssd.verify.trees import Trees
        from vllm_ssd.worker.model import ModelSpeculator

        self._watches = ours, waits, products = [Stopwatch() for _ in range(3)]
        for watch, owner, name in (
            (ours, ModelSpeculator, "propose"),
            (ours, Trees, "prepare"),
            (waits, DrafterClient, "wait_for_pass"),
        ):
            setattr(owner, name, watch.timed(getattr(owner, name)))
        super().__init__(*args)
        for handle, product in linear._products.items():
            linear._products[handle] = products.timed(product)

    def steps(self, rests: bool) -> Iterator[list[float]]:
        """Each step's seconds: in all, in our code, in waits, in matrix products."""
        from vllm_ssd.control.width import WidthChooser

        if rests:
            WidthChooser.choose = lambda *args: 0  # type: ignore[method-assign,assignment]
        engine, steps = self._llm.llm_engine, []
        step = engine.step

        def timed_step() -> Any:
            began = time.perf_counter()
            for watch in self._watches:
                watch.seconds = 0.0
            outputs = step()
            ours, waits, products = (watch.seconds for watch in self._watches)
            steps.append([time.perf_counter() - began, ours - waits, waits, products])
            return outputs

        engine.step = timed_step
        prompt = self._llm.get_tokenizer().encode(_PROMPT)
        list(self.answer({0: prompt}, 1, 40 if rests else 200, 0.0, ignore_eos=True))
        engine.step = step
        yield from steps[3:]


class PassProbe(DraftProbe):
    def reading(self) -> Iterator[float]:
        """Seconds for one row times one matrix as large as all the draft's weights."""
        size = sum(one.shape.numel() for one in linear._packed.values())
        weight = torch.ones(size // 1024 // 32 * 32, 1024, dtype=torch.bfloat16)
        product, seconds = Int8Linear(weight), []
        for _ in range(10):
            watch = Stopwatch()
            watch.timed(product)(weight[:1], None)
            seconds.append(watch.seconds)
        yield statistics.median(seconds)


def medians(rows: list[Any]) -> list[float]:
    """Of each column, in milliseconds."""
    return [1000 * statistics.median(column) for column in zip(*rows, strict=True)]


def time_target(model: str, spec: dict[str, Any]) -> Any:
    args = {"max_model_len": 4352, "max_num_seqs": max(_ROWS)}
    with Remote("vllm_ssd.measure.probes:TargetProbe", model, spec, args) as target:
        times = list(target.stream("times", _ROWS * 3, [100]))
        for index, rows in enumerate(_ROWS):
            alone, beside = medians(times[index :: len(_ROWS)])
            print(f"{rows} rows: {alone:.0f} ms, or {beside:.0f} beside the drafter")
        (setting,) = target.stream("setting")
    return setting


def time_draft(setting: Any) -> None:
    load, placement = setting.load, setting.placement
    with Remote("limits:PassProbe", load, placement, env=setting.env) as draft:
        for context in _CONTEXTS:
            list(draft.stream("guesses", list(range(context)), [5, 6], Sampling()))
            reading, *passes = medians(
                [
                    [*draft.stream("reading"), *draft.stream("times", _NODES)]
                    for _ in range(_REPEATS)
                ]
            )
            print(f"Context {context}; reading the weights takes {reading:.1f} ms")
            for nodes, ms in zip(_NODES, passes, strict=True):
                print(f"  {nodes} nodes: {ms:.1f} ms, {ms / reading:.2f}x")


def time_steps(model: str, spec: dict[str, Any]) -> None:
    args = {"max_model_len": 512, "max_num_seqs": 1}
    with Remote("limits:StepProbe", model, spec, args) as engine:
        steps = list(engine.stream("steps", False))
        kinds = {
            "with a wait": [step for step in steps if step[2]],
            "without one": [step for step in steps if not step[2]],
            "at width 0": list(engine.stream("steps", True)),
        }
    for kind, steps in kinds.items():
        if steps:
            whole, ours, waits, products = medians(steps)
            print(
                f"{len(steps)} steps {kind}: {whole:.0f} ms, with {ours:.2f} in our "
                f"code, {waits:.0f} in waits and {products:.0f} in matrix products"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    args = parser.parse_args()
    spec = {"method": "ssd", "model": args.draft}
    time_draft(time_target(args.model, spec))
    time_steps(args.model, spec)


if __name__ == "__main__":
    main()
