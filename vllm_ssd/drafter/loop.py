"""The drafter's half of the algorithm: move the roots, read the likeliest nodes."""

import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from typing import TYPE_CHECKING

import numpy as np

from vllm_ssd.drafter.clients import Client, Clients
from vllm_ssd.drafter.constraints.constrainer import Constrainer
from vllm_ssd.drafter.kv.roster import Roster
from vllm_ssd.drafter.rows import Rows, Samplers, lay_out
from vllm_ssd.drafter.turns import Turn, Turns
from vllm_ssd.link.channel import LinkError, Listener
from vllm_ssd.link.lifetime import beating
from vllm_ssd.link.messages import (
    Add,
    Chore,
    Done,
    Failed,
    Load,
    Message,
    Reload,
    Remove,
    Sleep,
    Step,
)
from vllm_ssd.portable.cores import CoreSwitch
from vllm_ssd.trace import Trace
from vllm_ssd.tree.grower import Grower

if TYPE_CHECKING:
    from vllm_ssd.drafter.model.model import DraftModel

_IDLE_BEAT_SECONDS = 0.5
_CHORE_SECONDS = 300  # After this long, one counts as hung.

Heard = list[tuple[bytes, Message]]  # Each with its client's name.


class Drafter:
    roster_class: type[Roster] = Roster
    turns_class: type[Turns] = Turns

    def __init__(
        self,
        load: Load,
        model: "DraftModel",
        grower: Grower,
        listener: Listener,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._model, self.grower = model, grower
        self._listener, self._clock = listener, clock
        self._constraints = Constrainer(load, grower.forest)
        self.roster = self.roster_class(
            model.table, model.num_blocks, model.limits.max_len, grower.forest.clear
        )
        self.clients = Clients(load.clients, self.roster, listener)
        self._turns = self.turns_class(model, grower, self.roster, self.clients)
        self._samplers, self._trace = Samplers(load.num_slots), Trace("drafter")
        self._is_asleep, self._cores = False, CoreSwitch()
        self._passed: dict[int, list[int]] = {}  # By tree, nodes with KV to keep.
        self._own_cores = cores, threads = self._cores.current
        self._all_cores = cores | set(load.lent_cores), threads + load.lent_threads
        self.totals = defaultdict[str, float](float)

    def run(self, goes_on: Callable[[], bool]) -> None:
        """`goes_on` is called at least twice a second, unless the drafter hangs."""
        is_busy = False
        while goes_on():
            messages = self._receive(0 if is_busy else _IDLE_BEAT_SECONDS)
            began = self._clock()
            is_long = any(isinstance(one, Chore) for _, one in messages)
            with beating(goes_on, _CHORE_SECONDS) if is_long else nullcontext():
                self.follow(messages)
            is_busy = self.work()
            self.totals["busy_seconds"] += self._clock() - began

    def follow(self, messages: Heard) -> None:
        """Take in new requests and outcomes, which move the roots."""
        if not messages:
            return
        clients, has_changed = self.clients, np.zeros_like(self.clients.has_news)
        for name, message in messages:
            client = clients[name]
            client.seen += 1
            clients.has_news[client.index] = has_changed[client.index] = True
            if not isinstance(message, Step):
                self._keep_accepted_kv()
            self._take(client, message)
        self._keep_accepted_kv()
        if not self._is_asleep:
            admitted = clients.count(self.roster.make_room()) > 0
            clients.has_news |= admitted
            is_stale = (has_changed | admitted)[clients.of_tree]
            self.grower.prioritize(is_stale.nonzero()[0])

    def work(self) -> bool:
        """Make one pass, if one is wanted. Outcomes are taken in between two calls."""
        began, clients, forest = self._clock(), self.clients, self.grower.forest
        can_draw = self._samplers.is_seeded.copy()
        for tree in self._constraints.unready():
            can_draw[tree] = False
        turn = self._turns.next(can_draw)
        nodes = self._open(turn)
        rows = lay_out(turn.chunks, nodes, forest, self.roster)
        records, counts = forest.nodes.take(nodes), clients.count(rows.trees)
        is_awaited = np.count_nonzero(clients.is_asking)
        clients.send_plan(records, counts, turn.has_work)
        if not len(rows.trees):
            return False

        self._cores.use(self._all_cores if is_awaited else self._own_cores)
        tokens, probs, extras = self._read(rows, nodes)
        for tree, count in turn.chunks.items():
            self.roster.advance(tree, count)
        choices = tokens[:, :1].flatten()  # A copy, since a match may be put first.
        if len(nodes):
            self.grower.add(nodes, tokens, probs)
        else:
            self.roster.share_prefixes()
        children = forest.children.take(nodes, axis=0)
        seconds = self._clock() - began
        clients.send_nodes(records, children, choices, extras, counts, seconds)
        return True

    def _receive(self, timeout: float) -> Heard:
        return self._listener.receive(timeout)

    def _take(self, client: Client, message: Message) -> None:
        match message:
            case Add():
                self._add(client, message)
            case Remove(request):
                self._remove((client.name, request))
            case Step():
                self._step(client, message)
            case Chore():
                self._do_chore(message)
                self._listener.send(client.name, Done())
            case Failed(error):
                raise LinkError(error)

    def _open(self, turn: Turn) -> np.ndarray:
        if not len(turn.children):
            return turn.children
        model = self._model
        most = min(model.max_tokens - sum(turn.chunks.values()), model.max_nodes)
        room = (most - len(turn.children)) * model.mixes_rows
        return self.grower.open(turn.children, room, self._constraints.force)

    def _read(self, rows: Rows, nodes: np.ndarray) -> tuple[np.ndarray, ...]:
        grower = self.grower
        with self._trace.span("pass", nodes=len(nodes), rows=len(rows.trees)):
            draws = self._samplers.of(
                grower.forest.nodes.take(nodes), grower.fan_outs(nodes)
            )
            edits = self._constraints.edits(nodes)
            began = self._clock()
            found = self._model.read(rows, draws, edits)
        self.totals["model_seconds"] += self._clock() - began
        self.totals["passes"] += 1
        self.totals["rows"] += len(rows.trees)
        return found

    def _do_chore(self, chore: Chore) -> None:
        self.roster.forget_kv()
        self._is_asleep = isinstance(chore, Sleep)
        if isinstance(chore, Reload):
            self._model.reload(chore.model)
            self.grower.forget_calibration()
        elif self._is_asleep:
            self._model.engine.sleep()
        else:
            self._model.engine.wake()

    def _add(self, client: Client, message: Add) -> None:
        tree = self.roster.add(client.name, message).tree
        self.clients.of_tree[tree] = client.index
        self.clients.numbers[tree] = message.request
        self._samplers.set(tree, message.sampling)
        self._constraints.add(tree, message.tokens, message.constraints, client.index)
        self.grower.plant(tree, message.tokens, message.scope.of_answers)
        self.grower.aim(tree, message.aim)

    def _remove(self, name: tuple[bytes, int]) -> None:
        tree = self.roster[name].tree
        self.clients.is_awaited[tree] = False
        self.grower.remove(tree)
        self._constraints.remove(tree)
        self.roster.remove(name)

    def _step(self, client: Client, step: Step) -> None:
        clients, trees, texts = self.clients, [], {}
        for progress in step.requests:
            request = self.roster[client.name, progress.request]
            trees.append(request.tree)
            self._samplers.set_seed(request.tree, progress.seed)
            if progress.tokens:
                request.tokens += progress.tokens
                texts[request.tree] = request.tokens
        for tree, path in self.grower.commit(texts).items() if texts else ():
            self._passed.setdefault(tree, []).extend(path)
        for tree, progress in zip(trees, step.requests, strict=True):
            self.grower.aim(tree, progress.aim)
        clients.is_awaited[clients.of_tree == client.index] = False
        clients.is_awaited[trees] = clients.is_asking[client.index] = step.is_awaited
        if not step.is_awaited:
            client.rounds += bool(trees)
            self.totals["rounds"] += bool(trees)
            clients.prefill_is_due[client.index] = True

    def _keep_accepted_kv(self) -> None:
        """Move the KV of accepted nodes into their requests' blocks, for all clients at
        once. No node's slot is used again before the next pass."""
        passed, self._passed = self._passed, {}
        nodes, slots = self.roster.accept(passed)
        if len(nodes):
            began = self._clock()
            self._model.keep(nodes, slots)
            self.totals["model_seconds"] += self._clock() - began
