"""A real worker's source and trees, a real drafter, and the socket between them.

Ready-made scores replace the draft model. The target is a clock that jumps, and it
mostly takes the draft's first choice.
"""

import tempfile
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch

K, VOCAB, SLOTS, CHILDREN = 15, 50_000, 64, 8
_PROMPT, _MAX_LEN, _LAYERS, _ACCEPTANCE = 200, 16_384, 64, 0.75
# A step has this many passes. Each is said to take as long as the step, so that the
# rule sees little use in waiting for one.
_PASSES, _STEP_SECONDS = 8, 0.025


class Clock:
    """Real time, with the models' added."""

    added = 0.0

    @classmethod
    def now(cls) -> float:
        return time.perf_counter() + cls.added


class Round(NamedTuple):
    idle: float | None  # From the outcome to the next launch, unless the worker waited.
    following: float  # The drafter's seconds on the worker's messages.
    passes: list[tuple[int, float]]  # Each one's nodes, and its seconds on the host.


class Rig:
    """`parts` has a checkout's `Drafter` and `Worker`, as in `current.py`."""

    def __init__(self, parts: Any, folder: str, requests: int, **options: Any) -> None:
        self._rng = np.random.default_rng(0)
        engine = SimpleNamespace(
            **{"max_tokens": 512, "num_blocks": 32_768, "max_len": _MAX_LEN},
            **{"has_tree_attention": True, "graph_kind": None, "copy_slots": None},
            device=torch.device("cpu"),
        )
        self._states = states = _states()
        folder = tempfile.mkdtemp(dir=folder)
        self.drafter = parts.Drafter(folder, engine, options, self._scores)
        cache = torch.zeros(1, 1, 16, 2)
        layer = SimpleNamespace(kv_cache=cache, kv_sharing_target_layer_name=None)
        layers = dict.fromkeys(map(str, range(_LAYERS)), layer)
        self.worker = parts.Worker(folder, states, options, layers)
        self._metadata = dict.fromkeys(layers, SimpleNamespace(block_table=None))
        self._batch, self._heard = _batch(requests), 0
        self._kv_slots = self._batch.positions[None].clone()
        for slot in range(requests):
            prompt = self._rng.integers(VOCAB, size=_PROMPT).tolist()
            self._commit(slot, prompt)
            self.worker.add(slot, prompt)
        client = self.worker.proposer.client
        client.wait_for_pass = self._with_a_pass(client.wait_for_pass)

    def round(self) -> Round:
        counts = [self._verify(slot) for slot in range(self._batch.num_reqs)]
        self._has_waited, seeds = False, torch.zeros(SLOTS, dtype=torch.int64)
        self.worker.draft(self._batch, torch.tensor(counts).int(), seeds)
        self.worker.prepare(self._batch, self._metadata, self._kv_slots)
        idle = time.perf_counter() - self.worker.outcome_came_at
        launched, following = Clock.added, self._follow()
        passes = [self._pass() for _ in range(_PASSES)]
        Clock.added = launched + _STEP_SECONDS
        _spin(0.001)
        self.worker.proposer.client.listen()  # A worker does so while a GPU verifies.
        return Round(None if self._has_waited else idle, following, passes)

    def _verify(self, slot: int) -> int:
        request = self.worker.proposer.requests[slot]
        nodes = request.draft[["parent", "token"]].tolist()
        rows = {node: row for row, node in enumerate(nodes, 1)}
        row, tokens = 0, request.tokens[-1:]
        while row >= 0:
            rank = (self._rng.geometric(_ACCEPTANCE) - 1) % CHILDREN
            tokens.append(int(_children(np.array(tokens[-1:]))[0, rank]))
            row = rows.get((row, tokens[-1]), -1)
        self._commit(slot, tokens[1:])
        return len(tokens) - 1

    def _commit(self, slot: int, tokens: list[int]) -> None:
        start = int(self._states.total_len.gpu[slot])
        end = self._states.total_len.gpu[slot] = start + len(tokens)
        self._states.all_token_ids.gpu[slot, start:end] = torch.tensor(tokens)

    def _follow(self) -> float:
        seconds = 0.0
        while self._heard < self.worker.channel.sent:
            _spin(0.0005)
            began = time.perf_counter()
            self.drafter.loop.follow(messages := self.drafter.listener.receive())
            seconds += time.perf_counter() - began
            self._heard += len(messages)
        return seconds

    def _pass(self) -> tuple[int, float]:
        began, self._in_model, self._nodes = time.perf_counter(), 0.0, 0
        self.drafter.loop.follow(self.drafter.listener.receive())
        self.drafter.loop.work()
        return self._nodes, time.perf_counter() - began - self._in_model

    def _with_a_pass(self, wait: Callable[[float], bool]) -> Callable[[float], bool]:
        def make_one_and_wait(deadline: float) -> bool:
            self._has_waited = True
            self._follow()
            self._pass()
            return wait(deadline)

        return make_one_and_wait

    def _scores(self, function: Any, settings: Any, arrays: Any) -> torch.Tensor | None:
        if len(arrays) == 1:  # It moves KV.
            return None
        began, self._nodes = time.perf_counter(), arrays[-1].shape[1]
        tokens = _children(arrays[0][0, :-1][len(arrays[1]) - self._nodes :])
        probs = -np.sort(-self._rng.dirichlet([0.1] * CHILDREN, self._nodes))
        scores = torch.from_numpy(np.hstack((tokens, probs))).float()
        Clock.added += _STEP_SECONDS
        self._in_model = time.perf_counter() - began
        return scores


def _spin(seconds: float) -> None:
    """For the socket's thread. A worker does not sleep while a GPU verifies either."""
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        pass


def _children(tokens: np.ndarray) -> np.ndarray:
    return (31 * tokens[:, None] + 7919 * np.arange(1, 1 + CHILDREN)) % VOCAB


def _states() -> Any:
    """As much of vLLM's `RequestState` as is read."""
    return SimpleNamespace(
        all_token_ids=SimpleNamespace(gpu=torch.zeros(SLOTS, _MAX_LEN).int()),
        total_len=SimpleNamespace(gpu=torch.zeros(SLOTS).int()),
        last_sampled_tokens=torch.zeros(SLOTS, 1).long(),
        draft_tokens=torch.zeros(SLOTS, K).long(),
        num_speculative_steps=K,
        req_id_to_index={},
    )


def _batch(requests: int) -> Any:
    """Likewise of its `InputBatch`, for a step that is one CUDA graph."""
    rows, slots = requests * (K + 1), np.arange(requests)
    starts = torch.arange(0, rows + 1, K + 1).int()
    return SimpleNamespace(
        **{"num_reqs": requests, "num_reqs_after_padding": requests},
        **{"num_tokens": rows, "num_tokens_after_padding": rows},
        **{"idx_mapping": torch.from_numpy(slots), "idx_mapping_np": slots},
        **{"cu_num_logits": starts, "query_start_loc": starts},
        **{"has_prefill": False, "has_structured_output_reqs": False},
        **{"num_computed_prefill_tokens_np": slots, "prefill_len_np": slots},
        num_scheduled_tokens=np.full(requests, K + 1),
        num_draft_tokens_per_req=np.full(requests, K),
        req_ids=list(map(str, slots)),
        positions=torch.arange(rows),
    )
