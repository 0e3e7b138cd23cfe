"""Projects a draft model on GPUs, by `plan`'s replay of the recorded trace."""

import harness

from benchmarks.replay.cases import texts
from vllm_ssd.measure.contenders import OWN
from vllm_ssd.measure.costs import Costs, milliseconds, on_gpus
from vllm_ssd.measure.projection import Projection
from vllm_ssd.measure.simulation import Simulation
from vllm_ssd.measure.sweep import LENGTHS

# These are assumed, for Qwen3-32B and Qwen3-0.6B on an H100 each.
_STEP, _PASS = milliseconds({1: 25, 256: 35}), milliseconds({32: 2, 256: 3, 1024: 10})
_K, _MAX_TOKENS = 15, 192
_LOADS, _REPLICAS = (1, 4, 16), (1, 4, 8)


def show_projections() -> None:
    projections = {
        hardware: Projection(
            Simulation(costs, texts(0), "tree", _MAX_TOKENS),
            LENGTHS,
            [_K],
            [None],
            False,
        )
        for hardware, costs in on_gpus(Costs(_STEP, _PASS, _PASS, gpus=1)).items()
    }
    harness.print_table(
        [
            {"Projected": hardware} | _at_load(projection, load)
            for hardware, projection in projections.items()
            for load in _LOADS
        ]
    )
    harness.print_table([_fleet(projections[OWN], count) for count in _REPLICAS])


def _at_load(projection: Projection, load: int) -> dict[str, object]:
    found = projection.at(load, None)
    speeds, stock = found["tokens_per_second"], found["stock"]
    return {
        "Requests": load,
        "Best stock": f"{stock['method']} K={stock['num_speculative_tokens']}",
        "Its tok/s": f"{speeds['stock']:.0f}",
        "`ssd`'s": f"{speeds['ssd']:.0f}",
        "Over stock": f"{speeds['ssd'] / speeds['stock']:.2f}x",
    }


def _fleet(projection: Projection, replicas: int) -> dict[str, object]:
    found = projection.fleet(1, replicas)
    return {
        "Projected: replicas on one drafter": replicas,
        "Stock's tok/s for each GPU": f"{found['stock_per_device']:.0f}",
        "`ssd`'s": f"{found['per_device']:.0f}",
        "Over stock": f"{found['per_device'] / found['stock_per_device']:.2f}x",
    }


if __name__ == "__main__":
    show_projections()
