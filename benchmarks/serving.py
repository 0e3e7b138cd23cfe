"""A real `vllm serve` on loopback, and how its tokens compare with another's."""

import json
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
import psutil
import torch

from vllm_ssd_kernels.noise import gumbel_noise


@dataclass
class Server:
    process: psutil.Popen
    client: httpx.Client

    def family(self) -> list[psutil.Process]:
        return [self.process, *self.process.children(recursive=True)]

    def drafter(self) -> psutil.Process:
        (drafter,) = (p for p in self.family() if p.name().startswith("VLLM::SSDDraft"))
        return drafter

    def metric(self, name: str) -> float:
        return metric(self.client.get("/metrics").text, name)

    def complete(self, request: dict[str, Any], disconnect: bool = False) -> list[int]:
        tokens: list[int] = []
        body = request | {"stream": True, "return_token_ids": True}
        with self.client.stream("POST", "/v1/completions", json=body) as response:
            for line in response.raise_for_status().iter_lines():
                if line.startswith("data: {"):
                    tokens += json.loads(line[6:])["choices"][0]["token_ids"]
                    if disconnect:
                        break
        return tokens


def metric(scrape: str, name: str) -> float:
    lines = scrape.splitlines()
    return sum(float(x.split()[-1]) for x in lines if x.startswith(f"vllm:{name}"))


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def program(name: str) -> str:
    return str(Path(sys.executable).with_name(name))


@contextmanager
def running(command: Sequence[str], log: Path) -> Iterator[psutil.Popen]:
    with log.open("a") as output:
        process = psutil.Popen(command, stdout=output, stderr=subprocess.STDOUT)
    try:
        yield process
    finally:
        kill_family(process)


def kill_family(process: psutil.Popen) -> None:
    if process.poll() is None:
        for member in [process, *process.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                member.kill()
        process.wait()


@contextmanager
def serve(
    model: str, log: Path, *flags: str, prefix: Sequence[str] = ()
) -> Iterator[Server]:
    port = free_port()
    command = [*prefix, program("vllm"), "serve", model, *flags]
    command += ["--host=127.0.0.1", f"--port={port}"]
    with log.open("a") as output:
        process = psutil.Popen(command, stdout=output, stderr=subprocess.STDOUT)
    client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=600)
    server = Server(process, client)
    try:
        for _ in range(600):
            assert process.poll() is None, f"The server did not start; see {log}."
            with suppress(httpx.TransportError):
                client.get("/health")
                break
            time.sleep(1)
        yield server
    finally:
        family = []
        if process.poll() is None:
            family = server.family()
            process.terminate()
        _, left = psutil.wait_procs(family, timeout=30)
        left = [p for p in left if p.status() != psutil.STATUS_ZOMBIE]
        for member in left:
            member.kill()
        assert not left, f"Left behind: {left}"


def tie_gap(
    plain: Server, request: dict[str, Any], ours: list[int], theirs: list[int]
) -> float:
    """How far apart plain vLLM scores the first two tokens that differ."""
    pairs = enumerate(zip(ours, theirs, strict=False))
    at = next((i for i, (a, b) in pairs if a != b), None)
    if at is None:
        return float("inf")

    def ask(**changes: Any) -> dict[str, Any]:
        body = request | {"max_tokens": 1, "return_token_ids": True} | changes
        response = plain.client.post("/v1/completions", json=body).raise_for_status()
        return response.json()["choices"][0]

    text, pair = ask()["prompt_token_ids"] + theirs[:at], [ours[at], theirs[at]]
    choice = ask(
        prompt=text, logprobs=2, logprob_token_ids=pair, return_tokens_as_token_ids=True
    )
    (logprobs,) = choice["logprobs"]["top_logprobs"]
    seed, position = torch.tensor([[request["seed"]], [len(text) - 1]])
    noise = gumbel_noise(seed, position, max(pair) + 1)[0]
    a, b = (
        logprobs[f"token_id:{token}"] + request["temperature"] * float(noise[token])
        for token in pair
    )
    return abs(a - b)
