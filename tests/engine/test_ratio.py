"""Ratio verification keeps the target's distribution, on a vocabulary of eight."""

import numpy as np
import pytest
import torch
from support import pace
from support.engines import Engine, generate, speculator_of, ssd, switch_fallback

pytestmark = pytest.mark.long

VOCAB, REQUESTS, TEMPERATURE = 8, 64, 0.9
PROMPT = [3, 4, 5]
LEAST = 200  # Tokens after hits, and after misses.
LIMIT = 35.3  # Chi-square with 7 degrees of freedom exceeds it once in 100,000 times.


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """Unrelated models, so that a wrong draft distribution shows."""
    import transformers

    folder, config = (
        tmp_path_factory.mktemp("narrow"),
        transformers.Qwen3Config(
            vocab_size=VOCAB,
            hidden_size=64,
            intermediate_size=64,
            num_hidden_layers=1,
            num_attention_heads=2,
            num_key_value_heads=2,
            head_dim=32,
            initializer_range=0.1,
        ),
    )
    models = []
    for seed, name in enumerate(("draft", "target")):
        torch.manual_seed(seed)
        models.append(transformers.AutoModelForCausalLM.from_config(config))
        models[-1].save_pretrained(folder / name)
    return str(folder / "target"), str(folder / "draft"), models


@pytest.fixture(scope="module", params=[1.0, 0.3], ids="saguaro_c={}".format)
def engine(request, pair):
    options = {"verify": "ratio"}
    if request.param < 1:
        options |= {"saguaro_c": request.param, "budget": 8, "staged": False}
        options |= {"fan_out": "geometric", "draft_threshold": 0.02}
    spec = ssd(pair[1], 3, options)
    with Engine(pair[0], spec, {pace.PASSES: "3"}, skip_tokenizer_init=True) as engine:
        yield engine


def sample(llm, wrong):
    """Hits depend on timing, so it draws until hits and misses are both common."""
    texts, hits = [], []
    for first in range(0, 20 * REQUESTS, REQUESTS):
        more = sample_once(llm, wrong, range(first, first + REQUESTS))
        texts, hits = texts + more[0], hits + more[1]
        if LEAST < np.sum(hits) < np.size(hits) - LEAST:
            return texts, hits
    raise AssertionError(f"{np.sum(hits)} of {np.size(hits)} tokens followed a hit")


def sample_once(llm, wrong, seeds):
    """Each text, and for each of its tokens whether its round began with a hit."""
    speculator = speculator_of(llm)
    proposer, notes = speculator.source.proposer, speculator._distributions
    propose, update, rounds = proposer.propose, notes.update, {}

    def propose_and_record(batch, *args):
        hits, move = [], proposer._move_roots
        proposer._move_roots = lambda *given: hits.extend(move(*given)) or hits
        served = propose(batch, *args)
        del proposer._move_roots
        for one, hit in zip(batch, hits, strict=False):
            rounds[one.seed, len(proposer.requests[one.slot].tokens)] = hit
        return served

    def update_wrongly(*args):
        update(*args)
        notes.cache.values[:] = 2.0 * torch.arange(VOCAB)

    proposer.propose = propose_and_record
    notes.update = update_wrongly if wrong else update
    params = [{"temperature": TEMPERATURE, "seed": n} for n in seeds]
    outputs = generate(llm, [{"prompt_token_ids": PROMPT}] * REQUESTS, params)
    proposer.propose, notes.update = propose, update
    texts, hits = [PROMPT + list(o.outputs[0].token_ids) for o in outputs], []
    for seed, text in zip(seeds, texts, strict=True):
        row = [False]
        for length in range(len(PROMPT) + 1, len(text)):
            row.append(rounds.get((seed, length), row[-1]))
        hits.append(row)
    return texts, hits


def chi_squares(oracles, texts, hits):
    """On hits and on misses. Under the target's own distribution, a token's place in
    the cumulative probabilities at its position is uniform, in whatever order they are
    summed. A bias shows in the order of the draft's probabilities, or the target's."""
    texts, hits = torch.tensor(texts), np.array(hits)
    with torch.no_grad():
        logits = [
            model(texts[:, :-1]).logits[:, len(PROMPT) - 1 :] for model in oracles
        ]
    probs, tokens = (logits[1] / TEMPERATURE).softmax(-1), texts[:, len(PROMPT) :, None]
    own = probs.gather(2, tokens)[..., 0].numpy()
    within = np.random.default_rng(0).random(hits.shape) * own

    def chi_square(order, chosen):
        before = (probs * (order > order.gather(2, tokens))).sum(-1).numpy()
        counts, _ = np.histogram((before + within)[chosen], bins=8, range=(0, 1))
        return ((counts - counts.mean()) ** 2 / counts.mean()).sum()

    return [
        max(chi_square(order, chosen) for order in logits) for chosen in (hits, ~hits)
    ]


@pytest.mark.parametrize("fallback", ["auto", "ngram", "skip", "wait"])
def test_the_tokens_follow_the_target(engine, pair, fallback):
    engine.run(switch_fallback, fallback)
    with engine.counting() as grown:
        texts, hits = engine.run(sample, False)
    assert max(chi_squares(pair[2], texts, hits)) < LIMIT
    assert grown["acceptance"] > 0.15


def test_the_wrong_draft_distribution_fails(engine, pair):
    engine.run(switch_fallback, "wait")
    assert min(chi_squares(pair[2], *engine.run(sample, True))) > LIMIT
