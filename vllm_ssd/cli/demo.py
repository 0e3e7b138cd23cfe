"""`vllm-ssd demo`: stream one answer with SSD, and say how it went."""

import argparse
import os
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

import vllm_ssd
from vllm_ssd.cli import arguments

if TYPE_CHECKING:
    from vllm import LLM

_TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
_DRAFT = "HuggingFaceTB/SmolLM2-135M-Instruct"
_PROMPT = "Write a Python function that checks whether a number is prime."
_CONTEXT = 2048


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "demo",
        help="stream one answer, and print its speed and hit rate",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    parser.add_argument("--model", default=_TARGET, help="the target")
    parser.add_argument("--draft", default=_DRAFT, help="the draft model")
    parser.add_argument("--prompt", default=_PROMPT, help="what to ask")
    parser.add_argument(
        "--max-tokens",
        type=arguments.whole(1_000_000_000),
        default=160,
        help="new tokens",
    )
    arguments.add_trace(parser)
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> None:
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    os.environ.setdefault("VLLM_ENABLE_V1_MULTIPROCESSING", "0")  # Starts sooner.
    os.environ.update(arguments.start_trace(args.trace))
    for model in (args.model, args.draft):
        _download(model)
    print("Loading and compiling both models; allow a few minutes.", file=sys.stderr)
    from vllm import LLM
    from vllm.exceptions import VLLMValidationError

    spec = {"method": "ssd", "model": args.draft}
    llm = LLM(
        args.model, speculative_config=spec, max_model_len=_CONTEXT, max_num_seqs=1
    )
    print(f"\n> {args.prompt}\n")
    try:
        arrivals = _stream(llm, args.prompt, args.max_tokens)
    except VLLMValidationError as error:
        raise ValueError(error) from None
    stats = vllm_ssd.stats(llm)
    print("\n")
    if len(arrivals) < 2:
        print("The answer was too short to measure.")
        return
    tokens = sum(count for _, count in arrivals[1:])  # The first comes from the prompt.
    seconds = arrivals[-1][0] - arrivals[0][0]
    print(f"Tokens a second: {tokens / seconds:.1f}")
    print(f"Tokens a round:  {tokens / (len(arrivals) - 1):.2f}")
    hits, lookups = stats["hits"], stats["lookups"]
    print(f"Hit rate:        {hits / max(1, lookups):.2f} ({hits} of {lookups})")


def _download(model: str) -> None:
    if not Path(model).exists():
        from huggingface_hub import snapshot_download

        print(f"Fetching {model}", file=sys.stderr)
        snapshot_download(
            model,
            allow_patterns=["*.json", "*.txt", "*.jinja", "*.safetensors"],
            ignore_patterns=["*/*"],
        )


def _stream(llm: "LLM", prompt: str, max_tokens: int) -> list[tuple[float, int]]:
    """Print the answer as it comes; returns each round's time and token count."""
    from vllm import SamplingParams
    from vllm.sampling_params import RequestOutputKind

    tokens = llm.get_tokenizer().apply_chat_template(
        [{"role": "user", "content": prompt}],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=False,
    )
    params = SamplingParams(
        temperature=0, max_tokens=max_tokens, output_kind=RequestOutputKind.DELTA
    )
    engine, arrivals = llm.llm_engine, []
    (request,) = engine.renderer.render_cmpl([{"prompt_token_ids": tokens}])
    engine.add_request("demo", request, params)
    while engine.has_unfinished_requests():
        for output in engine.step():
            arrivals.append((time.perf_counter(), len(output.outputs[0].token_ids)))
            print(output.outputs[0].text, end="", flush=True)
    return arrivals
