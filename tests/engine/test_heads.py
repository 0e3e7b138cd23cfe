"""Each family of vLLM's heads under `ssd`, against plain vLLM and the stock method."""

import re
from functools import cache

import pytest
import torch
from safetensors.torch import load_file
from support.engines import Engine, generate, speculator_of, tokens_of
from support.heads import FAMILIES, FEW, save_head, save_target
from support.models import VOCAB, random_prompts
from support.versions import IS_0_35

from vllm_ssd.worker import metrics

pytestmark = pytest.mark.slow

ARGS = {"max_num_batched_tokens": 64, "max_num_seqs": 4}
PROMPTS = random_prompts(5, 17, 70)
DEPTH = 4
GREEDY = {"max_tokens": 48, "logprobs": 2}
SAMPLED = GREEDY | {"temperature": 1, "seed": 3}
REPEATING = GREEDY | {"allowed_token_ids": FEW[:1]}


@pytest.fixture(scope="module")
def targets(tiny, tmp_path_factory):
    @cache
    def target(mtp):
        source = tiny("qwen2" if mtp else "qwen3", num_hidden_layers=4)
        return save_target(source, tmp_path_factory.mktemp("target") / "few", mtp)

    return target


@pytest.fixture(scope="module")
def plain(targets):
    """One engine for each target."""
    engines = {}

    def answer(target, prompts, params):
        if target not in engines:
            engines[target] = Engine(target, **ARGS)
        return engines[target].generate(prompts, params)

    yield answer
    for engine in engines.values():
        engine.close()


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(family, marks=() if family == "eagle3" else pytest.mark.long)
        for family in FAMILIES
    ],
)
def pair(request, targets, tmp_path_factory):
    """The family, the target, and the keys that name the head."""
    family, target = request.param, targets(request.param == "mtp")
    if family == "mtp":
        return family, target, {}
    path = tmp_path_factory.mktemp("drafts") / "head"  # The name says nothing.
    return family, target, {"model": save_head(family, path, target)}


@pytest.fixture(scope="module", params=[False, True], ids=["sync", "async"])
def engine(request, pair):
    _, target, keys = pair
    spec = {"method": "ssd", **keys}
    with Engine(target, spec, async_scheduling=request.param, **ARGS) as engine:
        yield engine


def assert_same(ours, theirs):
    assert tokens_of(ours) == tokens_of(theirs)
    for a, b in zip(ours, theirs, strict=True):
        for x, y in zip(a.outputs[0].logprobs, b.outputs[0].logprobs, strict=True):
            values = [{token: one.logprob for token, one in z.items()} for z in (x, y)]
            assert values[0] == pytest.approx(values[1], abs=5e-3)


def accepted_paths(llm, params):
    """The answers, and the rows of each accepted path after its root."""
    from vllm_ssd.verify.verifier import CoupledVerifier

    accept, paths = CoupledVerifier.accept, []

    def accept_and_note(*args):
        found = accept(*args)
        rows = zip(found.paths.tolist(), found.counts.tolist(), strict=True)
        paths.extend(path[1:count] for path, count in rows)
        return found

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(CoupledVerifier, "accept", accept_and_note)
        return generate(llm, PROMPTS, params), paths


@pytest.mark.parametrize("params", [GREEDY, SAMPLED], ids=["greedy", "sampled"])
def test_side_branches_give_plains_tokens_and_logprobs(engine, pair, plain, params):
    ours, paths = engine.run(accepted_paths, params)
    assert_same(ours, plain(pair[1], PROMPTS, params))
    assert sum(path != list(range(1, len(path) + 1)) for path in paths) > 5


def test_a_match_runs_past_the_heads_depth(engine, pair, plain):
    params = [REPEATING, GREEDY, SAMPLED]
    with engine.counting() as grown:
        ours, paths = engine.run(accepted_paths, params)
    assert_same(ours, plain(pair[1], PROMPTS, params))
    assert max(map(len, paths)) > 2 * DEPTH
    # Filler that happens to be right is accepted, but not counted.
    assert 0.8 < grown["accepted_tokens"] / sum(map(len, paths)) <= 1


def accepted_at_any_temperature(llm, params):
    from vllm import SamplingParams

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(SamplingParams, "_verify_args", lambda self: None)
        return accepted_paths(llm, params)[1]


def test_the_head_draws_with_the_targets_noise(engine, pair):
    """At this temperature the noise decides, so even a random head is right."""
    params = {"temperature": 1000, "seed": 5, "max_tokens": 41}
    if pair[0] in ("eagle3", "dspark"):  # These two have a smaller vocabulary.
        params["allowed_token_ids"] = list(range(256, 384))
    paths = engine.run(accepted_at_any_temperature, params)
    assert sum(map(len, paths)) > 0.7 * DEPTH * len(paths)


def children_and_truths(llm):
    """Each side node's child, and what the head's own bias gives after that node."""
    speculator, pairs = speculator_of(llm), []
    chain, model = speculator._sample_markov_chain, speculator.model

    def chain_and_note(base_logits, hidden, prev, slots, *args, **kwargs):
        chain(base_logits, hidden, prev, slots, *args, **kwargs)
        for logits, slot in zip(base_logits, slots[:, 0], strict=True):
            guesses = speculator.guesses._tokens[slot]
            for depth in range(1, DEPTH):
                bias = model.markov_bias(model.markov_embed(guesses[depth - 1, 1:4]))
                best = model.map_draft_to_target((logits[depth] + bias).argmax(1))
                pairs.append((guesses[depth, 4:].tolist(), best.tolist()))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(speculator, "_sample_markov_chain", chain_and_note)
        generate(llm, PROMPTS, GREEDY)
    return pairs


@pytest.mark.long
def test_dsparks_side_nodes_have_children(targets, tmp_path):
    target = targets(False)
    spec = {"method": "ssd", "model": save_head("dspark", tmp_path / "head", target)}
    spec["speculator_options"] = {"staged": False}
    with Engine(target, spec, **ARGS) as engine:
        pairs = engine.run(children_and_truths)
    assert len(pairs) > 100 and all(ours == truth for ours, truth in pairs)
    assert any(len(set(ours)) > 1 for ours, _ in pairs)


def chains_by_text(llm, skips_hidden_states=False):
    """What vLLM's head drafted after each text that it was asked about."""
    speculator, chains = speculator_of(llm), {}
    stock = getattr(speculator, "_stock", type(speculator))
    states = llm.llm_engine.model_executor.driver_worker.model_runner.req_states
    propose = stock.propose

    def propose_and_note(self, batch, *args, **kwargs):
        drafts = propose(self, batch, *args, **kwargs)
        if kwargs["num_speculative_tokens"] < DEPTH:  # As in an answer's last step.
            return drafts
        for row in torch.nonzero(args[4]).flatten().tolist():
            slot = batch.idx_mapping[row]
            text = states.all_token_ids.gpu[slot, : states.total_len.gpu[slot]]
            chains[tuple(text.tolist())] = drafts[row].tolist()
        return drafts

    llm.reset_prefix_cache()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stock, "propose", propose_and_note)
        if skips_hidden_states:
            follow = speculator._follow_accepted
            patch.setattr(speculator, "_follow_accepted", lambda b, *_: follow(b))
        varied = {"frequency_penalty": 1, "max_tokens": 80}  # More side branches win.
        generate(llm, PROMPTS, [REPEATING, varied, varied])
    return chains


@pytest.fixture(scope="module")
def stock_chains(pair):
    family, target, keys = pair
    spec = {"method": family, "num_speculative_tokens": DEPTH, **keys}
    with Engine(target, spec, **ARGS) as stock:
        return stock.run(chains_by_text)


@pytest.mark.parametrize("gathers_wrongly", [False, True])
def test_after_any_path_the_head_drafts_as_under_stock(
    engine, stock_chains, gathers_wrongly
):
    ours = engine.run(chains_by_text, gathers_wrongly)
    texts = ours.keys() & stock_chains.keys()
    pairs = [(len(text), ours[text], stock_chains[text]) for text in texts]
    differing = [one for one in pairs if one[1] != one[2]]
    assert len(texts) > 30
    assert len(differing) > 5 if gathers_wrongly else not differing, differing


def watched_steps(llm):
    """Gives the answers, and each step's width. Width 0 is asked for midway."""
    from support.no_reads import no_host_reads, unwatched

    from vllm_ssd.compat.matcher import SuffixSpeculator
    from vllm_ssd.control.rule import Rule
    from vllm_ssd.sources.head import guesses, meter, source
    from vllm_ssd.verify import trees

    speculator, widths = speculator_of(llm), []
    propose = speculator.propose

    def watched_propose(*args, **kwargs):
        widths.append(kwargs["num_speculative_tokens"])
        with no_host_reads():
            return propose(*args, **kwargs)

    # On a GPU these are vLLM's own code, Triton kernels, and a finished copy's reader.
    on_the_host = [(speculator._stock, "propose"), (SuffixSpeculator, "propose")]
    on_the_host += [(trees, "coupled_accept"), (trees, "keep_paths")]
    on_the_host += [(source, "merge_drafts"), (meter.HeadMeter, "_take")]
    with pytest.MonkeyPatch.context() as patch:
        for owner, name in on_the_host:
            patch.setattr(owner, name, unwatched(getattr(owner, name)))
        # Our sampling runs inside vLLM's code, and is watched again there.
        sample = no_host_reads()(guesses.GuessTable.sample)
        patch.setattr(guesses.GuessTable, "sample", sample)
        children = no_host_reads()(guesses.GuessTable.sample_children)
        patch.setattr(guesses.GuessTable, "sample_children", children)
        patch.setattr(guesses, "noised_topk", unwatched(guesses.noised_topk))
        patch.setattr(speculator, "propose", watched_propose)
        patch.setattr(Rule, "end_step", lambda *_: (15, 0, 1, 3)[len(widths) // 5 % 4])
        state = llm.llm_engine.model_executor.driver_worker.model_runner.model_state
        commit = no_host_reads()(state.postprocess_state)  # It moves the path's KV.
        patch.setattr(state, "postprocess_state", commit)
        return generate(llm, PROMPTS, SAMPLED), widths


def test_no_step_reads_the_device_at_any_width(engine, pair, plain):
    ours, widths = engine.run(watched_steps)
    assert_same(ours, plain(pair[1], PROMPTS, SAMPLED))
    assert set(widths) >= {0, 1, 3, 15}


def depths_at_a_price(llm, seconds, expected):
    """Every rank's depth once it is as expected, and answers that were drafted so."""
    from support import pace

    def set_price(worker):
        pace.costs.head = seconds

    llm.collective_rpc(set_price)
    for _ in range(8):
        generate(llm, PROMPTS[:1], {"temperature": 1, "seed": 1, "max_tokens": 200})
        depths = llm.collective_rpc(lambda w: w.model_runner.speculator._depth)
        if depths[0] == expected:
            break
    return depths, generate(llm, PROMPTS, SAMPLED)


@pytest.mark.long
def test_the_head_stops_at_the_depth_that_pays(engine, pair, plain):
    """A head that drafts a block in one pass would save nothing."""
    shallowest = DEPTH if pair[0] in ("dflash", "dspark") else 1
    for seconds, expected in ((1000.0, shallowest), (0.0, DEPTH)):
        depths, ours = engine.run(depths_at_a_price, seconds, expected)
        assert depths == [expected]
        assert_same(ours, plain(pair[1], PROMPTS, SAMPLED))


def assert_serves_every_kind(engine, plain, target):
    """The last request runs to the end of the context."""
    from vllm.sampling_params import StructuredOutputsParams

    prompts = random_prompts(9, 20, 40, 70, 30, 230, seed=1)
    kinds = [
        {"structured_outputs": StructuredOutputsParams(regex="[a-z ]{60}")},
        {"repetition_penalty": 1.3, "frequency_penalty": 0.2},
        {"top_k": 3, "top_p": 0.9, "n": 2},
        {"extra_args": {"ssd": 0}},
        {"extra_args": {"ssd": 2}},
        {},
    ]
    params = [SAMPLED | kind | {"logprobs": None} for kind in kinds]
    params[0]["ignore_eos"] = False
    with engine.counting() as grown:
        ours = engine.tokens(prompts, params)
    assert ours == tokens_of(plain(target, prompts, params))
    assert grown["accepted_tokens"] > 50 and grown["side_tokens"] > 50


def test_every_kind_of_request(engine, pair, plain):
    hits = engine.metric("vllm:prefix_cache_hits")
    for _ in range(2):
        assert_serves_every_kind(engine, plain, pair[1])
    assert engine.metric("vllm:prefix_cache_hits") > hits
    assert engine.stats().keys() >= metrics._COUNTERS.keys() | metrics._GAUGES.keys()


def logged(llm):
    from vllm_ssd.sources import periodic

    lines, log = [], speculator_of(llm).source._log
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(periodic.logger, "info", lambda text, *a: lines.append(text % a))
        patch.setattr(log, "_interval", 0)
        log._due = 0
        generate(llm, PROMPTS[:1], REPEATING)
    return lines


def test_the_log_says_how_drafting_goes(engine):
    engine.tokens(PROMPTS[:1], GREEDY)
    line = r"SSD metrics: Drafted: \d+, Accepted: [1-9]\d*, Width: .* speed-up: \d"
    assert any(re.match(line, one) for one in engine.run(logged)[1:])


def test_a_request_can_refuse_drafts(engine):
    with engine.counting() as grown:
        engine.tokens(PROMPTS, {"extra_args": {"ssd": 0}})
    assert not grown["drafted_tokens"] and grown["resting_steps"] > 20


@pytest.mark.parametrize(
    "args",
    [
        pytest.param(
            {"num_gpu_blocks_override": 20, "async_scheduling": True},
            marks=pytest.mark.long,
        ),
        pytest.param({"tensor_parallel_size": 2}, marks=pytest.mark.long),
        pytest.param({"enforce_eager": False}, marks=pytest.mark.long),
    ],
    ids=["preemption", "ranks", "compiled"],
)
def test_other_engines(targets, plain, tmp_path, args):
    target = targets(False)
    spec = {"method": "ssd", "model": save_head("eagle3", tmp_path / "head", target)}
    with Engine(target, spec, **ARGS | args) as engine:
        assert_serves_every_kind(engine, plain, target)
        if "tensor_parallel_size" in args:
            depths, ours = engine.run(depths_at_a_price, 1000.0, 1)
            assert depths == [1, 1]
            assert_same(ours, plain(target, PROMPTS, SAMPLED))
        if "num_gpu_blocks_override" in args:
            engine.tokens(random_prompts(60, 60, 60, 60, seed=2), {"max_tokens": 60})
            assert engine.metric("vllm:num_preemptions") > 0
            assert_serves_every_kind(engine, plain, target)


@pytest.mark.long
@pytest.mark.skipif(IS_0_35, reason="vLLM 0.36 added this key")
def test_a_draft_temperature_of_0_takes_the_noise_away(targets, tmp_path):
    target = targets(False)
    spec = {"method": "ssd", "model": save_head("eagle3", tmp_path / "head", target)}
    params = {"temperature": 1000, "seed": 5, "max_tokens": 41}
    params["allowed_token_ids"] = list(range(256, 384))
    with Engine(target, spec | {"draft_temperature_scale": 0}, **ARGS) as engine:
        paths = engine.run(accepted_at_any_temperature, params)
    assert sum(map(len, paths)) < 0.1 * DEPTH * len(paths)


@pytest.mark.long
def test_a_head_that_only_writes_its_kv(targets, plain, tmp_path):
    target, params = targets(False), [REPEATING, GREEDY, SAMPLED]
    spec = {"method": "ssd", "model": save_head("dflash", tmp_path / "head", target)}
    spec["prefill_context_kv_only"] = True
    store = {"kv_connector": "ExampleConnector", "kv_role": "kv_both"}
    store["kv_connector_extra_config"] = {"shared_storage_path": str(tmp_path)}
    with Engine(target, spec, kv_transfer_config=store, **ARGS) as engine:
        assert_same(engine.generate(PROMPTS, params), plain(target, PROMPTS, params))
        assert engine.stats()["drafted_tokens"] == 0


def sleep_and_reload(llm, target):
    from safetensors.torch import load_file

    llm.sleep()
    llm.wake_up()
    weights = list(load_file(f"{target}/model.safetensors").items())
    llm.collective_rpc("reload_weights", args=(weights,))


@pytest.mark.long
def test_a_trainer_sends_the_targets_weights(targets, plain, tiny, tmp_path):
    target, older = targets(False), tiny("qwen3", error=0.5, num_hidden_layers=4)
    spec = {"method": "ssd", "model": save_head("eagle3", tmp_path / "head", target)}
    args = ARGS | {"enable_sleep_mode": torch.cuda.is_available()}
    with Engine(older, spec, load_format="dummy", **args) as engine:
        saved = load_file(tmp_path / "head/model.safetensors")["norm.weight"]
        norm = engine.run(
            lambda llm: speculator_of(llm).model.model.norm.weight.tolist()
        )
        assert norm == saved.tolist()
        before = engine.tokens(PROMPTS, GREEDY)
        engine.run(sleep_and_reload, target)
        assert engine.tokens(PROMPTS, GREEDY) != before
        assert_serves_every_kind(engine, plain, target)


def match_after(llm, text):
    """The real tokens of the match that a request with this text would get."""
    from types import SimpleNamespace

    speculator, one = speculator_of(llm), torch.ones(1, dtype=torch.int64)
    with torch.inference_mode():
        speculator._states.all_token_ids.gpu[0, : len(text)] = torch.tensor(text)
        speculator._states.total_len.gpu[0] = len(text)
        batch = SimpleNamespace(num_reqs=1, idx_mapping=one - 1)
        tokens, counts, _ = speculator.source._matcher.find(batch, one)
    return tokens[0, : counts[0]].tolist()


def test_a_match_repeats_at_the_texts_end_and_stops_at_a_placeholder(engine):
    assert engine.run(match_after, [7, 8, 9, 7]) == [8, 9, 7] * 5
    assert engine.run(match_after, [7, 8, VOCAB, 9, 7]) == [8]
    assert engine.run(match_after, [7, 8, 9]) == []


def test_without_matches_a_draft_is_no_deeper_than_the_head(targets, plain, tmp_path):
    target, params = targets(False), [REPEATING, GREEDY, SAMPLED]
    spec = {"method": "ssd", "model": save_head("eagle3", tmp_path / "head", target)}
    spec["speculator_options"] = {"staged": False, "depth": 2, "shape": "chain"}
    with Engine(target, spec, **ARGS) as engine, engine.counting() as grown:
        assert_same(engine.generate(PROMPTS, params), plain(target, PROMPTS, params))
    # `max_tokens` may cut a request's last draft short.
    missing = 2 * grown["drafts"] - grown["drafted_tokens"]
    assert 0 <= missing <= len(PROMPTS) < grown["drafts"]


def test_with_no_head_matches_draft_alone(targets, plain):
    target, params = targets(False), [REPEATING, GREEDY, SAMPLED]
    with Engine(target, {"method": "ssd"}, **ARGS) as engine:
        ours, paths = engine.run(accepted_paths, params)
    assert_same(ours, plain(target, PROMPTS, params))
    assert max(map(len, paths)) > 8
