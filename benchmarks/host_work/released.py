"""The parts of 83f52b5, for the rig. That checkout must be first on the path."""
# mypy: ignore-errors

import time
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from vllm_ssd.options import Options
from vllm_ssd.policy.matches import Matches
from vllm_ssd.policy.rule import Setting
from vllm_ssd.worker.look_up import LookUp
from vllm_ssd.worker.trees import Trees

from benchmarks.host_work.rig import SLOTS, VOCAB, Clock, K
from vllm_ssd.drafter import loop
from vllm_ssd.drafter.model import DraftModel
from vllm_ssd.link import proposer
from vllm_ssd.link.channel import Channel, Listener
from vllm_ssd.link.client import DrafterClient
from vllm_ssd.link.messages import Load, Ready, Sampling
from vllm_ssd.link.request import Request
from vllm_ssd.link.supervisor import Connection
from vllm_ssd.trace import Trace

time.monotonic = Clock.now


class Drafter:
    def __init__(self, folder: str, engine: Any, options: dict, scores: Any) -> None:
        load = Load({}, options, SLOTS, K, None, VOCAB, False, True)
        model, self.listener = (
            DraftModel(load, engine),
            Listener(f"ipc://{folder}/link"),
        )
        model._graphs.run = scores
        self.loop = loop.Drafter(load, model, self.listener)


class Worker(LookUp):
    def __init__(self, folder: str, states: Any, given: dict, layers: dict) -> None:
        self.channel = Channel(f"ipc://{folder}/link")
        link = SimpleNamespace(
            connection=Connection(0, self.channel, Ready("", 0.0, 512))
        )
        parts = DrafterClient(link, VOCAB, False), Options.parse(given)
        parts += Setting(K, False, 0.0, True, 192, 192), Matches(VOCAB), Trace("target")
        super().__init__(proposer.Proposer(*parts), states, torch.device("cpu"))
        self._trees = Trees([layers], states)

    def add(self, slot: int, prompt: list[int]) -> None:
        self.proposer.add(slot, Request(prompt, Sampling(), branches=True))

    def draft(self, batch: Any, counts: Tensor, seeds: Tensor) -> None:
        """What that release's speculator did."""
        last = self._states.last_sampled_tokens[batch.idx_mapping]
        served = self.serve(batch, counts, seeds, K)
        tokens = self.tokens(served, batch.num_reqs)
        self.proposer.rule.width(batch.num_reqs)
        self._trees.shapes[batch.idx_mapping] = self.shapes(served, batch.num_reqs)
        torch.where(tokens < 0, last, tokens)

    def prepare(self, batch: Any, metadata: dict, kv_slots: Tensor) -> None:
        self._trees.prepare(batch, metadata, [None], kv_slots, True)

    def _to_host(self, tensor: Tensor) -> list[list[int]]:
        self.outcome_came_at = time.perf_counter()
        return super()._to_host(tensor)
