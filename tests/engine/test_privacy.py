"""What a request can learn of another's text from the sizes of its streamed chunks."""

import pytest
from support.engines import Engine, ssd
from support.models import random_prompts
from support.server import free_port

COMMON = [260, 261, 262, 263, 264, 265]
SECRET = "31415926"


def chunk_sizes(llm, prompt, digits):
    """The answer is forced to be a colon and then these digits."""
    from vllm import SamplingParams
    from vllm.sampling_params import RequestOutputKind, StructuredOutputsParams

    params = SamplingParams(
        temperature=0,
        max_tokens=1 + len(digits),
        structured_outputs=StructuredOutputsParams(regex=f":{digits}"),
        output_kind=RequestOutputKind.DELTA,
    )
    engine, sizes = llm.llm_engine, []
    engine.add_request("guess", engine.renderer.render_cmpl([prompt])[0], params)
    while engine.has_unfinished_requests():
        sizes += [len(output.outputs[0].token_ids) for output in engine.step()]
    return sizes


def second_chunks(engine, seed, theirs, ours):
    """For a guess with no right digit, and one with five. Those are the two salts."""
    secret = engine.run(lambda llm: llm.get_tokenizer().encode(f":{SECRET}"))
    found = []
    for index, guess in enumerate(("00000000", SECRET[:5] + "000")):
        stranger, own = random_prompts(20, 20, seed=2 * seed + index)
        common = [token + 10 * (2 * seed + index) for token in COMMON]
        stranger["prompt_token_ids"] += common + secret
        own["prompt_token_ids"] += common
        engine.tokens([stranger | {"cache_salt": theirs}], {"max_tokens": 3})
        found.append(engine.run(chunk_sizes, own | {"cache_salt": ours}, guess)[1])
    return found


def start(tiny, **options):
    # A drafter would follow the grammar, and so foretell any guess. Here it is absent.
    options["draft_device"] = f"tcp://127.0.0.1:{free_port()}"
    return Engine(tiny("qwen3"), ssd(tiny("qwen3"), None, options), spare=False)


@pytest.fixture(scope="module")
def engine(tiny):
    with start(tiny) as engine:
        yield engine


@pytest.mark.parametrize(
    ("seed", "theirs", "ours"),
    [(0, None, None), (1, "", ""), (2, "a", None), (3, None, "a"), (4, "a", "b")],
)
def test_chunks_say_nothing_of_a_strangers_text(engine, seed, theirs, ours):
    assert second_chunks(engine, seed, theirs, ours) == [1, 1]


def test_requests_with_one_salt_share_their_answers(engine):
    assert second_chunks(engine, 5, "a", "a") == [1, 6]


@pytest.mark.slow
def test_the_operator_can_share_answers_among_requests_with_no_salt(tiny):
    with start(tiny, share_answers=True) as engine:
        assert second_chunks(engine, 0, None, None) == [1, 6]
        assert second_chunks(engine, 1, "a", None) == [1, 1]


def test_the_drafters_cache_tells_no_more_than_vllms(tiny):
    """vLLM's blocks are larger than the drafter's here, so it finds no prefix."""
    (theirs,) = random_prompts(120)
    ours = {"prompt_token_ids": [*theirs["prompt_token_ids"][:112], 7]}
    with Engine(tiny("qwen3"), ssd(tiny("qwen3")), block_size=128) as engine:
        engine.tokens([theirs], {"max_tokens": 4})
        with engine.counting() as grown:
            (output,) = engine.generate([ours], {"max_tokens": 4})
    assert output.num_cached_tokens == 0 and grown["drafter_tokens"] >= 113
