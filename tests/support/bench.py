"""A real draft model and the worker's proposer, taking turns on command."""

import numpy as np
import torch
from msgspec.structs import replace

from support import oracle, stand_in_graphs
from support.models import VOCAB
from vllm_ssd.config.options import Options
from vllm_ssd.control.rule import Setting
from vllm_ssd.drafter.start import model_class
from vllm_ssd.link.messages import Load
from vllm_ssd.measure.wire import Pair

K, SLOTS, MAX_LEN = 4, 6, 160


class Loaded:
    """The draft in vLLM, and in Transformers as the oracle."""

    def __init__(self, path, tree_attention=True, graphs=False):
        import transformers

        from vllm_ssd.drafter.model.engine import DraftEngine

        args = {"model": path, "dtype": "float32", "enforce_eager": True}
        args |= {"max_model_len": MAX_LEN, "gpu_memory_utilization": 0.1}
        args |= {"max_num_batched_tokens": 40, "max_num_seqs": 40}
        self.load = Load(args, Options(), SLOTS, K, 1 << 26, VOCAB, False)
        self.load.tokenizer = {"tokenizer_name": path}
        self.load.grammar_switches = {"disable_any_whitespace": False}
        self.engine = DraftEngine(self.load)
        self.engine.has_tree_attention &= tree_attention
        self.engine.graph_kind = "CUDA" if graphs else None
        if graphs and self.engine.device.type == "cpu":
            stand_in_graphs.install()
        self.oracle = transformers.AutoModelForCausalLM.from_pretrained(path)

    def scores(self, tokens, sampling):
        return oracle.scores(self.oracle, tokens, sampling.temperature, sampling.seed)

    def assert_fresh(self, tokens, draft, sampling):
        noise = sampling.temperature, sampling.seed
        gaps = oracle.shortfall(self.oracle, tokens, draft, *noise)
        assert gaps.max() < 1e-3, (tokens, draft)


class Bench(Pair):
    def __init__(self, loaded, blocks=None, **options):
        options = {"budget": 4, "fallback": "wait", "staged": False} | options
        load = replace(loaded.load, options=Options(**options))
        model = model_class(load.options)(load, loaded.engine)
        model.num_blocks = blocks or model.num_blocks
        with torch.inference_mode():
            self.slowest_pass = model.warm_up()
        self.passes = 0
        self.passes_in_a_wait = None  # After this many, a wait runs out.
        super().__init__(
            load, model, Setting(K, load.options.most_nodes, True, True, 0.0, 100, 100)
        )
        self.proposer._timeout = lambda: 60 if self.passes_in_a_wait is None else 0.1

    def receive(self, timeout=0.0):
        if timeout > 0 and self.passes_in_a_wait != 0:
            self.work(1)
            if self.passes_in_a_wait:
                self.passes_in_a_wait -= 1
        elif timeout > 0:
            self.now += timeout
        return self.replies.take(self.now)

    def work(self, passes=16):
        self.drafter_now = self.now
        with torch.inference_mode():
            for _ in range(passes):
                if not self.one_pass():
                    break
                self.passes += 1

    def live_nodes(self):
        """Each with its tree's request and its whole text."""
        forest, by_tree = self.drafter.grower.forest, self.drafter.roster.by_tree
        for node in forest.nodes_of(np.arange(SLOTS)):
            request, path = by_tree[forest.tree[node]], forest.paths(node[None])[0]
            below = forest.nodes["token"][path[1 : forest.depth[node] + 1]].tolist()
            yield node, request, request.tokens + below
