"""The work outside the model: the drafter's for a pass, the worker's, and memory.

The loop, the tree, the pass's inputs and the socket are real. The model is replaced by
ready-made scores, and the worker by one that follows the likeliest path.
"""

import argparse
import statistics
import tempfile
import time
from types import SimpleNamespace
from typing import Any

import numpy as np
import psutil
import torch

from vllm_ssd.config.options import Options
from vllm_ssd.control.rule import Setting
from vllm_ssd.drafter.loop import Drafter
from vllm_ssd.drafter.model.model import DraftModel
from vllm_ssd.link.channel import Channel, Listener
from vllm_ssd.link.client import DrafterClient
from vllm_ssd.link.messages import Load, Ready, Sampling
from vllm_ssd.link.request import Request
from vllm_ssd.link.supervisor import Connection
from vllm_ssd.paper.proposer import FixedProposer
from vllm_ssd.sources.model.meter import Verified
from vllm_ssd.sources.speedup import StepSize
from vllm_ssd.trace import Trace
from vllm_ssd.tree.grower import CHILDREN, Grower
from vllm_ssd.tree.matches import Matches

_K, _VOCAB, _PASSES, _PROMPT = 15, 50_000, 8, 200


class Rig:
    def __init__(self, folder: str, requests: int, nodes: int) -> None:
        options = Options(budget=nodes // requests, fallback="skip")
        load = Load({}, options, 64, _K, None, _VOCAB, False)
        engine: Any = SimpleNamespace(
            **{"max_tokens": 512, "num_blocks": 8192, "max_len": 16_384},
            **{"has_tree_attention": True, "graph_kind": None, "copy_slots": None},
            device=torch.device("cpu"),
        )
        model, self._rng = DraftModel(load, engine), np.random.default_rng(0)
        model._graphs.run = self._scores  # type: ignore[method-assign,assignment]
        self.in_model, self.nodes, self.proposals = 0.0, 0, list[float]()
        self._heard = 0
        folder = tempfile.mkdtemp(dir=folder)
        self.listener, self.channel = Listener(folder), Channel(folder)
        self.drafter = Drafter(load, model, Grower(model.limits, True), self.listener)
        connection = Connection(0, self.channel, Ready("", 0.0, 512))
        supervisor: Any = SimpleNamespace(connection=connection)
        self.proposer = FixedProposer(
            DrafterClient(supervisor, _VOCAB),
            options,
            Setting(_K, options.most_nodes, True, True, 0.0, 192, 192),
            Matches(_VOCAB),
            Trace("target"),
        )
        for slot in range(requests):
            prompt = self._rng.integers(_VOCAB, size=_PROMPT).tolist()
            self.proposer.add(slot, Request(prompt, Sampling()))

    def round(self) -> list[tuple[int, float]]:
        """Gives the nodes and the host's seconds of each pass."""
        batch, passes = [], []
        for slot, request in self.proposer.requests.items():
            tokens = request.draft["token"][: self._rng.geometric(0.3)].tolist() or [7]
            batch.append(Verified(slot, tokens, len(tokens) - 1, _K, 0))
        began = time.perf_counter()
        self.proposer.propose(batch, StepSize(len(batch), len(batch)), _K)
        self.proposals.append(time.perf_counter() - began)
        while self._heard < self.channel.sent:
            self.drafter.follow(messages := self.listener.receive(1))
            self._heard += len(messages)
        for _ in range(_PASSES):
            began, self.in_model, self.nodes = time.perf_counter(), 0.0, 0
            self.drafter.work()
            passes.append((self.nodes, time.perf_counter() - began - self.in_model))
        time.sleep(0.002)  # For the socket's thread.
        return passes

    def _scores(self, function: Any, settings: Any, arrays: Any) -> torch.Tensor:
        began, self.nodes = time.perf_counter(), arrays[-1].shape[1]
        tokens = self._rng.integers(_VOCAB, size=(self.nodes, CHILDREN))
        probs = -np.sort(-self._rng.dirichlet([0.1] * CHILDREN, self.nodes))
        scores = torch.from_numpy(np.hstack((tokens, probs))).float()
        self.in_model = time.perf_counter() - began
        return scores


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for requests, nodes in ((1, 32), (64, 256)):
            rig = Rig(folder, requests, nodes)
            passes = [one for _ in range(100) for one in rig.round()]
            median = statistics.median(s for count, s in passes if count == nodes)
            print(f"{nodes} nodes over {requests} request(s): {1000 * median:.2f} ms")
            print(
                f"  The worker's part: {1000 * statistics.median(rig.proposals):.2f} ms"
            )
        rig, process = Rig(folder, 1, 16), psutil.Process()
        for length in range(2000, 8001, 2000):
            while len(rig.proposer.requests[0].tokens) < length:
                rig.round()
            held = (
                rig.drafter.grower.forest.nodes_of([0]),
                rig.proposer.requests[0].tree,
            )
            print(
                f"At {length} tokens: {process.memory_info().rss / 2**20:.1f} MiB, "
                f"{len(held[0])} nodes read, {len(held[1].nodes)} in the worker"
            )


if __name__ == "__main__":
    main()
