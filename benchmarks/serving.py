"""A real `vllm serve` on loopback, and how its tokens compare with another's."""

import json
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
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
        lines = self.client.get("/metrics").text.splitlines()
        return sum(float(x.split()[-1]) for x in lines if x.startswith(f"vllm:{name}"))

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


@contextmanager
def serve(model: str, log: Path, *flags: str) -> Iterator[Server]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [str(Path(sys.executable).with_name("vllm")), "serve", model, *flags]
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
        family = server.family() if process.poll() is None else []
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
    extra = {
        "logprobs": 20,
        "return_tokens_as_token_ids": True,
        "return_token_ids": True,
    }
    (choice,) = plain.client.post("/v1/completions", json=request | extra).json()[
        "choices"
    ]
    top = choice["logprobs"]["top_logprobs"][at]
    position = torch.tensor([len(choice["prompt_token_ids"]) + at - 1])
    noise = gumbel_noise(
        torch.tensor([request["seed"]]), position, max(ours + theirs) + 1
    )[0]
    a, b = (
        top.get(f"token_id:{token}", -1e9)
        + request["temperature"] * float(noise[token])
        for token in (ours[at], theirs[at])
    )
    return abs(a - b)
