"""Setups in which stock speculation works, so that `ssd` must too. A tiny model drafts
for itself, since only acceptance shows a drafter that loaded the wrong thing."""

import json
import os
import shutil
import signal
import subprocess
import sys

import pytest
from support.engines import DEFAULTS, PACED, Engine, Host, ssd, wait_for
from support.models import random_prompts

import vllm_ssd

pytestmark = pytest.mark.slow

PROMPTS = random_prompts(5, 17, 40)
ARGS = {"max_model_len": 512}


def acceptance(engine):
    with engine.counting() as grown:
        engine.tokens(PROMPTS, {})
    return grown["acceptance"]


class Started(Engine):
    """An engine that runs `before` in its process, and whose drafter is a new one."""

    def __init__(self, before, model, spec, env=None, forked=True, **args):
        def build():
            from vllm import LLM

            before()
            return LLM(model, speculative_config=spec, **DEFAULTS | ARGS | args)

        Host.__init__(self, build, env, forked)


@pytest.fixture(scope="module")
def engine(tiny, tmp_path_factory):
    """Its draft has a relative path."""
    folder = tmp_path_factory.mktemp("work")
    shutil.copytree(tiny("qwen3"), folder / "model")
    with Started(lambda: os.chdir(folder), tiny("qwen3"), ssd("./model")) as engine:
        yield engine


def test_siblings_have_their_prompt_read_about_once(engine):
    params = {"n": 6, "temperature": 1, "seed": 1, "max_tokens": 8}
    with engine.counting() as grown:
        engine.tokens(random_prompts(400, seed=1), params)
    with engine.counting() as cached:
        engine.tokens(random_prompts(400, seed=1), params)
    assert grown["drafter_tokens"] - cached["drafter_tokens"] < 1.25 * 400
    with engine.counting() as grown:
        engine.tokens(random_prompts(400, seed=2), params | {"max_tokens": 80})
    assert grown["acceptance"] > 0.95  # So the blocks that they share are right.


@pytest.mark.parametrize("tokens", [1, 2])
def test_a_request_that_no_draft_can_help_is_not_read(engine, tokens):
    with engine.counting() as grown:
        engine.tokens(random_prompts(200, 100, seed=3), {"max_tokens": tokens})
        engine.tokens(random_prompts(3), {"max_tokens": 4})
    assert grown["drafter_tokens"] < 50


def test_no_draft_is_longer_than_the_tokens_that_remain(engine):
    for tokens in range(3, 12):
        with engine.counting() as grown:
            engine.tokens(PROMPTS[:1], {"max_tokens": tokens})
        assert grown["accepted_tokens"] + grown["steps"] == tokens - 1
        assert grown["drafted_tokens"] - grown["side_tokens"] < tokens - 1
    assert grown["accepted_tokens"] > 4


def load_one_by_one(llm, path):
    from safetensors.torch import load_file

    def load(model):
        for pair in load_file(f"{path}/model.safetensors").items():
            model.load_weights([pair])

    llm.apply_model(load)
    llm.reset_prefix_cache()


def test_weights_can_be_loaded_one_at_a_time(engine, tiny):
    import torch
    from transformers import AutoModelForCausalLM

    path, before = tiny("qwen3", error=0.5), engine.tokens(PROMPTS[:1], {})
    prompt = torch.tensor([PROMPTS[0]["prompt_token_ids"]])
    model = AutoModelForCausalLM.from_pretrained(path)
    expected = model.generate(prompt, max_new_tokens=32, eos_token_id=None)[:, 5:]
    engine.run(load_one_by_one, path)
    assert engine.tokens(PROMPTS[:1], {}) == expected.tolist() != before
    engine.run(load_one_by_one, tiny("qwen3"))
    assert engine.tokens(PROMPTS[:1], {}) == before


@pytest.mark.long
def test_relative_paths_keep_their_meaning(engine, tiny, tmp_path):
    shutil.copytree(tiny("qwen3", error=0.5), tmp_path / "checkpoint")
    engine.run(lambda llm: os.chdir(tmp_path))
    os.kill(pid := engine.stats()["drafter_pid"], signal.SIGKILL)
    wait_for(lambda: engine.stats()["drafter_pid"] not in (pid, None), 90)
    assert acceptance(engine) > 0.95
    engine.run(vllm_ssd.load_draft, "checkpoint")
    assert acceptance(engine) < 0.3
    engine.run(vllm_ssd.load_draft, tiny("qwen3"))


SCRIPT = """
import json, sys
import transformers, vllm_ssd
from vllm import LLM, ModelRegistry, SamplingParams
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.models.qwen3 import Qwen3ForCausalLM
from vllm.transformers_utils.config import HFConfigParser, register_config_parser
from beside_the_script import flipped


class Flipped(Qwen3ForCausalLM):
    def compute_logits(self, hidden):
        return flipped(super().compute_logits(hidden))


@register_model_loader("mine")
class Loader(DefaultModelLoader):
    def __init__(self, config):
        super().__init__(type(config)())


@register_config_parser("mine")
class Parser(HFConfigParser):
    pass


ModelRegistry.register_model("Qwen3ForCausalLM", Flipped)
model, spec, args = json.loads(sys.argv[1])
llm = LLM(model, speculative_config=spec, **args)
llm.generate("Hello", SamplingParams(temperature=0, max_tokens=32, ignore_eos=True))
print(json.dumps(vllm_ssd.stats(llm)))
"""


@pytest.mark.long
@pytest.mark.parametrize("loader", ["auto", "mine"])
def test_classes_that_the_users_script_registered(tiny, tmp_path, loader):
    (tmp_path / "script.py").write_text(SCRIPT)
    (tmp_path / "beside_the_script.py").write_text("def flipped(x): return x.flip(-1)")
    args = DEFAULTS | {"load_format": loader, "config_format": loader}
    given = tiny("qwen3"), ssd(tiny("qwen3")), args
    env = os.environ | PACED | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    command = [sys.executable, tmp_path / "script.py", json.dumps(given)]
    said = subprocess.check_output(command, env=env, text=True)
    (stats,) = (json.loads(one) for one in said.splitlines() if one.startswith("{"))
    assert stats["accepted_tokens"] > 20


@pytest.mark.long
def test_a_long_temporary_folder(tiny, tmp_path):
    (folder := tmp_path / ("x" * 120)).mkdir()
    model, args = tiny("qwen3"), {"env": {"TMPDIR": str(folder)}, "forked": False}
    with Started(lambda: None, model, ssd(model), **args) as engine:
        assert acceptance(engine) > 0.95
    assert not list(folder.glob("ssd-*"))


@pytest.mark.long
def test_offline_with_the_drafts_weights_only_in_the_download_dir(tiny, tmp_path):
    """That is where vLLM leaves the files once it has fetched them."""
    commit = "0123456789" * 4
    for cache in ("hub", "weights"):
        repository = tmp_path / cache / "models--our--draft"
        unwanted = shutil.ignore_patterns(*["*.safetensors"] * (cache == "hub"))
        shutil.copytree(
            tiny("qwen3"), repository / "snapshots" / commit, ignore=unwanted
        )
        (repository / "refs").mkdir()
        (repository / "refs" / "main").write_text(commit)
    env = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "hub")}
    args = {"env": env, "forked": False, "download_dir": str(tmp_path / "weights")}
    with Started(lambda: None, tiny("qwen3"), ssd("our/draft"), **args) as engine:
        assert acceptance(engine) > 0.95


CALL = (
    "Let me look.\n<tool_call>\n<function=weather>\n<parameter=city>\nParis\n"
    "</parameter>\n</function>\n</tool_call>\nThat is all that I need to know."
)


def streamed_items(_, model):
    """What `/v1/responses` makes of one answer, for each size and start of its chunks.
    The engine is left out, since it cannot be made to give chunks of a chosen size."""
    import asyncio
    from types import SimpleNamespace

    from fastapi import FastAPI
    from vllm import CompletionOutput
    from vllm.engine.arg_utils import EngineArgs
    from vllm.entrypoints.openai.responses import serving
    from vllm.entrypoints.serve.instrumentator import metrics
    from vllm.parser import ParserManager
    from vllm.tokenizers import get_tokenizer

    EngineArgs(model, speculative_config=ssd(model)).create_engine_config()
    metrics.attach_router(FastAPI())
    tokenizer = get_tokenizer(model)
    tokenizer.add_tokens(["<tool_call>", "</tool_call>"])
    tokens = tokenizer.encode(CALL)
    schema = {"type": "object", "properties": {"city": {"type": "string"}}}
    tool = {"type": "function", "name": "weather", "parameters": schema}
    request = serving.ResponsesRequest(input="Hello", tools=[tool], stream=True)
    parser = ParserManager.get_parser("qwen3_coder", enable_auto_tools=True)

    async def stream(cuts):
        context = serving.SimpleContext()
        context.response_parser = parser(tokenizer, request.tools)
        context.record_first_content_token = lambda metrics: None

        async def chunks():
            for start, end in zip([0, *cuts], [*cuts, None], strict=True):
                ids, reason = tokens[start:end], None if end else "stop"
                output = CompletionOutput(
                    0, tokenizer.decode(ids), ids, 0, None, None, reason
                )
                context.last_output = SimpleNamespace(
                    outputs=[output], prompt_token_ids=[1], metrics=None
                )
                yield context

        server = SimpleNamespace(_raise_if_error=lambda *args: None)
        process = serving.OpenAIServingResponses._process_simple_streaming_events
        given = request, None, chunks(), context, "", tokenizer, None, 0, lambda e: e
        events = [event async for event in process(server, *given)]
        items = [e.item for e in events if e.type == "response.output_item.done"]
        calls = [(i.name, i.arguments) for i in items if i.type == "function_call"]
        texts = [e.delta for e in events if e.type == "response.output_text.delta"]
        return *calls, "".join("".join(texts).split())

    return {
        asyncio.run(stream(list(range(first, len(tokens), size))))
        for size in range(1, 17)
        for first in range(1, size + 1)
    }


def test_long_chunks_do_not_break_a_stream_of_responses(tiny):
    with Host(lambda: None) as host:
        ((call, text),) = host.run(streamed_items, tiny("qwen3"))
    assert call == ("weather", '{"city": "Paris"}') and text.endswith("toknow.")
