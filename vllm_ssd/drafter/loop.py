"""The drafter's half of the algorithm: move the roots, read the likeliest nodes."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING

import numpy as np

from vllm_ssd.config.options import Options
from vllm_ssd.drafter.clients import Client, Clients
from vllm_ssd.drafter.constraints.constrainer import Constrainer
from vllm_ssd.drafter.kv.roster import Roster
from vllm_ssd.drafter.model.rows import Samplers, lay_out
from vllm_ssd.drafter.replies import Replies
from vllm_ssd.drafter.turns import Turn, Turns
from vllm_ssd.fleet.admission import Door
from vllm_ssd.link.channel import LinkError, Listener
from vllm_ssd.link.lifetime import beating
from vllm_ssd.link.messages import (
    Add,
    Chore,
    Done,
    Failed,
    Hello,
    Leave,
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
from vllm_ssd.tree.terms import CHILDREN

if TYPE_CHECKING:
    from vllm_ssd.drafter.model.model import DraftModel

_IDLE_BEAT_SECONDS = 0.5
_CHORE_SECONDS = 300  # After this long, one counts as hung.


class Drafter:
    def __init__(self, load: Load, model: "DraftModel", listener: Listener) -> None:
        self._model, self._listener = model, listener
        options, trees = Options.parse(load.options), load.num_slots
        self.grower = Grower(model.limits, options)
        self._constraints = Constrainer(load, self.grower.forest)
        self.roster = Roster(
            model.table,
            model.num_blocks,
            model.limits.max_len,
            self.grower.forest.clear,
        )
        most = 1 + (load.guests.clients if load.guests else 0)
        self.clients = Clients(trees, most, load.width, self.grower.terms)
        self._turns = Turns(model, self.grower, self.roster, self.clients)
        self._replies = Replies(listener, self.clients, self.roster)
        self._samplers, self._trace = Samplers(trees), Trace("drafter")
        self._uses_saguaro, self._is_asleep = options.saguaro_c < 1, False
        self._passed: dict[int, list[int]] = {}  # By tree, nodes with KV to keep.
        self._cores = CoreSwitch()
        self._own_cores = cores, threads = self._cores.current
        self._all_cores = cores | set(load.lent_cores), threads + load.lent_threads
        self.totals = defaultdict[str, float](float)

    def run(self, goes_on: Callable[[], bool], door: Door | None = None) -> None:
        """`goes_on` is called at least twice a second, unless the drafter hangs."""
        busy = False
        while goes_on():
            messages = self._listener.receive(0 if busy else _IDLE_BEAT_SECONDS)
            began = time.monotonic()
            messages = door.admit(messages) if door else messages
            is_long = any(isinstance(one, Chore) for _, one in messages)
            with beating(goes_on, _CHORE_SECONDS) if is_long else nullcontext():
                self.follow(messages)
            busy = self.work()
            self.totals["busy_seconds"] += time.monotonic() - began

    def work(self) -> bool:
        """Make one pass, if one is wanted. Outcomes are taken in between two calls."""
        began, clients, forest = time.monotonic(), self.clients, self.grower.forest
        can_draw = self._samplers.is_seeded.copy()
        can_draw[self._constraints.unready()] = False
        turn = self._turns.next(can_draw)
        nodes = self._open(turn)
        records = forest.nodes.take(nodes)
        rows = lay_out(turn.chunks, nodes, forest, self.roster)
        counts, is_awaited = clients.count(rows.trees), True in clients.is_asking
        clients.is_asking &= turn.has_work & (counts == 0)
        self._replies.plan(records, counts, turn.has_work)
        if not len(rows.trees):
            return False
        self._cores.use(self._all_cores if is_awaited else self._own_cores)
        fan_outs = self.grower.fan_outs(nodes) if self._uses_saguaro else 0
        with self._trace.span("pass", nodes=len(nodes), rows=len(rows.trees)):
            draws = self._samplers.of(records, fan_outs)
            edits = self._constraints.edits(nodes)
            with self._in_the_model():
                tokens, probs, supports = self._model.read(rows, draws, edits)
        for tree, count in turn.chunks.items():
            self.roster.advance(tree, count)
        choices = tokens[:, :1].flatten()  # A copy, since a match may be put first.
        if len(nodes):
            self.grower.add(nodes, tokens, probs)
        clients.charge(counts)
        self.totals["passes"] += 1
        self.totals["rows"] += len(rows.trees)
        children = forest.children.take(nodes, axis=0)[:, :CHILDREN]
        seconds = time.monotonic() - began
        self._replies.read(
            records, children, choices, supports, counts, seconds, is_awaited
        )
        return True

    def follow(self, messages: list[tuple[bytes, Message]]) -> None:
        for name, message in messages:
            client = self.clients[name]
            client.seen += 1
            self.clients.has_news[client.index] = True
            if not isinstance(message, Step):
                self._keep()
            match message:
                case Add():
                    self._add(client, message)
                case Remove(request):
                    self._remove((name, request))
                case Step():
                    self._step(client, message)
                case Chore():
                    self._do_chore(message)
                    self._listener.send(name, Done())
                case Hello():
                    client.width = message.width
                case Leave():
                    for one in [one for one in self.roster if one.name[0] == name]:
                        self._remove(one.name)
                    self.clients.remove(client)
                case Failed(error):
                    raise LinkError(error)
        self._keep()
        if messages and not self._is_asleep:
            self._appraise({name for name, _ in messages} | self.roster.make_room())

    def _appraise(self, names: set[bytes]) -> None:
        """For the clients that have spoken or got room, each by its own terms."""
        trees: dict[bytes, list[int]] = {name: [] for name in names}
        for request in self.roster:
            if (own := trees.get(request.name[0])) is not None:
                own.append(request.tree)
        for name in filter(trees.get, trees):
            self.grower.terms = self.clients[name].terms
            self.clients.has_news[self.clients[name].index] = True
            self.grower.appraise(trees[name])

    def _open(self, turn: Turn) -> np.ndarray:
        if not len(turn.children):
            return turn.children
        model = self._model
        most = min(model.max_tokens - sum(turn.chunks.values()), model.max_nodes)
        room = (most - len(turn.children)) * model.mixes_rows
        return self.grower.open(turn.children, room, self._constraints.force)

    def _do_chore(self, chore: Chore) -> None:
        self.roster.forget_kv()
        self._is_asleep = isinstance(chore, Sleep)
        if isinstance(chore, Reload):
            self._model.reload(chore.model)
        elif self._is_asleep:
            self._model.engine.sleep()
        else:
            self._model.engine.wake()

    def _add(self, client: Client, message: Add) -> None:
        tree = self.roster.add(client.name, message).tree
        self.clients.of_tree[tree] = client.index
        self._replies.numbers[tree] = message.request
        self._samplers.set(tree, message.sampling)
        self._constraints.add(tree, message.tokens, message.constraints, client.index)
        self.grower.plant(tree, message.tokens, message.scope.of_answers)
        self.grower.aim(tree, 0, min(client.width, message.cap), message.gain)

    def _remove(self, name: tuple[bytes, int]) -> None:
        tree = self.roster[name].tree
        self.grower.fell(tree)
        self._constraints.remove(tree)
        self.roster.remove(name)

    def _step(self, client: Client, step: Step) -> None:
        grower, roster, clients, texts = self.grower, self.roster, self.clients, {}
        for progress in step.requests:
            request = roster[client.name, progress.request]
            self._samplers.set_seed(request.tree, progress.seed)
            if progress.tokens:
                request.tokens += progress.tokens
                texts[request.tree] = request.tokens
        for tree, path in grower.commit(texts).items() if texts else ():
            self._passed.setdefault(tree, []).extend(path)
        for one in step.requests:
            request = roster[client.name, one.request]
            width = min(step.width, request.cap)
            grower.aim(request.tree, one.served, width, one.gain, one.least, one.keys)
        if not step.width:
            grower.gain[clients.of_tree == client.index] = 0
            for request in roster if len(clients) > 1 else ():  # Others need its nodes.
                if request.name[0] == client.name:
                    grower.forest.clear(request.tree)
        clients.is_asking[client.index] = step.is_a_wait
        if not step.is_a_wait:
            client.rounds += bool(step.requests)
            self.totals["rounds"] += bool(step.requests)
            clients.prefill_is_due[client.index] = True
        client.terms, client.width = step.terms, step.width or client.width
        clients.overlaps[client.index] = step.terms.overlap

    def _keep(self) -> None:
        """Move the KV of accepted nodes into their requests' blocks, for all clients at
        once. No node's slot is used again before the next pass."""
        roster, passed, self._passed = self.roster, self._passed, {}
        roster.grow(passed)
        trees, positions, nodes = list[int](), list[int](), list[int]()
        for tree, path in passed.items():
            if path and roster.by_tree[tree].admitted:
                trees += [tree] * len(path)
                positions += range(roster.cached[tree], roster.cached[tree] + len(path))
                nodes += path
                roster.advance(tree, len(path))
        if nodes:
            slots = roster.table.slots(np.array(trees), np.array(positions))
            with self._in_the_model():
                self._model.keep(np.array(nodes), slots)

    @contextmanager
    def _in_the_model(self) -> Iterator[None]:
        began = time.monotonic()
        yield
        self.totals["model_seconds"] += time.monotonic() - began
