"""This checkout's parts, for the rig."""

import time
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from benchmarks.host_work.rig import SLOTS, VOCAB, Clock, K
from vllm_ssd.config.options import Options
from vllm_ssd.control.rule import Setting
from vllm_ssd.drafter import loop
from vllm_ssd.drafter.model.model import DraftModel
from vllm_ssd.link.channel import Channel, Listener
from vllm_ssd.link.client import DrafterClient
from vllm_ssd.link.messages import Load, Ready, Sampling
from vllm_ssd.link.request import Request
from vllm_ssd.link.supervisor import Connection
from vllm_ssd.paper.proposer import proposer_class
from vllm_ssd.sources.model.source import ModelSource
from vllm_ssd.sources.source import Outcome, Wanted
from vllm_ssd.trace import Trace
from vllm_ssd.tree.grower import Grower
from vllm_ssd.tree.matches import Matches
from vllm_ssd.verify.trees import Trees


class Drafter:
    def __init__(self, folder: str, engine: Any, options: dict, scores: Any) -> None:
        load = Load({}, Options(**options), SLOTS, K, None, VOCAB, False)
        model, self.listener = DraftModel(load, engine), Listener(folder)
        model._graphs.run = scores  # type: ignore[method-assign]
        grower = Grower(model.limits, True)
        self.loop = loop.Drafter(load, model, grower, self.listener, Clock.now)


class Worker(ModelSource):
    def __init__(self, folder: str, states: Any, given: dict, layers: dict) -> None:
        self.channel, options = Channel(folder), Options(**given)
        link: Any = SimpleNamespace(
            connection=Connection(0, self.channel, Ready("", 0.0, 512))
        )
        client = DrafterClient(link, VOCAB, Clock.now)
        setting = Setting(K, options.most_nodes, False, True, 0.0, 192, 192)
        parts = client, options, setting, Matches(VOCAB), Trace("target")
        proposer = proposer_class(options)(*parts, clock=Clock.now)
        super().__init__(states, torch.device("cpu"), proposer)
        target: Any = SimpleNamespace(groups=[layers], recurrent=[], max_tokens=0)
        self._trees = Trees(target, states)

    def add(self, slot: int, prompt: list[int]) -> None:  # type: ignore[override]
        self._drafted.add(slot)
        self.proposer.add(slot, Request(prompt, Sampling(), branches=True))

    def draft(self, batch: Any, counts: Tensor, seeds: Tensor) -> None:  # type: ignore[override]
        wanted = Wanted(shapes=True, filler=True)
        shapes = super().draft(Outcome(batch, counts, seeds), K, wanted).shapes
        assert shapes is not None
        self._trees.shapes.put(batch, shapes)

    def prepare(self, batch: Any, metadata: dict, kv_slots: Tensor) -> None:
        self._trees.prepare(batch, metadata, kv_slots, True)

    def _wait_for(self, download: Any) -> list[list[int]]:
        self.outcome_came_at = time.perf_counter()
        return super()._wait_for(download)
