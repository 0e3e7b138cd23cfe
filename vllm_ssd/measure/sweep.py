"""Finds each stock method's best K, by going on from whichever end is fastest."""

from collections import defaultdict
from collections.abc import Iterator

from vllm_ssd.measure import results
from vllm_ssd.measure.contenders import Contender
from vllm_ssd.measure.results import DECODING, WITH_PROMPT, Run

LENGTHS = (1, 2, 3, 5, 7, 10, 15, 23, 31)
_K = "num_speculative_tokens"


def next_contenders(raced: list[Contender], runs: list[Run]) -> list[Contender]:
    """None are left once each best K, at each load, lies between two slower ones."""
    families: dict[str, dict[int, Contender]] = defaultdict(dict)
    for one in raced:
        if one.sweeps_to and one.config:
            families[_at(one, 0).label][one.config[_K]] = one
    return [
        _at(family[min(family)], k)
        for family in families.values()
        for k in sorted(set(_beyond_the_ends(family, runs)))
    ]


def _beyond_the_ends(family: dict[int, Contender], runs: list[Run]) -> Iterator[int]:
    lengths = {one.label: k for k, one in family.items()}
    lower = [k for k in LENGTHS if k < min(family)]
    higher = [k for k in LENGTHS if max(family) < k <= family[max(family)].sweeps_to]
    for _, own in results.cases([run for run in runs if run.label in lengths]):
        for timing in (DECODING, WITH_PROMPT):
            best = lengths[max(own, key=lambda run: run.speed(timing)).label]
            yield from lower[-1:] * (best == min(family))
            yield from higher[:1] * (best == max(family))


def _at(contender: Contender, k: int) -> Contender:
    assert contender.config
    label = contender.label.replace(f" K={contender.config[_K]}", f" K={k}", 1)
    return contender._replace(label=label, config=contender.config | {_K: k})
