"""The target verifies random trees, in which the true text lies in side branches."""

import logging
import math
import random
import re
import time
from functools import partial
from itertools import count

import pytest
import torch
from support import stand_in_graphs
from support.engines import (
    DEFAULTS,
    Engine,
    Host,
    RemoteError,
    generate,
    ssd,
    tokens_of,
)
from support.models import VOCAB, lora_adapter, random_prompts
from support.random_trees import compare, hide_in_trees
from support.spare import Spare
from torch.nn.functional import normalize

import vllm_ssd
from vllm_ssd.verify.shapes import shapes_of
from vllm_ssd_kernels.lay_out_trees import DEPTH, PATH

K, TREE = 19, {"shape": "tree"}  # More rows than tree attention takes in one group.
SEEDED = {"temperature": 1, "seed": 5, "max_tokens": 50}
FEATURES = {"enable_lora": True, "max_lora_rank": 8, "reasoning_parser": "test"}
# With little KV and few tokens a step, there are preemptions and mixed batches.
TIGHT = {"max_model_len": 128, "num_gpu_blocks_override": 14}
TIGHT |= {"max_num_batched_tokens": 64, "max_num_seqs": 3}


def worker_of(llm):
    return llm.llm_engine.model_executor.driver_worker.worker


@pytest.fixture(scope="module")
def plain(tiny):
    with Engine(tiny("qwen3"), max_model_len=128, **FEATURES) as engine:
        yield engine


@pytest.fixture(scope="module")
def engine(tiny):
    with Engine(
        tiny("qwen3"), ssd(tiny("qwen3"), K, TREE), **TIGHT, **FEATURES
    ) as engine:
        yield engine


@pytest.mark.parametrize("params", [{}, SEEDED | {"top_p": 0.9}], ids=str)
def test_just_after_the_prompt_and_across_blocks(engine, plain, params):
    for length in (1, 15, 16, 17, 30):
        compare(engine, plain, random_prompts(length), params | {"logprobs": 2})


def test_up_to_max_model_len(engine, plain):
    for length in range(100, 124, 5):
        (output,) = compare(engine, plain, random_prompts(length), {"max_tokens": 99})
        assert length + len(output.outputs[0].token_ids) == 128


def test_a_stop_inside_a_side_branch(engine, plain):
    prompts = random_prompts(9)
    (tokens,) = plain.tokens(prompts, SEEDED)
    hide_in_trees(engine, prompts, [tokens])
    for stop in tokens[3:12]:
        with engine.counting() as grown:
            (ours,) = engine.tokens(prompts, SEEDED | {"stop_token_ids": [stop]})
        assert ours == tokens[: tokens.index(stop) + 1] and grown["accepted_tokens"]


def test_a_cached_prefix_that_came_through_side_branches(engine, plain):
    (output,) = compare(engine, plain, random_prompts(4, seed=7), SEEDED)
    text = output.prompt_token_ids + list(output.outputs[0].token_ids)
    longer = [{"prompt_token_ids": [*text, 77]}]
    (again,) = compare(engine, plain, longer, {"logprobs": 1})
    assert again.num_cached_tokens == 48


def test_preemption_and_prompts_beside_trees(engine, plain):
    before = engine.metric("vllm:num_preemptions")
    compare(engine, plain, random_prompts(3, 70, 9, 40, 20, 5, seed=1), SEEDED)
    assert engine.metric("vllm:num_preemptions") > before


def test_a_request_that_needs_a_chain_gets_one_beside_trees(engine, plain):
    prompts = random_prompts(5, 6, 7, seed=2)
    params = [SEEDED, {"thinking_token_budget": 5, "max_tokens": 20}, SEEDED]
    engine.run(listen)
    for _ in range(2):
        compare(engine, plain, prompts, params)
    assert engine.run(heard) == [
        "SSD verifies chains for requests with a thinking_token_budget."
    ]


def test_each_node_has_the_grammars_mask_for_its_own_path(engine, plain):
    from vllm.sampling_params import StructuredOutputsParams

    grammar = StructuredOutputsParams(regex="([a-c][0-2][x-z]){30}")
    ids = plain.run(
        lambda llm: llm.get_tokenizer().convert_tokens_to_ids([*"abc012xyz"])
    )
    params = SEEDED | {"structured_outputs": grammar, "allowed_token_ids": ids}
    compare(engine, plain, random_prompts(5, 60, 7, seed=2), [params, SEEDED, params])


def test_penalties_and_bans_follow_each_nodes_own_path(engine, plain):
    """Few tokens are allowed, so that a side branch's often recur."""
    prompts = random_prompts(5, 6, 7, seed=2)
    words = [" cat", " dog", " sun", " sea", " red"]
    ids = plain.run(lambda llm: llm.get_tokenizer().encode("".join(words)))
    few = SEEDED | {"allowed_token_ids": ids, "logprobs": 5, "temperature": 2}
    cases = [
        {"frequency_penalty": 2, "presence_penalty": -1},
        {"repetition_penalty": 1.9},
        {"bad_words": [a + b for a in words for b in words[:2]] + [words[2] * 3]},
        {"stop_token_ids": ids[:1], "min_tokens": 30},
    ]
    (free, *_) = plain.tokens(prompts, few)
    for case in cases:
        (ours, *_) = compare(engine, plain, prompts, [few | case, few | case, SEEDED])
        assert tokens_of([ours]) != [free]


def set_chunk_bytes(llm, size):
    from vllm.v1.worker.gpu.spec_decode import rejection_sampler

    before, rejection_sampler.MAX_CHUNK_BYTES = rejection_sampler.MAX_CHUNK_BYTES, size
    return before


def test_a_step_that_is_sampled_in_chunks(engine, plain):
    usual = engine.run(set_chunk_bytes, 4 * VOCAB * (K + 1))
    params = SEEDED | {"logprobs": 2, "frequency_penalty": 1}
    compare(engine, plain, random_prompts(5, 6, 7, seed=3), params)
    engine.run(set_chunk_bytes, usual)


def set_logprobs_mode(llm, mode):
    worker_of(llm).model_runner.sampler.logprobs_mode = mode


def test_processed_logprobs_follow_the_path(engine, plain):
    for one in (engine, plain):
        one.run(set_logprobs_mode, "processed_logprobs")
    compare(
        engine, plain, random_prompts(5), SEEDED | {"logprobs": 2, "temperature": 2}
    )
    for one in (engine, plain):
        one.run(set_logprobs_mode, "raw_logprobs")


def test_an_adapter(engine, plain, tmp_path):
    adapters = [lora_adapter(tmp_path), None]
    compare(engine, plain, random_prompts(6, 7), SEEDED, lora_request=adapters)


def errors_of_random_trees(llm):
    """For each node, how far it is from vLLM's own pass over its path."""
    from vllm import SamplingParams

    from vllm_ssd.compat.rehearsal import Rehearsal

    worker, rng, errors = worker_of(llm), random.Random(0), []
    trees = worker.model_runner.speculator._shape.trees
    rehearsal = Rehearsal(worker, 64, SamplingParams(allowed_token_ids=[9], seed=0))
    for length in (1, 16, 37):
        prompt, draft = (rng.sample(range(9999), n) for n in (length, K))
        parents = [rng.randint(max(0, row - 4), row) for row in range(K)]
        (shape,) = shapes_of(torch.tensor([parents]).numpy())
        with torch.inference_mode():
            rehearsal.prefill(prompt)
            trees.shapes.by_slot[rehearsal.slot].copy_(torch.from_numpy(shape))
            for row, ours in enumerate(rehearsal.decode(length, draft)):
                path = shape[row, PATH + 1 :][: shape[row, DEPTH]]
                text = [*prompt, 9, *(draft[index - 1] for index in path)]
                errors.append(float((rehearsal.prefill(text)[-1] - ours).abs().max()))
    rehearsal.finish()
    llm.reset_prefix_cache()  # Its blocks have been overwritten.
    return errors


def test_each_node_agrees_with_a_pass_over_its_path_alone(engine):
    errors = engine.run(errors_of_random_trees)
    assert len(errors) == 3 * (K + 1) and max(errors) < 1e-3


def listen(llm):
    llm.heard = []
    handler = logging.Handler()
    handler.emit = lambda record: llm.heard.append(record.getMessage())
    logging.getLogger("vllm.ssd").handlers = [handler]


def heard(llm):
    return [line for line in llm.heard if "chains" in line]


def start_again(llm, fault):
    """The start-up check with a fault. Gives whether trees survive it."""
    from vllm_ssd.compat.rehearsal import Rehearsal
    from vllm_ssd.verify import trees

    attention, keep, run = trees.tree_attention, trees.keep_paths, Rehearsal._run
    rows_struck = count()

    def disturbed(rehearsal, step, rows):
        hidden = run(rehearsal, step, rows)
        if fault == "rounding":  # Two passes then differ by about 13%.
            noise = normalize(torch.randn_like(hidden))
            return hidden + 0.09 * hidden.norm(dim=1, keepdim=True) * noise
        if step.scheduled_spec_decode_tokens:
            hidden[next(rows_struck) if fault == "experts" else -1] *= -1
        return hidden

    def sees_its_siblings(query, cache, layout, *args):
        earlier = torch.arange(len(query), device=query.device)
        chain = {"shared_len": layout.shared_len + earlier + 1, "own_len": 0 * earlier}
        attention(query, cache, layout._replace(**chain), *args)

    match fault:
        case "mask":
            trees.tree_attention = sees_its_siblings
        case "kv":
            trees.keep_paths = lambda *args: None
        case "crash":
            trees.tree_attention = None
        case "rounding" | "experts" | "one row":
            Rehearsal._run = disturbed
    worker = worker_of(llm)
    with worker.model_runner.speculator.around_warm_up(worker):
        pass
    trees.tree_attention, trees.keep_paths, Rehearsal._run = attention, keep, run
    llm.reset_prefix_cache()
    return worker.model_runner.speculator._shape.trees is not None


@pytest.mark.parametrize("noise", ["rounding", "experts"])
def test_a_models_own_noise_does_not_trip_the_start_up_check(engine, noise):
    assert engine.run(start_again, noise)


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        *((fault, "differ") for fault in ("mask", "kv", "one row")),
        ("crash", "TypeError"),
    ],
)
def test_a_fault_trips_the_start_up_check(engine, plain, fault, words):
    engine.run(listen)
    assert not engine.run(start_again, fault)
    (warning,) = engine.run(heard)
    assert words in warning
    prompts = random_prompts(8)
    assert engine.tokens(prompts, SEEDED) == plain.tokens(prompts, SEEDED)
    assert engine.run(start_again, None)


def start_with(llm, feature):
    """Gives what a fresh engine would log of it, with the default shape."""
    from vllm_ssd.config.options import Options
    from vllm_ssd.verify.shape import Shape

    worker = worker_of(llm)
    runner, config = worker.model_runner, worker.vllm_config
    layer = next(iter(config.compilation_config.static_forward_context.values()))
    listen(llm)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(config.speculative_config, "ssd_options", Options())
        if feature == "processors":
            new = type("New", (), {"__module__": "vllm.models.new"})
            patch.setattr(runner.sampler, "logits_processors", [new()])
        elif feature == "layers":
            patch.setattr(layer.impl, "chunk_lookback", 1, raising=False)
        else:
            patch.setattr("vllm.envs.VLLM_BATCH_INVARIANT", True)
        with (shape := Shape(config)).checked(worker, runner.req_states):
            assert shape.trees is None
    return heard(llm)


@pytest.mark.parametrize("feature", ["processors", "layers", "INVARIANT"])
def test_what_the_check_would_miss_gets_chains(engine, feature):
    (line,) = engine.run(start_with, feature)
    assert feature in line


def start_with_timings(llm, delay_beyond, quiet_every=math.inf):
    """Tree attention is slowed past that context, except in every so many passes. Gives
    if trees stay, and the log."""
    from vllm_ssd.config.options import Options
    from vllm_ssd.verify import cost, trees
    from vllm_ssd.verify.shape import Shape

    worker, attention = worker_of(llm), trees.tree_attention
    runner, config = worker.model_runner, worker.vllm_config
    forward, passes = runner.model.forward, 0

    def slow_attention(query, cache, layout, *args):
        is_slow = layout.shared_len.max() > delay_beyond and passes % quiet_every
        time.sleep(0.05 * bool(is_slow))
        attention(query, cache, layout, *args)

    def slow_model(*args, **kwargs):
        nonlocal passes
        passes += 1
        time.sleep(0.1)
        return forward(*args, **kwargs)

    listen(llm)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(config.speculative_config, "ssd_options", Options())
        patch.setattr(cost, "timings", delay_beyond and cost.real_timings)
        patch.setattr(trees, "tree_attention", slow_attention)
        patch.setattr(runner.model, "forward", slow_model)
        with (shape := Shape(config)).checked(worker, runner.req_states):
            kept = runner.rejection_sampler.trees is shape.trees is not None
    said = [line for line in llm.heard if "SSD verifies" in line]
    start_again(llm, None)
    return kept, said


@pytest.mark.skipif(torch.cuda.is_available(), reason="it slows only the host")
@pytest.mark.parametrize(("delay_beyond", "shape"), [(999, "trees"), (99, "chains")])
def test_trees_are_kept_only_if_their_kernels_keep_up(engine, delay_beyond, shape):
    kept, (line,) = engine.run(start_with_timings, delay_beyond)
    assert kept == (shape == "trees") and line.startswith(f"SSD verifies {shape}")
    times = re.findall(r"([\d.]+) ms against ([\d.]+) ms at a context of (\d+)", line)
    assert [context for *_, context in times] == ["29", "119"]
    assert kept or float(times[1][0]) > 200


@pytest.mark.skipif(torch.cuda.is_available(), reason="it slows only the host")
def test_a_machine_that_is_mostly_busy_at_start_up_keeps_its_trees(engine):
    kept, _ = engine.run(start_with_timings, 99, 3)
    assert kept


def test_a_timing_that_fails_costs_only_the_trees(engine):
    kept, (line,) = engine.run(start_with_timings, 0)  # That makes `timings` a number.
    assert not kept and "since timing trees failed: TypeError" in line


def with_graphs(llm, is_broken):
    """Warms up again with stand-in graphs. Gives, for each capture, if it had trees."""
    from vllm_ssd.verify.trees import _views

    worker, captures = worker_of(llm), []
    runner, shape = worker.model_runner, worker.model_runner.speculator._shape
    capture = stand_in_graphs.for_target(runner, rows=8, requests=[1, 4])
    runner.capture_model = lambda: captures.append(bool(shape.trees)) or capture()
    with worker.model_runner.speculator.around_warm_up(worker):
        runner.capture_model()
        if is_broken:  # The graphs go on reading the buffer that they were given.
            tables = shape.trees._tables
            tables = tables._replace(own_slots=tables.own_slots.clone())
            shape.trees._tables, shape.trees._views = tables, partial(_views, tables)
    return captures


def replays(llm):
    graphs = worker_of(llm).model_runner.cudagraph_manager.graphs
    return {shape.num_reqs: graph.replays for shape, graph in graphs.items()}


@pytest.mark.skipif(torch.cuda.is_available(), reason="the graphs are stand-ins")
def test_through_graphs_with_padding(tiny, plain):
    spec = ssd(tiny("qwen3"), 7, TREE | {"fallback": "wait"})
    with Engine(tiny("qwen3"), spec, async_scheduling=True) as engine:
        assert engine.run(with_graphs, False) == [True]
        assert engine.run(replays) == {1: 2, 4: 0}
        params = [SEEDED | {"max_tokens": n, "logprobs": 1} for n in (20, 30, 70)]
        compare(engine, plain, random_prompts(3, 30, 14), params)
        assert min(engine.run(replays).values()) > 3
        assert engine.run(with_graphs, True) == [True, False]


@pytest.mark.long
def test_a_sliding_window(tiny):
    model = tiny("windowed")
    with Engine(model) as plain, Engine(model, ssd(model, 40, TREE)) as engine:
        compare(engine, plain, random_prompts(3, 23, 60), SEEDED | {"logprobs": 1})


def on_a_newer_vllm(model):
    from vllm import LLM

    from vllm_ssd.compat import versions

    versions.version, said = lambda name: "0.99.0", []
    # vLLM replaces the handlers as it starts, but not the filters.
    logging.getLogger("vllm.ssd").addFilter(lambda line: said.append(line.getMessage()))
    Spare()
    llm = LLM(model, speculative_config=ssd(model), **DEFAULTS)
    llm.heard = said
    return llm


def has_vllms_attention(llm):
    runner = worker_of(llm).model_runner
    layers = runner.vllm_config.compilation_config.static_forward_context.values()
    is_wrapped = ["forward" in vars(layer.impl) for layer in layers]
    return is_wrapped == [False] * 2 and "prepare_attn" not in vars(runner.model_state)


@pytest.mark.slow
def test_a_newer_vllm_gets_chains_and_plains_tokens(tiny, plain):
    model, prompts = tiny("qwen3"), random_prompts(8, 30)
    with Host(lambda: on_a_newer_vllm(model)) as host:
        ours = tokens_of(host.run(generate, prompts, SEEDED))
        stats, said = host.run(vllm_ssd.stats), host.run(heard)
        assert host.run(has_vllms_attention)
    assert ours == plain.tokens(prompts, SEEDED)
    assert stats["side_tokens"] == 0 and stats["accepted_tokens"] > 50
    assert "vLLM 0.99.0 is newer" in said[0]


def test_a_forced_tree_that_cannot_be_had_is_an_error(tiny):
    with pytest.raises(RemoteError, match="cannot be 'tree' with a max_model_len"):
        Engine(tiny("qwen3"), ssd(tiny("qwen3"), 2, TREE), max_model_len=7)
