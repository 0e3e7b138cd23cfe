"""What each client costs one real drafter.

A client is a real worker's proposer. In place of a target it sleeps for a step, and
then accepts what agrees with an answer that the target gave beforehand.
"""

import json
import os
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from threading import Barrier
from typing import Any

import harness
import httpx
import serving
from network import seconds_until

from vllm_ssd.config.options import Options
from vllm_ssd.control.rule import Setting
from vllm_ssd.fleet.address import key_for
from vllm_ssd.fleet.client import Fleet
from vllm_ssd.fleet.dialer import Dialer
from vllm_ssd.link.messages import PROTOCOL, Hello, Sampling
from vllm_ssd.link.request import Request
from vllm_ssd.measure.replay import accepted_rows
from vllm_ssd.sources.model.meter import Verified
from vllm_ssd.sources.model.proposer import Proposer
from vllm_ssd.sources.speedup import StepSize
from vllm_ssd.trace import Trace
from vllm_ssd.tree.matches import Matches

_K, _ROUNDS = 15, 25
_TOTALS = ("rounds", "passes", "rows", "busy_seconds", "model_seconds")

Text = tuple[list[int], list[int]]  # A prompt, and the target's answer.


class Client:
    def __init__(self, address: str, hello: Hello, text: Text) -> None:
        vocab_size = hello.vocab_size
        self.dialer, (prompt, self._answer) = (
            Dialer(address, key_for(address), hello, address),
            text,
        )
        self._link = link = Fleet([self.dialer], vocab_size)
        setting = Setting(_K, Options().most_nodes, True, True, 0.0, 192, 12)
        self.proposer = Proposer(
            link, Options(), setting, Matches(vocab_size), Trace("")
        )
        seconds_until(lambda: link.stats()["drafter_up"])
        self._request = Request(list(prompt), Sampling(), branches=True)
        self.proposer.add(0, self._request)

    def is_idle(self) -> bool:
        return self._link.is_idle()

    def play(
        self, start: Barrier, offset: float, step_seconds: float
    ) -> dict[str, Any]:
        start.wait()
        time.sleep(offset)
        self.proposer.reset()
        rest, request, rounds = self._answer, self._request, 0
        while rest and rounds < _ROUNDS:
            time.sleep(step_seconds)
            rows, count = (
                len(request.draft),
                len(accepted_rows(request.draft, rest[:-1])),
            )
            outcome = Verified(0, rest[: count + 1], count, rows, 0)
            self.proposer.propose([outcome], StepSize(1, 1 + rows), _K)
            rest, rounds = rest[count + 1 :], rounds + 1
        self.proposer.remove(0)
        tokens = len(self._answer) - len(rest)
        self.proposer.stats()  # This counts the last round.
        return asdict(self._link.counters) | {"tokens": tokens, "played": rounds}


def hello_of(model: str, draft: str) -> Hello:
    from vllm.engine.arg_utils import EngineArgs

    from vllm_ssd.fleet.traits import traits_of

    spec = {"method": "ssd", "model": draft}
    config = EngineArgs(model, speculative_config=spec).create_engine_config()
    vocab_size = config.model_config.get_vocab_size()
    return Hello(PROTOCOL, traits_of(config), _K, vocab_size)


def answers(args: Any, log: Path) -> list[Text]:
    flags = (
        "--max-model-len=1024",
        "--enforce-eager",
        "--kv-cache-memory-bytes=2000000000",
    )
    with serving.serve(args.model, log, *flags) as server:

        def ask(text: str) -> Text:
            body = {"messages": [{"role": "user", "content": text}], "temperature": 0}
            body |= {"max_tokens": args.max_tokens, "return_token_ids": True}
            reply = server.client.post("/v1/chat/completions", json=body).json()
            return reply["prompt_token_ids"], reply["choices"][0]["token_ids"]

        with ThreadPoolExecutor(16) as pool:
            return list(pool.map(ask, harness.mixed_set(args.prompts, args.each)))


def measure(clients: list[Client], url: str, step_seconds: float) -> Counter[str]:
    def totals() -> dict[str, Any]:
        scrape = httpx.get(f"{url}/metrics").text
        return {name: serving.metric(scrape, f"ssd_shared_{name}") for name in _TOTALS}

    seconds_until(lambda: all(client.is_idle() for client in clients))
    found, start, count = Counter[str](), Barrier(len(clients)), len(clients)
    found.subtract(totals())
    with ThreadPoolExecutor(count) as pool:
        for played in [
            pool.submit(client.play, start, step_seconds * n / count, step_seconds)
            for n, client in enumerate(clients)
        ]:
            found.update(played.result())
    found.update(totals())
    for client in clients:
        client.dialer.close()
    return found


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument(
        "--clients", type=int, nargs="+", default=[2**n for n in range(7)]
    )
    parser.add_argument("--step-ms", type=float, default=400)
    args = parser.parse_args()
    log, port = Path(tempfile.mkdtemp(prefix="ssd-fleet-"), "log"), serving.free_port()
    texts, http_port = answers(args, log), serving.free_port()
    address, url = f"tcp://127.0.0.1:{port}", f"http://127.0.0.1:{http_port}"
    *others, last = sorted(os.sched_getaffinity(0))
    command = ["taskset", "-c", str(last), serving.program("vllm-ssd"), "drafter"]
    command += [args.draft, f"--listen={address}", f"--http-port={http_port}"]
    command += ["--engine-args", json.dumps({"max_model_len": 1024})]
    hello = hello_of(args.model, args.draft)
    with serving.running(command, log):
        os.sched_setaffinity(0, others or [last])
        seconds_until(lambda: httpx.get(f"{url}/health").is_success)
        print(
            "clients | for each round: rows, ms in the model, ms outside it, tokens, "
            "ms waited | hit rate"
        )
        for count in args.clients:
            found = Counter[str]()
            # Small fleets take turns, so that each size sees about the same texts.
            for first in range(0, max(count, len(texts) // 2), count):
                group = [texts[2 * (first + n) % len(texts)] for n in range(count)]
                clients = [Client(address, hello, text) for text in group]
                found.update(measure(clients, url, args.step_ms / 1000))
            rounds = found["played"]
            model, busy = found["model_seconds"], found["busy_seconds"]
            print(
                f"{count} | {found['rows'] / rounds:.1f}, {1000 * model / rounds:.0f}, "
                f"{1000 * (busy - model) / rounds:.1f}, "
                f"{found['tokens'] / rounds:.2f}, "
                f"{1000 * found['wait_seconds'] / rounds:.0f} | "
                f"{found['hits'] / found['lookups']:.2f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
