"""From a verification's tensors to the next drafts, in one of two ways.

`HostLookUp` syncs once a step, and reads the table on the host. `StreamLookUp` reads it
on the device and never syncs, which keeps all of vLLM's async scheduling.
"""

import itertools
import logging
import time
from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vllm_ssd.compat.runner import (
    InputBatch,
    RequestState,
    async_tensor_h2d,
    get_accelerator_view_from_cpu_tensor,
    gpu_sync_allowed,
)
from vllm_ssd.link.client import DrafterClient, Verified
from vllm_ssd.link.messages import Sampling
from vllm_ssd.link.table import Entry
from vllm_ssd.options import waits_on_stream
from vllm_ssd.worker.metrics import PeriodicLog
from vllm_ssd_kernels.look_up import TableView, look_up

logger = logging.getLogger("vllm.ssd")

_PORTABLE_AND_MAPPED = 3  # cudaHostRegister's flags.


def make_look_up(
    client: DrafterClient, states: RequestState, device: torch.device
) -> "HostLookUp":
    return (StreamLookUp if waits_on_stream() else HostLookUp)(client, states, device)


class HostLookUp:
    def __init__(
        self, client: DrafterClient, states: RequestState, device: torch.device
    ) -> None:
        self.client, self._states, self._device = client, states, device
        self._draft_len: int = states.num_speculative_steps
        self._depths = torch.arange(self._draft_len + 1, device=device)
        self._generations: dict[int, int] = {}  # By slot.
        self._added = itertools.count()
        self._log = PeriodicLog()

    def add(
        self, slot: int, tokens: list[int], sampling: Sampling, scope: bytes
    ) -> None:
        # Positive, and within the table's int32.
        self._generations[slot] = generation = 1 + next(self._added) % (2**31 - 1)
        resumed = bool(len(tokens) > self._states.prompt_len.np[slot])
        tokens = list(map(int, tokens))
        self._tell(self.client.add, slot, generation, tokens, sampling, resumed, scope)

    def keep_only(self, slots: Collection[int]) -> None:
        for slot in self._generations.keys() - slots:
            del self._generations[slot]
            self._tell(self.client.remove, slot)

    def drafts(
        self,
        batch: InputBatch,
        num_sampled: Tensor,  # [requests]; 0 in the middle of a prompt
        last: Tensor,  # [requests, 1], the last sampled token
        seeds: Tensor,  # [slots]
        wanted: int,
    ) -> Tensor:
        """[requests, K]: each request's draft, then filler."""
        outcomes = self._outcomes(batch, num_sampled, seeds)
        with gpu_sync_allowed():  # The one host sync of a step.
            verified = _unpack(outcomes.tolist(), *_host_side(batch))
        served = self.client.next_drafts(list(verified.values()), wanted)
        self._log.maybe_write(self.client.stats)
        rows = np.full((batch.num_reqs, self._draft_len), -1)
        for row, draft in zip(verified, served, strict=True):
            rows[row, : len(draft)] = draft
        tokens = async_tensor_h2d(rows, device=self._device)
        return torch.where(tokens < 0, last, tokens)

    def stats(self) -> dict[str, Any]:
        return self._ask(self.client.stats)

    def reset(self) -> None:
        self._ask(self.client.reset_counters)
        self._log = PeriodicLog()

    def close(self) -> None:
        pass

    def _outcomes(
        self, batch: InputBatch, num_sampled: Tensor, seeds: Tensor
    ) -> Tensor:
        """[requests, K + 4]: the old length, the count, the seed, the new tokens."""
        slots, history = batch.idx_mapping, self._states.all_token_ids.gpu
        start = (self._states.total_len.gpu[slots] - num_sampled)[:, None]
        columns = (start + self._depths).clamp(max=history.shape[1] - 1)
        parts = (
            start,
            num_sampled[:, None],
            seeds[slots, None],
            history[slots[:, None], columns],
        )
        return torch.cat(parts, dim=1)

    def _tell(self, method: Callable[..., None], *args: Any) -> None:
        method(*args)

    def _ask(self, method: Callable[[], Any]) -> Any:
        return method()


class StreamLookUp(HostLookUp):
    """The device waits for a missing draft. A thread, the client's only user, follows
    the stream: it reports each outcome as it arrives, and then what was served."""

    def __init__(
        self, client: DrafterClient, states: RequestState, device: torch.device
    ) -> None:
        super().__init__(client, states, device)
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="ssd-link")
        self._words = words = torch.from_numpy(client.table.words)
        if device.type == "cuda":
            words = map_to_device(words)
            # Or the thread's first CUDA call would make a context on device 0.
            self._tell(torch.cuda.set_device, torch.cuda.current_device())
        weights = torch.from_numpy(client.table.weights).to(device)
        self._table = TableView(*client.table.split(words), weights)

    def drafts(
        self,
        batch: InputBatch,
        num_sampled: Tensor,
        last: Tensor,
        seeds: Tensor,
        wanted: int,
    ) -> Tensor:
        outcomes = self._outcomes(batch, num_sampled, seeds)
        waits = wanted and self.client.fallback.waits(batch.num_reqs)
        timeout = self.client.timeout(wanted) if waits else 0.0
        served: Future[Callable[[], list]] = Future()
        self._tell(
            self._report,
            _send_home(outcomes),
            served,
            _host_side(batch),
            wanted,
            timeout,
        )
        try:
            known = [
                [self._generations[slot] for slot in batch.idx_mapping_np],
                self._states.prompt_len.np[batch.idx_mapping_np],
            ]
            generation, prompt_len = async_tensor_h2d(
                np.array(known, dtype=np.int64), device=self._device
            )
            start, count = outcomes[:, 0], outcomes[:, 1]
            may_wait = (count > 0) & (start > prompt_len)  # Not for a first draft.
            columns = (
                generation,
                start,
                count - 1,
                last[:, 0],
                batch.idx_mapping,
                may_wait,
            )
            tokens, status = look_up(
                self._table,
                torch.stack(columns, dim=1),
                self._states.vocab_size,
                int(timeout * 1e9),
            )
            served.set_result(_send_home(torch.cat((status, tokens), dim=1)))
        finally:
            served.cancel()  # Unless it has its result; or the thread would never end.
        return tokens

    def close(self) -> None:
        self._thread.shutdown()
        if self._device.type == "cuda":
            torch.cuda.cudart().cudaHostUnregister(self._words.data_ptr())

    def _report(
        self,
        outcomes: Callable[[], list],
        served: "Future[Callable[[], list]]",
        host_side: tuple[list[int], list[int]],
        wanted: int,
        timeout: float,
    ) -> None:
        verified = _unpack(outcomes(), *host_side)
        began = time.monotonic()
        lookups = self.client.report_outcomes(
            list(verified.values()), wanted, timeout > 0
        )
        results = served.result()()
        for row, lookup in zip(verified, lookups, strict=True):
            found, length, complete, predicted, late, *tokens = results[row]
            entry = Entry(tokens[:length], bool(complete), bool(predicted))
            lookup.entry, lookup.late = entry if found else None, bool(late)
        if waiting := [lookup for lookup in lookups if lookup.waits]:
            seconds = time.monotonic() - began
            # The device's clock began a little before ours.
            ran_out = 0 < timeout < 2 * seconds and not all(w.ready for w in waiting)
            self.client.waited(seconds, ran_out)
        self.client.report_drafts(lookups, wanted)
        self._log.maybe_write(self.client.stats)

    def _tell(self, method: Callable[..., None], *args: Any) -> None:
        self._thread.submit(method, *args).add_done_callback(_log_failure)

    def _ask(self, method: Callable[[], Any]) -> Any:
        return self._thread.submit(method).result()


def map_to_device(words: Tensor) -> Tensor:
    """A CUDA view of host memory, which sees what other processes write there."""
    register = torch.cuda.cudart().cudaHostRegister
    torch.cuda.check_error(
        register(words.data_ptr(), words.nbytes, _PORTABLE_AND_MAPPED)
    )
    return get_accelerator_view_from_cpu_tensor(words)


def _host_side(batch: InputBatch) -> tuple[list[int], list[int]]:
    """Each row's slot, and how many draft positions it verified."""
    scheduled = batch.num_draft_tokens_per_req
    counts = [0] * batch.num_reqs if scheduled is None else scheduled.tolist()
    return batch.idx_mapping_np.tolist(), counts


def _unpack(
    outcomes: list[list[int]], slots: list[int], scheduled: list[int]
) -> dict[int, Verified]:
    """By row of the batch, for the requests that have sampled."""
    return {
        row: Verified(slots[row], new[:count], scheduled[row], seed)
        for row, (_, count, seed, *new) in enumerate(outcomes)
        if count
    }


def _send_home(tensor: Tensor) -> Callable[[], list]:
    """Start a copy to the host; the result waits for it, on the caller's thread."""
    if not tensor.is_cuda:
        return lambda: tensor.tolist()
    copy, done = tensor.to("cpu", non_blocking=True), torch.cuda.Event(blocking=True)
    done.record()

    def read() -> list:
        done.synchronize()
        return copy.tolist()

    return read


def _log_failure(task: Future) -> None:
    if error := task.exception():
        logger.error("SSD could not update its drafter.", exc_info=error)
