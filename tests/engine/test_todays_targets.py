"""Trees on hybrids, sinks, soft-capping, shared KV and FP8, against plain vLLM, and
plain vLLM against Transformers."""

import random
from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace

import pytest
import torch
from support import stand_in_graphs, todays_models
from support.engines import (
    DEFAULTS,
    Engine,
    Host,
    generate,
    proposer_of,
    speculator_of,
    ssd,
    tokens_of,
)
from support.models import random_prompts
from support.random_trees import assert_same, compare, hide_in_trees
from support.spare import Spare

import vllm_ssd

pytestmark = pytest.mark.slow
long = pytest.mark.long

ARGS = {"max_num_batched_tokens": 64, "max_num_seqs": 3, "max_model_len": 160}
SEEDED = {"temperature": 1, "seed": 5, "max_tokens": 50, "logprobs": 2}
TREE = {"shape": "tree"}
HYBRID = "qwen3_5"
NAMES = [
    HYBRID,
    pytest.param("gpt_oss", marks=long),
    *(pytest.param(name, marks=long) for name in ("qwen3_5_moe", "qwen3_5+vision")),
    *(pytest.param(name, marks=long) for name in ("gemma2", "gemma3", "gemma4")),
    *(pytest.param(f"{name}+vision", marks=long) for name in ("gemma3", "ministral3")),
]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @cache
    def path(name, few=False):
        return todays_models.save(name, tmp_path_factory.mktemp("model"), few)

    return path


def draft_for(name, saved):
    """The target itself, unless it has a recurrent state."""
    return saved("gpt_oss" if name.startswith(HYBRID) else name)


@pytest.fixture(scope="module", params=NAMES)
def pair(request, saved):
    name = request.param
    # Only the tiny Qwen comes with an image processor.
    args = ARGS | {
        "language_model_only": name in ("gemma3+vision", "ministral3+vision")
    }
    own = {"num_gpu_blocks_override": 90}
    if not name.startswith(HYBRID):  # By default, vLLM caches no window of an answer.
        own = {"prefix_cache_retention_interval": None}
    spec = ssd(draft_for(name, saved), 7, TREE)
    with (
        Engine(saved(name), **args) as plain,
        Engine(saved(name), spec, **args | own) as engine,
    ):
        yield SimpleNamespace(name=name, path=saved(name), plain=plain, engine=engine)


def only(pair, *names):
    if pair.name not in names:
        pytest.skip(f"it is for {', '.join(names)}")


def assert_is_transformers(path, output, **inputs):
    import transformers

    has_vision = hasattr(transformers.AutoConfig.from_pretrained(path), "vision_config")
    kind = "ImageTextToText" if has_vision else "CausalLM"
    model = getattr(transformers, f"AutoModelFor{kind}").from_pretrained(
        path, attn_implementation="eager"
    )
    answer = output.outputs[0]
    text = torch.tensor([[*output.prompt_token_ids, *answer.token_ids[:-1]]])
    if inputs:
        inputs["mm_token_type_ids"] = (text == todays_models.IMAGE_PAD).int()
    logits = model(text, logits_to_keep=len(answer.token_ids), **inputs).logits[0]
    for expected, row in zip(logits.log_softmax(-1), answer.logprobs, strict=True):
        ours = {token: one.logprob for token, one in row.items()}
        assert ours == pytest.approx({t: expected[t].item() for t in ours}, abs=1e-3)
        assert int(expected.argmax()) in ours


def test_plain_equals_transformers(pair):
    for output in pair.plain.generate(random_prompts(1, 23, 100), SEEDED):
        assert_is_transformers(pair.path, output)


def test_the_drafter_computes_the_same_model(pair):
    """This comes before any test that replaces the drafts."""
    if pair.name.startswith(HYBRID):
        pytest.skip("a draft cannot be recurrent")
    prompts = random_prompts(5, 70, seed=9)
    with pair.engine.counting() as grown:
        ours = pair.engine.generate(prompts, SEEDED)
    assert_same(ours, pair.plain.generate(prompts, SEEDED))
    assert grown["accepted_tokens"] > 70


@pytest.mark.parametrize("temperature", [0, 1])
def test_truth_in_side_branches(pair, temperature):
    for length in (1, 15, 16, 30):
        prompts = random_prompts(length, seed=temperature)
        compare(pair.engine, pair.plain, prompts, SEEDED | {"temperature": temperature})


def test_prompts_in_chunks_beside_trees(pair):
    prompts = random_prompts(3, 100, 9, 70, 20, seed=2)
    lengths = [SEEDED | {"max_tokens": n} for n in (55, 20, 11, 30, 40)]
    compare(pair.engine, pair.plain, prompts, lengths)


def second_turns(pair, seed):
    """Each begins in another block of the first answer, as far as the cache has it."""
    prompts = random_prompts(4, seed=seed)
    (first,) = compare(pair.engine, pair.plain, prompts, SEEDED | {"max_tokens": 70})
    text = first.prompt_token_ids + list(first.outputs[0].token_ids)
    turns = [{"prompt_token_ids": [*text[:end], 77]} for end in (74, 50, 35)]
    return [compare(pair.engine, pair.plain, [turn], SEEDED)[0] for turn in turns]


def test_a_second_turn_reuses_what_came_through_side_branches(pair):
    turns = second_turns(pair, seed=3)
    assert turns[0].num_cached_tokens == 64
    assert_is_transformers(pair.path, turns[0])


def test_preemption(pair):
    only(pair, HYBRID)
    before = pair.engine.metric("vllm:num_preemptions")
    prompts = random_prompts(3, 40, 9, 20, seed=4)
    compare(pair.engine, pair.plain, prompts, SEEDED | {"max_tokens": 110})
    assert pair.engine.metric("vllm:num_preemptions") > before


def test_an_image_shifts_the_nodes_positions(pair):
    only(pair, "qwen3_5+vision")
    from PIL import Image
    from transformers import AutoImageProcessor

    image = Image.effect_mandelbrot((96, 128), (-2, -1, 1, 1), 50).convert("RGB")
    text = f"See {''.join(todays_models.IMAGE_TOKENS[:3])} and say"
    prompts = [{"prompt": text, "multi_modal_data": {"image": image}}]
    (output,) = compare(pair.engine, pair.plain, prompts, SEEDED)
    assert output.prompt_token_ids.count(todays_models.IMAGE_PAD) == 12
    pixels = AutoImageProcessor.from_pretrained(pair.path)(image, return_tensors="pt")
    assert_is_transformers(pair.path, output, **pixels)


def put_in(llm, fault):
    from vllm_ssd.verify import recurrence, trees
    from vllm_ssd_kernels import delta_net

    def as_a_chain(name):
        kernel = getattr(delta_net, name)

        def faulty(*args):
            *_, layout = (one for one in args if type(one) is delta_net.StateLayout)
            rows = torch.cat([torch.arange(n) - 1 for n in layout.starts.diff()])
            wrong = layout._replace(parents=rows)
            return kernel(*(wrong if one is layout else one for one in args))

        patch.setattr(delta_net, name, faulty)

    def keeps_only(columns):
        keep = delta_net.keep_paths

        def faulty(caches, *args):
            if (caches.layers[0].shape[2] > 1) == columns:
                keep(caches, *args)

        patch.setattr(delta_net, "keep_paths", faulty)

    llm.patch = patch = pytest.MonkeyPatch()
    scoring_of, keep = trees.scoring_of, recurrence.Recurrence.keep
    match fault:
        case "parent state":
            as_a_chain("tree_recurrence_torch")
        case "window":
            as_a_chain("tree_conv_torch")
        case "kept state" | "kept window":
            keeps_only(columns=fault == "kept state")
        case "state at a block's end":
            patch.setattr(
                recurrence.Recurrence,
                "keep",
                lambda self, accepted, at: keep(self, accepted, at * 0),
            )
        case "sinks" | "cap":
            lost = {fault: None if fault == "sinks" else 0.0}
            patch.setattr(trees, "scoring_of", lambda x: scoring_of(x)._replace(**lost))


@contextmanager
def broken(engine, fault):
    engine.run(put_in, fault)
    try:
        yield
    finally:
        engine.run(lambda llm: (llm.patch.undo(), llm.reset_prefix_cache()))


def start_up_fault(llm):
    from vllm_ssd.verify.check import disagreement

    worker = llm.llm_engine.model_executor.driver_worker.worker
    return disagreement(worker, worker.model_runner.speculator._shape.trees, 64)


_RECURRENT_FAULTS = "parent state", "window", "kept state", "kept window"
FAULTS = {"gpt_oss": ["sinks"], "gemma2": ["cap"]} | dict.fromkeys(
    (HYBRID, "qwen3_5_moe", "qwen3_5+vision"), _RECURRENT_FAULTS
)


@pytest.mark.skipif(torch.cuda.is_available(), reason="it breaks the kernels' twins")
def test_each_fault_shows_here_and_at_start_up(pair):
    only(pair, *FAULTS)
    for fault in FAULTS[pair.name]:
        with broken(pair.engine, fault):
            with pytest.raises(AssertionError, match="plain's"):
                compare(pair.engine, pair.plain, random_prompts(15, seed=5), SEEDED)
            assert "differ" in pair.engine.run(start_up_fault), fault


def test_a_state_lost_at_a_blocks_end_shows_in_the_second_turn(pair):
    only(pair, HYBRID)
    with broken(pair.engine, "state at a block's end"):
        compare(pair.engine, pair.plain, random_prompts(4, seed=6), {"max_tokens": 9})
        with pytest.raises(AssertionError, match="plain's"):
            second_turns(pair, seed=7)


def change_the_width_each_step(llm):
    rng, widths = random.Random(0), []
    llm.widths = widths

    def end_step(batch):
        widths.append(rng.choice([0, 0, 1, 3, 7, 7, 7]))
        return widths[-1]

    proposer_of(llm).rule.end_step = end_step


def capture_graphs(llm):
    worker = llm.llm_engine.model_executor.driver_worker.worker
    runner, config = worker.model_runner, worker.vllm_config
    capture = stand_in_graphs.for_target(runner, rows=8, requests=[1, 4])
    # A recurrent layer's metadata keeps its addresses only in an engine with graphs.
    config.compilation_config.cudagraph_mode = runner.cudagraph_manager.cudagraph_mode
    for groups in runner.attn_groups:
        for group in groups:
            group.create_metadata_builders(config, runner.device)
    with runner.speculator.around_warm_up(worker):
        capture()


def replays(llm):
    worker = llm.llm_engine.model_executor.driver_worker.worker
    graphs = worker.model_runner.cudagraph_manager.graphs.values()
    return [graph.replays for graph in graphs]


@pytest.mark.parametrize("caches_prefixes", [True, pytest.param(False, marks=long)])
def test_a_width_that_changes_under_async_scheduling(pair, saved, caches_prefixes):
    only(pair, HYBRID)
    args = ARGS | {"max_num_seqs": 4, "enable_prefix_caching": caches_prefixes}
    spec = ssd(draft_for(HYBRID, saved), None)
    with Engine(pair.path, spec, async_scheduling=True, **args) as engine:
        engine.tokens(random_prompts(2), {"max_tokens": 2})  # This resets the rule.
        engine.run(change_the_width_each_step)
        prompts, params = random_prompts(3, 70, 14), SEEDED | {"max_tokens": 80}
        compare(engine, pair.plain, prompts, params)
        assert {*engine.run(lambda llm: llm.widths)} == {0, 1, 3, 7}


@long
@pytest.mark.skipif(torch.cuda.is_available(), reason="the graphs are stand-ins")
def test_through_graphs_with_padding(pair, saved):
    only(pair, HYBRID)
    spec = ssd(draft_for(HYBRID, saved), 7, TREE | {"fallback": "wait"})
    args = ARGS | {"max_num_seqs": 4}
    with Engine(pair.path, spec, async_scheduling=True, **args) as engine:
        engine.run(capture_graphs)
        params = [SEEDED | {"max_tokens": n} for n in (20, 30, 70)]
        compare(engine, pair.plain, random_prompts(3, 30, 14), params)
        assert min(engine.run(replays)) > 3


@long
def test_a_prompt_of_one_token_that_arrives_beside_drafts(pair, saved):
    """At a fixed width vLLM would pad it with drafts, which a new state cannot undo."""
    only(pair, HYBRID)
    spec = ssd(draft_for(HYBRID, saved), 3, TREE | {"fallback": "wait"})
    params = [SEEDED | {"max_tokens": n} for n in (60, 9, 20)]
    with Engine(pair.path, spec, **ARGS | {"max_num_seqs": 2}) as engine:
        compare(engine, pair.plain, random_prompts(5, 6, 1), params)


@long
@pytest.mark.skipif(torch.cuda.is_available(), reason="it changes the CPU's backend")
def test_a_backend_that_splits_the_blocks(pair):
    only(pair, "gpt_oss")

    def build():
        from vllm import LLM

        from vllm_ssd.portable.attention import PortableBackend

        PortableBackend.get_supported_kernel_block_sizes = lambda *args: [16]
        Spare()
        spec = ssd(path, 7, TREE)
        return LLM(
            path, speculative_config=spec, **DEFAULTS | ARGS | {"block_size": 32}
        )

    def page_size(llm):
        return speculator_of(llm)._shape.trees._caches[0][1].layers[0].shape[2]

    path, engine = pair.path, Engine.__new__(Engine)
    Host.__init__(engine, build)
    with engine:
        compare(engine, pair.plain, random_prompts(5, 70), SEEDED)
        assert engine.run(page_size) == 16


@long
@pytest.mark.parametrize("kind", ["fp8", "fp8_e5m2"])
def test_an_fp8_cache(saved, kind):
    path, args = saved("gemma3"), ARGS | {"kv_cache_dtype": kind}
    spec = ssd(path, 7, TREE, kv_cache_dtype=kind)
    prompts = random_prompts(5, 70)
    with Engine(path, **args) as plain, Engine(path, spec, **args) as engine:
        with engine.counting() as grown:
            engine.generate(prompts, SEEDED)
        assert grown["accepted_tokens"] > 70
        # A key that lies between two 8-bit numbers may round either way.
        (output, _) = compare(engine, plain, prompts, SEEDED, tolerance=0.05)
    with pytest.raises(AssertionError):  # So the cache did round.
        assert_is_transformers(path, output)


@long
@pytest.mark.parametrize("name", [HYBRID, "qwen3_5_moe", "gemma4"])
def test_compiled_and_in_bfloat16(saved, name):
    """Rounding may change a token here, so only the first few steps are compared."""
    spec = ssd(draft_for(name, saved), 7, TREE, enforce_eager=True)
    args = ARGS | {"enforce_eager": False, "dtype": "bfloat16"}
    prompts, params = random_prompts(5, 70), SEEDED | {"max_tokens": 12}
    with Engine(saved(name), spec, spare=False, **args) as engine:
        alone = engine.generate(prompts, params | {"extra_args": {"ssd": 0}})
        hide_in_trees(engine, prompts, tokens_of(alone))
        with engine.counting() as grown:
            ours = engine.tokens(prompts, params)
    assert [one[:4] for one in ours] == [one[:4] for one in tokens_of(alone)]
    assert grown["accepted_tokens"] > 4


def side_branches_taken(llm, prompts, params):
    from vllm_ssd.compat.target import Target

    trees, taken = speculator_of(llm)._shape.trees, []

    def keep_and_note():
        trees.keep_accepted()
        if (paths := trees.accepted_paths) is not None:
            taken.extend(path != list(range(len(path))) for path in paths.tolist())

    Target(llm.llm_engine.model_executor.driver_worker).hook_commit(keep_and_note)
    return generate(llm, prompts, params), sum(taken), vllm_ssd.stats(llm)


def real_timings(llm):
    from vllm_ssd.compat.target import Target
    from vllm_ssd.verify import cost

    worker = llm.llm_engine.model_executor.driver_worker.worker
    shape, target = speculator_of(llm)._shape, Target(worker)
    trees = shape.trees
    return cost.real_timings(
        worker, 64, lambda ours: shape._use(target, trees if ours else None)
    )


def capacity(llm):
    """How many requests of the longest kind the cache holds."""
    from vllm.v1.core.kv_cache_utils import get_max_concurrency_for_kv_cache_config

    runner = llm.llm_engine.model_executor.driver_worker.model_runner
    return get_max_concurrency_for_kv_cache_config(
        runner.vllm_config, runner.kv_cache_config
    )


@long
@pytest.mark.parametrize("name", [HYBRID, "qwen3_5+vision", "gemma4"])
def test_a_target_with_its_own_head(saved, tmp_path, name):
    path, spec = saved(name, few=True), {"method": "ssd"}
    if name == "gemma4":
        spec["model"] = todays_models.save_assistant(tmp_path)
    else:
        todays_models.add_mtp_layer(path)
    prompts = random_prompts(5, 17, 70)
    params = [SEEDED | {"temperature": t} for t in (0, 1, 1)]
    with Engine(path, **ARGS) as plain, Engine(path, spec, **ARGS) as engine:
        expected = plain.generate(prompts, params)
        ours, taken, stats = engine.run(side_branches_taken, prompts, params)
        requests, timings = engine.run(capacity), engine.run(real_timings)
    assert_same(ours, expected)
    assert [one.context for one in timings if one.ours and one.vllms] == [37, 151]
    assert taken > 3 and stats["drafter_tokens"]
    if name == HYBRID:
        stock = {"method": "mtp", "num_speculative_tokens": 7}
        with Engine(path, stock, **ARGS) as engine:
            assert requests >= engine.run(capacity) > 1
            assert_same(engine.generate(prompts[:1], params[:1]), expected[:1])
