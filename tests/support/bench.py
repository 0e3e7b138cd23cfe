"""A real drafter and the worker's client in one process, taking turns on command."""

import itertools
import socket
from types import SimpleNamespace

import torch

from support import oracle
from support.models import VOCAB
from vllm_ssd.link import notes
from vllm_ssd.link.channel import Channel
from vllm_ssd.link.client import DrafterClient
from vllm_ssd.link.messages import Load, Ready, ToDrafter, ToWorker
from vllm_ssd.link.supervisor import Connection
from vllm_ssd.link.table import Table
from vllm_ssd.options import Options
from vllm_ssd.trace import Trace

K, SLOTS, MAX_LEN = 4, 6, 160


class Loaded:
    """The draft in vLLM, and in Transformers as the oracle."""

    def __init__(self, path, branch_attention=True, static=False):
        import transformers

        from vllm_ssd.drafter.engine import DraftEngine

        args = {"model": path, "dtype": "float32", "enforce_eager": True}
        args |= {
            "max_model_len": MAX_LEN,
            "max_num_batched_tokens": 32,
            "max_num_seqs": 32,
        }
        self.load = Load(
            engine_args=args | {"gpu_memory_utilization": 0.1},
            options={},
            num_slots=SLOTS,
            draft_len=K,
            max_budget=8,
            max_kv_bytes=1 << 26,
            vocab_size=VOCAB,
            use_fp64_gumbel=False,
            reuse_prefixes=True,
        )
        self.engine = DraftEngine(self.load)
        self.engine.has_branch_attention &= branch_attention
        self.static = static
        self.oracle = transformers.AutoModelForCausalLM.from_pretrained(path)

    def scores(self, tokens, sampling):
        return oracle.scores(self.oracle, tokens, sampling.temperature, sampling.seed)

    def assert_fresh(self, tokens, draft, sampling):
        noise = sampling.temperature, sampling.seed
        gaps = oracle.shortfall(self.oracle, tokens, draft, *noise)
        assert gaps.max() < 1e-3, (tokens, draft)


class Bench:
    def __init__(self, loaded, blocks=None, options=None):
        from msgspec.structs import replace

        from vllm_ssd.drafter.model import DraftModel
        from vllm_ssd.drafter.static import StaticModel

        self.load = replace(loaded.load, options={"budget": 8} | (options or {}))
        if self.load.options.get("verify") == "ratio":
            self.load = replace(self.load, note_words=notes.LONG)
        self.model = (StaticModel if loaded.static else DraftModel)(
            self.load, loaded.engine
        )
        self.generations = itertools.count(1)
        self.model.num_blocks = blocks or self.model.num_blocks
        self.table = Table.create(*self.load.table_shape)
        self.supervisor = SimpleNamespace(table=self.table, connection=None, restarts=0)
        waits = Options(fallback="wait")
        self.client = DrafterClient(self.supervisor, waits, VOCAB, Trace("target"))
        self.passes_in_a_wait = None  # No limit.
        self.restart()

    def restart(self):
        from vllm_ssd.drafter.loop import Drafter

        ours, theirs = socket.socketpair()
        self.table.clear()
        self._inbox, channel = Channel(theirs, ToDrafter), Channel(ours, ToWorker)
        self.drafter = Drafter(self.load, self.model, self.table, self._inbox)
        self.supervisor.connection = Connection(0, channel, Ready("", 0.0))
        receive = channel.receive

        def work_while_the_worker_waits(timeout=0.0):
            if timeout > 0:
                done = self.work(self.passes_in_a_wait)
                if self.passes_in_a_wait is not None:
                    self.passes_in_a_wait -= done
            return receive(0)

        channel.receive = work_while_the_worker_waits

    def work(self, passes=None):
        done = 0
        with torch.inference_mode():
            while passes is None or done < passes:
                self.drafter.follow(self._inbox.receive())
                done += 1
                if not self.drafter.work():
                    break
                assert done < 2000, "the drafter is going round in circles"
        return done

    def delay(self, passes):
        """The next wait runs out after this many passes; None is never."""
        self.passes_in_a_wait = passes
        self.client._options = Options(timeout_ms=60_000 if passes is None else 2)
