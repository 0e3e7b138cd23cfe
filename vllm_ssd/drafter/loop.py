"""The drafter's half of the algorithm: move the roots, read the likeliest nodes."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import numpy as np

from vllm_ssd.drafter.constraints import Constrainer
from vllm_ssd.drafter.roster import Roster
from vllm_ssd.drafter.rows import Samplers, lay_out
from vllm_ssd.link.channel import Listener
from vllm_ssd.link.lifetime import beating
from vllm_ssd.link.messages import (
    NAME,
    NEVER,
    NODE,
    SHORT_BACKLOG,
    Add,
    Chore,
    Done,
    Load,
    Message,
    Plan,
    Read,
    Reload,
    Remove,
    Sleep,
    Step,
)
from vllm_ssd.options import Options
from vllm_ssd.policy.grower import Grower
from vllm_ssd.policy.terms import CHILDREN, WAITING, Timing
from vllm_ssd.portable.cores import CoreSwitch
from vllm_ssd.trace import Trace

if TYPE_CHECKING:
    from vllm_ssd.drafter.model import DraftModel

_IDLE_BEAT_SECONDS = 0.5
_CHORE_SECONDS = 300  # After this long, one counts as hung.
_NO_NODES = np.zeros(0, dtype=np.int64)


class Drafter:
    def __init__(self, load: Load, model: "DraftModel", listener: Listener) -> None:
        self._model, self._listener = model, listener
        options, trees = Options.parse(load.options), load.num_slots
        self.grower = Grower(model.limits, options, load.reuse_prefixes)
        self._constraints = Constrainer(load, self.grower.forest)
        self.roster = Roster(
            model.table,
            model.num_blocks,
            model.limits.max_len,
            load.reuse_prefixes,
            self.grower.forest.clear,
        )
        self.seen: Counter[bytes] = Counter()  # Messages, by client.
        self._samplers, self._trace = Samplers(trees), Trace("drafter")
        self._steers = options.saguaro_c < 1
        # For each tree, its client's place in `seen`, and that client's number for it.
        self._clients, self._numbers = np.zeros((2, trees), dtype=np.int64)
        self._width, self._rounds = load.width, Counter[bytes]()
        self._cores = CoreSwitch()
        self._own_cores = cores, threads = self._cores.current
        self._all_cores = cores | set(load.lent_cores), threads + load.lent_threads
        self._is_asked = self._prefill_is_due = self._has_news = False
        self._is_asleep = False

    def run(self, beat: Callable[[], None]) -> None:
        busy = False
        while True:
            beat()
            messages = self._listener.receive(0 if busy else _IDLE_BEAT_SECONDS)
            is_long = any(isinstance(one, Chore) for _, one in messages)
            with beating(beat, _CHORE_SECONDS) if is_long else nullcontext():
                self.follow(messages)
            busy = self.work()

    def work(self) -> bool:
        """Make one pass, if one is wanted. Outcomes are taken in between two calls."""
        began = time.monotonic()
        is_awaited = self._is_asked
        chunks, nodes = self._choose()
        records = self.grower.forest.nodes.take(nodes)
        self._announce(records, idle=not (chunks or len(nodes)))
        if not (chunks or len(nodes)):
            return False
        self._cores.use(self._all_cores if is_awaited else self._own_cores)
        rows = lay_out(chunks, nodes, self.grower.forest, self.roster)
        fan_outs = self.grower.fan_outs(nodes) if self._steers else 0
        with self._trace.span("pass", nodes=len(nodes), rows=len(rows.trees)):
            draws = self._samplers.of(records, fan_outs)
            edits = self._constraints.edits(nodes)
            tokens, probs, supports = self._model.read(rows, draws, edits)
        for tree, count in chunks.items():
            self.roster.advance(tree, count)
        if len(nodes):
            self.grower.add(nodes, tokens, probs)
        timing = Timing(len(rows.trees), time.monotonic() - began, is_awaited)
        self._send(nodes, records, supports, timing)
        return True

    def follow(self, messages: list[tuple[bytes, Message]]) -> None:
        for client, message in messages:
            self.seen[client] += 1
            self._has_news = True
            match message:
                case Add():
                    self._add(client, message)
                case Remove(request):
                    tree = self.roster[client, request].tree
                    self.grower.fell(tree)
                    self._constraints.remove(tree)
                    self.roster.remove((client, request))
                case Step():
                    self._step(client, message)
                case Chore():
                    self._do_chore(message)
                    self._listener.send(client, Done())
        if messages and not self._is_asleep:
            self.roster.make_room()
            self.grower.appraise(list(self.roster.by_tree))

    def _do_chore(self, chore: Chore) -> None:
        self.roster.forget_kv()
        self._is_asleep = isinstance(chore, Sleep)
        if isinstance(chore, Reload):
            self._model.engine.reload(chore.model)
        elif self._is_asleep:
            self._model.engine.sleep()
        else:
            self._model.engine.wake()

    def _add(self, client: bytes, message: Add) -> None:
        tree = self.roster.add(client, message).tree
        self._clients[tree] = list(self.seen).index(client)
        self._numbers[tree] = message.request
        self._samplers.set(tree, message.sampling)
        self._constraints.add(tree, message.tokens, message.constraints)
        self.grower.plant(tree, message.tokens, message.scope)
        self.grower.aim(tree, 0, min(self._width, message.cap), message.gain)

    def _step(self, client: bytes, step: Step) -> None:
        grower, roster, texts = self.grower, self.roster, {}
        for progress in step.requests:
            request = roster[client, progress.request]
            self._samplers.set_seed(request.tree, progress.seed)
            if progress.tokens:
                request.tokens += progress.tokens
                texts[request.tree] = request.tokens
        if texts:
            self._keep(grower.commit(texts))
        for one in step.requests:
            request = roster[client, one.request]
            width = min(step.width, request.cap)
            grower.aim(request.tree, one.served, width, one.gain, one.least, one.keys)
        if not step.width:
            grower.gain[self._clients == list(self.seen).index(client)] = 0
        self._is_asked = any(one.served == WAITING for one in step.requests)
        if not self._is_asked:
            self._rounds[client] += bool(step.requests)
            self._prefill_is_due = True
        grower.terms, self._width = step.terms, step.width or self._width

    def _keep(self, passed: dict[int, list[int]]) -> None:
        """Move the KV of accepted nodes into their requests' blocks."""
        roster = self.roster
        if not self._is_asleep:
            roster.make_room()
        trees, positions, nodes = list[int](), list[int](), list[int]()
        for tree, path in passed.items():
            if path and roster.by_tree[tree].admitted:
                trees += [tree] * len(path)
                positions += range(roster.cached[tree], roster.cached[tree] + len(path))
                nodes += path
                roster.advance(tree, len(path))
        if nodes:
            slots = roster.table.slots(np.array(trees), np.array(positions))
            self._model.keep(np.array(nodes), slots)

    def _choose(self) -> tuple[dict[int, int], np.ndarray]:
        """For some trees, how many committed tokens to read. And the nodes to read."""
        grower, backlog = self.grower, self.roster.backlog
        admitted = backlog < NEVER
        wanted = admitted & (grower.served == WAITING)
        waiting, is_asked, self._is_asked = wanted.any(), self._is_asked, False
        if not waiting:
            wanted = admitted & (grower.gain > 0)
        elif not (is_asked or grower.terms.overlap):
            return {}, _NO_NODES
        is_short = backlog <= (SHORT_BACKLOG if self._model.mixes_rows else 0)
        may_read = waiting or grower.terms.overlap
        is_near = is_short if may_read else backlog <= SHORT_BACKLOG
        (behind,) = (wanted & ~is_near).nonzero()
        # One chunk a round keeps prompts moving when there is never an idle moment.
        if not (len(behind) and (self._prefill_is_due or waiting)):
            ready = wanted & is_short & self._samplers.is_seeded
            ready[self._constraints.unready()] = False
            if len(chosen := grower.choose(ready, self._model.max_nodes, waiting)):
                return self._open(chosen)
        self._prefill_is_due = False
        behind = behind[backlog[behind].argsort(kind="stable")]
        ends = backlog[behind].cumsum().clip(max=self._model.max_tokens)
        counts = zip(behind.tolist(), np.diff(ends, prepend=0).tolist(), strict=True)
        return {tree: count for tree, count in counts if count}, _NO_NODES

    def _open(self, chosen: np.ndarray) -> tuple[dict[int, int], np.ndarray]:
        """A root is read together with the few committed tokens before it."""
        forest, model, chunks = self.grower.forest, self._model, {}
        trees = forest.tree[chosen // forest.children.shape[1]]
        backlogs = self.roster.backlog[trees]
        if backlogs.any():
            fits = (backlogs + 1).cumsum() <= model.max_tokens
            chosen, behind = chosen[fits], fits & (backlogs > 0)
            chunks = dict(np.column_stack((trees, backlogs))[behind].tolist())
        most = min(model.max_tokens - sum(chunks.values()), model.max_nodes)
        room = (most - len(chosen)) * model.mixes_rows
        return chunks, self.grower.open(chosen, room, self._constraints.force)

    def _announce(self, records: np.ndarray, idle: bool) -> None:
        if idle and not self._has_news:
            return
        self._has_news, roster = not idle, self.roster
        behind = [roster.by_tree[tree] for tree in roster.long_backlogs()]
        names = self._named(records, NAME)
        for client, seen, own in self._by_client(records):
            backlogs = {
                one.name[1]: int(roster.backlog[one.tree])
                for one in behind
                if one.name[0] == client
            }
            rounds, usage = self._rounds.pop(client, 0), roster.pool.usage
            plan = Plan(seen, idle, names[own].tobytes(), backlogs, rounds, usage)
            self._listener.send(client, plan)

    def _send(
        self,
        nodes: np.ndarray,
        records: np.ndarray,
        supports: np.ndarray,
        timing: Timing,
    ) -> None:
        found = self._named(records, NODE)
        children = self.grower.forest.children.take(nodes, axis=0)[:, :CHILDREN]
        found["position"] = records["position"]
        found["tokens"], found["chances"] = children["token"], children["chance"]
        for client, seen, own in self._by_client(records):
            read = Read(seen, found[own].tobytes(), supports[own].tobytes(), *timing)
            self._listener.send(client, read)

    def _named(self, records: np.ndarray, kind: np.dtype) -> np.ndarray:
        named = np.empty(len(records), kind)
        named["request"], named["key"] = self._numbers[records["tree"]], records["key"]
        return named

    def _by_client(self, records: np.ndarray) -> Iterator[tuple[bytes, int, Any]]:
        """Each client, its messages seen, and an index of the records that are its."""
        for index, (client, seen) in enumerate(self.seen.items()):
            is_alone = len(self.seen) == 1
            own = ... if is_alone else self._clients[records["tree"]] == index
            yield client, seen, own
