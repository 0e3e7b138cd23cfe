"""`vllm serve` on loopback."""

import json
import os
import socket
import subprocess
import sys
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

from support.engines import PACED, end, wait_for


class Server:
    def __init__(self, process, url, model, log):
        self.process, self.url, self.model, self.log = process, url, model, log
        self.client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)

    def get(self, path):
        with urllib.request.urlopen(self.url + path, timeout=30) as response:
            return response.read().decode()

    def samples(self, name):
        families = text_string_to_metric_families(self.get("/metrics"))
        return [s for family in families for s in family.samples if s.name == name]

    def total(self, name):
        samples = self.samples(name)
        assert samples, f"no metric {name}"
        return sum(sample.value for sample in samples)

    def family(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def is_up(self):
        assert self.process.poll() is None, self.log.read_text()[-6000:]
        try:
            self.get("/health")
        except OSError:
            return False
        return True


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def serve(model, speculative_config, log, *flags, env=None):
    port = free_port()
    command = [Path(sys.executable).with_name("vllm"), "serve", model, *flags]
    command += [
        "--host=127.0.0.1",
        f"--port={port}",
        "--dtype=float32",
        "--enforce-eager",
    ]
    command += [
        "--max-model-len=256",
        "--max-num-seqs=8",
        "--gpu-memory-utilization=0.2",
    ]
    command += ["--kv-cache-memory-bytes=200000000"]
    command += ["--speculative-config", json.dumps(speculative_config)]
    env = os.environ | PACED | (env or {})
    with log.open("w") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, env=env)
    server = Server(process, f"http://127.0.0.1:{port}", model, log)
    try:
        wait_for(server.is_up, 600)
        yield server
    finally:
        family = server.family() if process.poll() is None else []
        process.terminate()  # So that vLLM removes its shared memory.
        for member in psutil.wait_procs(family, timeout=15)[1]:
            end(member.pid)
        process.kill()
        process.wait()
