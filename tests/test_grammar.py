"""The drafter's walks through a grammar, on each of vLLM's backends."""

import random
from concurrent.futures import Future

import numpy as np
import pytest
from support.models import VOCAB

from vllm_ssd.drafter.constraints.grammar import Follower

PATTERN, EOS = "(yes|no), the answer is [0-9]{3}", 2
SWITCHES = {"disable_any_whitespace": False, "disable_additional_properties": False}


@pytest.fixture(scope="module")
def compiler(tiny):
    from vllm_ssd.compat.grammars import Compiler

    return Compiler({"tokenizer_name": tiny("qwen3")}, SWITCHES, VOCAB, 40)


def follow(compiler, backend, text, after=()):
    compiled = Future()
    compiled.set_result(compiler(backend, "REGEX", PATTERN, [EOS]))
    return Follower(compiled, text, 1, list(after))


def allowed(mask):
    return (
        None
        if mask is None
        else np.unpackbits(mask, bitorder="little").nonzero()[0].tolist()
    )


@pytest.mark.parametrize("backend", ["xgrammar", "guidance", "outlines"])
def test_any_order_of_paths_gives_the_masks_of_a_fresh_walk(compiler, backend):
    rng, text, paths, ends = random.Random(0), [7], [[]], 0
    follower = follow(compiler, backend, text)
    for _ in range(150):
        path = rng.choice(paths[-4:])
        tokens = allowed(follower.mask(path))
        assert tokens == allowed(follow(compiler, backend, text + path).mask([]))
        if tokens:
            paths.append([*path, rng.choice(tokens)])
        ends += path[-1:] == [EOS]
        assert follower.mask([*path, 40_000]) is None  # The grammar refuses that.
        if len(path) > 6 and EOS not in path:
            text += path[:2]
            paths = [path[2:]]
    assert ends and len(text) > 1


def test_forced_text_comes_in_whole_words(compiler):
    encode = compiler._tokenizer.encode
    follower = follow(compiler, "xgrammar", [7])
    assert follower.forced([], 9) == []
    assert follower.forced(encode("yes"), 9) == encode(", the answer is ")
    assert follower.forced(encode("yes"), 2) == encode(", the")


def test_a_grammar_waits_for_the_end_of_reasoning(compiler):
    first = allowed(follow(compiler, "xgrammar", [7]).mask([]))
    follower = follow(compiler, "xgrammar", text := [7, 50, 8], after=[8, 9])
    assert follower.mask([]) is follower.mask([60, 9]) is None
    assert allowed(follower.mask([9])) == allowed(follower.mask([60, 8, 9])) == first
    text += [9]
    assert allowed(follower.mask([])) == first


def test_a_grammar_that_failed_or_was_left_constrains_nothing(compiler):
    failed = Future()
    failed.set_exception(ValueError("too large"))
    assert Follower(failed, [7], 1, []).mask([]) is None
    broken = follow(compiler, "xgrammar", [7])
    broken.compiled.result()._grammar = None
    assert broken.mask([]) is None and broken.forced([], 3) == []
    assert follow(compiler, "xgrammar", [7, 40_000]).mask([]) is None
