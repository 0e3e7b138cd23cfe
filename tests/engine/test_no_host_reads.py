"""A step reads the device once, and at width 0 not at all. It launches little."""

import time

import pytest
import torch
from support.engines import REAL_CLOCK, Engine, generate, speculator_of, ssd, tokens_of
from support.launches import launches_by_step
from support.models import random_prompts
from support.no_reads import HostRead, no_host_reads, unwatched

PROMPTS = random_prompts(5, 17, 40)
PARAMS = {"temperature": 1, "seed": 2, "max_tokens": 80}
DOWNLOAD_SECONDS = 0.1  # Far longer than a tiny target's step.


@pytest.mark.parametrize(
    "read",
    [
        int,
        bool,
        torch.Tensor.tolist,
        torch.Tensor.item,
        torch.nonzero,
        lambda x: x[x > 0],
    ],
)
def test_the_check_catches_reads(read):
    with torch.inference_mode(), pytest.raises(HostRead), no_host_reads():
        read(torch.ones(1))


def watched_steps(llm):
    """Width 0 is asked for midway. Gives each step's width, reads and messages."""
    from vllm_ssd.compat.target import Target
    from vllm_ssd.sources import source as seam
    from vllm_ssd.sources.model import source as look_up
    from vllm_ssd.verify import trees

    speculator, steps = speculator_of(llm), []
    source, propose = speculator.source, speculator.propose
    prepare = speculator._shape.trees.prepare
    wait_for = unwatched(source._wait_for)

    def wait_and_count(*args):
        steps[-1]["reads"] += 1
        return wait_for(*args)

    def watched_propose(*args, num_speculative_tokens, **kwargs):
        steps.append({"width": num_speculative_tokens, "reads": 0})
        sent = source.proposer.client._sent
        with no_host_reads():
            drafts = propose(*args, num_speculative_tokens=num_speculative_tokens)
        steps[-1]["messages"] = source.proposer.client._sent - sent
        return drafts

    def watched_prepare(*args):
        with no_host_reads():
            return prepare(*args)

    generate(llm, PROMPTS[:1], {"max_tokens": 2})  # A first request resets the rule.
    source.proposer.rule.end_step = lambda batch: 0 if 4 < len(steps) < 30 else 4
    source._wait_for, speculator.propose = wait_and_count, watched_propose
    # After width 0 it reads the tokens that it missed. The device is idle by then.
    source._verified = unwatched(source._verified)
    target = Target(llm.llm_engine.model_executor.driver_worker)
    target.hook_attention(watched_prepare)
    target.hook_commit(no_host_reads()(speculator._shape.trees.keep_accepted))
    trees.lay_out_trees = unwatched(trees.lay_out_trees)
    look_up.gather_outcomes = unwatched(look_up.gather_outcomes)
    seam._Parcel.__init__ = unwatched(seam._Parcel.__init__)  # It is on the host.
    trees.keep_paths = unwatched(trees.keep_paths)
    return tokens_of(generate(llm, PROMPTS, PARAMS)), steps


@pytest.fixture(scope="module")
def expected(tiny):
    with Engine(tiny("qwen3")) as plain:
        return plain.tokens(PROMPTS, PARAMS)


def test_a_step_reads_once_and_at_width_0_not_at_all(tiny, expected):
    spec = ssd(tiny("qwen3"))
    with Engine(tiny("qwen3"), spec, async_scheduling=True) as engine:
        tokens, steps = engine.run(watched_steps)
        stats = engine.stats()
    assert tokens == expected
    resting = [step for step in steps if not step["width"]][1:]
    assert len(resting) > 20 and not any(s["reads"] or s["messages"] for s in resting)
    assert {step["reads"] for step in steps if step["width"]} == {1}
    # The drafter caught up with the tokens that it was not told of.
    in_line = stats["drafted_tokens"] - stats["side_tokens"]
    assert len(steps) < 55 and stats["accepted_tokens"] > 0.9 * in_line


def generate_with_slow_downloads(llm):
    """As on a GPU, the outcome comes some time after the step has been launched. Gives
    the tokens, and how often the worker listened meanwhile."""
    from vllm_ssd.sources.model import source as look_up

    client, listens = speculator_of(llm).source.proposer.client, []
    listen = client.listen

    class SlowDownload(look_up.Download):
        def __init__(self, tensor):
            super().__init__(tensor)
            self._outcome, self.tensor = self.tensor, torch.full_like(tensor, -1)
            self._due = time.monotonic() + DOWNLOAD_SECONDS

        def is_done(self):
            if time.monotonic() < self._due:
                return False
            self.tensor.copy_(self._outcome)
            return True

    look_up.Download = SlowDownload
    client.listen = lambda *args: listens.append(args) or listen(*args)
    return tokens_of(generate(llm, PROMPTS, PARAMS)), listens.count(())


def test_the_worker_listens_until_an_outcome_comes_and_that_time_is_the_targets(
    tiny, expected
):
    spec = ssd(tiny("qwen3"))
    with Engine(tiny("qwen3"), spec, env=REAL_CLOCK, async_scheduling=True) as engine:
        tokens, listens = engine.run(generate_with_slow_downloads)
        stats = engine.stats()
    assert tokens == expected and stats["accepted_tokens"] > 0
    drafting = stats["steps"] - stats["resting_steps"]
    assert drafting > 5 and listens > 10 * drafting
    assert stats["verify_seconds"] > DOWNLOAD_SECONDS * drafting


def test_a_step_with_trees_launches_six_things_outside_the_targets_graph(tiny):
    with Engine(tiny("qwen3"), ssd(tiny("qwen3")), async_scheduling=True) as engine:
        steps = engine.run(launches_by_step, PROMPTS, PARAMS)
    steady = [launches for is_steady, launches in steps if is_steady]
    kernels = ["lay_out_trees", "coupled_accept", "keep_paths", "gather_outcomes"]
    assert len(steady) > 5
    assert all(one == [*kernels, "Download", "aten.copy_.default"] for one in steady)
