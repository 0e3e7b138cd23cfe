"""An engine and its drafter on two hosts. They reach no Hub, so give folders."""

import argparse
import itertools
import json
import os
import secrets
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import harness
import httpx
import serving
import wire
from serving import Server

_ADDRESS, _HTTP = f"tcp://{wire.FAR}:7700", f"http://{wire.FAR}:7701"
_MOST_SECONDS_AWAY = 5


class Rig:
    def __init__(self, args: argparse.Namespace) -> None:
        self.wire, self._args = wire.Wire(), args
        self._log = Path(tempfile.mkdtemp(prefix="ssd-network-"), "log")
        print(f"The servers' log is {self._log}.")
        is_timed = args.check == "speed"  # The other checks compare tokens.
        self._sizes: dict[str, Any] = {
            "max_model_len": 512,
            "enforce_eager": not is_timed,
        }
        self._sizes["dtype"] = "bfloat16" if is_timed else "float32"
        first, *_, last = sorted(os.sched_getaffinity(0))
        self.first_core, self.last_core = (
            ["taskset", "-c", str(n)] for n in (first, last)
        )
        from transformers import AutoTokenizer

        template = AutoTokenizer.from_pretrained(args.model).apply_chat_template
        self.prompts = [
            template(
                [{"role": "user", "content": text}],
                None,
                add_generation_prompt=True,
                tokenize=False,
            )
            for text in harness.mixed_set(args.prompts, args.each)
        ]

    def flags(self, options: dict[str, Any] | None) -> list[str]:
        flags = ["--max-num-seqs=4", "--kv-cache-memory-bytes=500000000"]
        flags += [f"--dtype={self._sizes['dtype']}", "--max-model-len=512"]
        flags += ["--enforce-eager"] * self._sizes["enforce_eager"]
        spec = {
            "method": "ssd",
            "model": self._args.draft,
            "speculator_options": options,
        }
        return flags + ["--speculative-config", json.dumps(spec)] * (
            options is not None
        )

    def serve(
        self, options: dict[str, Any] | None, *flags: str, prefix: Any = ()
    ) -> Any:
        flags = (*self.flags(options), *flags)
        return serving.serve(self._args.model, self._log, *flags, prefix=prefix)

    def remote(self) -> Any:
        return self.serve({"draft_device": _ADDRESS}, prefix=self.first_core)

    def far(self, *command: str) -> Any:
        return serving.running(wire.on_far_host(*command), self._log)

    def drafter(self) -> Any:
        command = [serving.program("vllm-ssd"), "drafter", self._args.draft]
        command += ["--listen", _ADDRESS, "--engine-args", json.dumps(self._sizes)]
        return self.far(*self.last_core, *command)

    def answer(self, server: Server, index: int) -> list[int]:
        """With a new salt, so that no earlier answer stands in for the drafter."""
        request = {"prompt": self.prompts[index], "max_tokens": self._args.max_tokens}
        return server.complete(
            request | {"temperature": 0, "cache_salt": secrets.token_hex()}
        )

    def plain_tokens(self) -> list[list[int]]:
        with self.serve(None) as plain:
            return [self.answer(plain, index) for index in range(len(self.prompts))]


def seconds_until(condition: Callable[[], Any], most: float = 600) -> float:
    began = time.monotonic()
    while time.monotonic() < began + most:
        with suppress(httpx.TransportError):
            if condition():
                return time.monotonic() - began
        time.sleep(0.1)
    raise TimeoutError(f"It did not happen within {most} s.")


def drafter_is_healthy() -> bool:
    return httpx.get(f"{_HTTP}/health", trust_env=False).is_success


def drafters_figure(name: str) -> float:
    scrape = httpx.get(f"{_HTTP}/metrics", trust_env=False).text
    return serving.metric(scrape, f"ssd_shared_{name}")


def seconds_until_a_hit(server: Server) -> float:
    before = server.metric("ssd_hits_total")
    return seconds_until(lambda: server.metric("ssd_hits_total") > before, 60)


@contextmanager
def under_load(rig: Rig, server: Server, expected: list[list[int]]) -> Iterator[None]:
    done = threading.Event()

    def ask() -> int:
        for count in itertools.count(1):
            index = count % len(expected)
            assert rig.answer(server, index) == expected[index], "A token changed."
            if done.is_set():
                break
        return count

    with ThreadPoolExecutor(1) as pool:
        asked = pool.submit(ask)
        try:
            yield
        finally:
            done.set()
    print(f"All {asked.result()} answers had plain's tokens.")


def faults(rig: Rig) -> None:
    expected, away = rig.plain_tokens(), dict[str, float]()
    with ExitStack() as stack:
        drafter = stack.enter_context(rig.drafter())
        server = stack.enter_context(rig.remote())
        seconds_until(drafter_is_healthy)
        with under_load(rig, server, expected):
            for delay, loss in ((0.001, 0.0), (0.01, 0.0), (0.01, 0.05)):
                rig.wire.delay, rig.wire.loss = delay, loss
                hits = server.metric("ssd_hits_total")
                time.sleep(15)
                hits = server.metric("ssd_hits_total") - hits
                print(
                    f"{1000 * delay:.0f} ms each way, {loss:.0%} lost: {hits:.0f} hits"
                )
                assert hits
            for seconds in (2.0, 8.0, 20.0):
                rig.wire.loss = 1.0
                time.sleep(seconds)
                rig.wire.loss = 0.0
                away[f"a partition of {seconds:.0f} s"] = seconds_until_a_hit(server)
            serving.kill_family(drafter)
            stack.enter_context(rig.drafter())
            seconds_until(drafter_is_healthy)
            away["a killed drafter's restart"] = seconds_until_a_hit(server)
        with ThreadPoolExecutor(1) as pool:
            pool.submit(rig.answer, server, 0)  # It dies with its server.
            seconds_until(lambda: drafters_figure("requests"))
            serving.kill_family(server.process)
        seconds = seconds_until(lambda: not drafters_figure("clients"), 30)
        assert not drafters_figure("kv_cache_usage_perc")
        print(f"A killed engine's memory was freed after {seconds:.1f} s.")
        server = stack.enter_context(rig.remote())
        with under_load(rig, server, expected):
            away["a killed engine's restart"] = seconds_until_a_hit(server)
    for fault, seconds in away.items():
        print(f"After {fault}, the first hit came in {seconds:.1f} s.")
    assert max(away.values()) < _MOST_SECONDS_AWAY


def speed(rig: Rig) -> None:
    """Each target has one core, and each drafter another. They take turns."""
    rig.wire.delay = 0.001
    with (
        rig.drafter(),
        rig.serve({"borrow_cores": False}) as local,
        rig.remote() as far,
    ):
        seconds_until(lambda: far.metric("ssd_drafter_up"))
        servers, tokens = {"local": local, "1 ms each way": far}, dict[str, int]()
        for index, name in itertools.product(range(len(rig.prompts)), servers):
            tokens[name] = (
                tokens.get(name, 0) + len(rig.answer(servers[name], index)) - 1
            )
        for name, server in servers.items():
            rate = tokens[name] / server.metric("ssd_step_seconds_total")
            hits = server.metric("ssd_hits_total") / server.metric("ssd_lookups_total")
            print(
                f"{name}: decoding at {rate:.2f} tok/s, with a hit rate of {hits:.2f}"
            )


def pipeline(rig: Rig, model: str) -> None:
    """vLLM's own `--nnodes`, with a stage on each host."""
    expected = rig.plain_tokens()
    flags = ["--pipeline-parallel-size=2", "--nnodes=2", f"--master-addr={wire.NEAR}"]
    os.environ["GLOO_SOCKET_IFNAME"] = wire.DEVICE
    command = [
        "env",
        f"VLLM_HOST_IP={wire.FAR}",
        serving.program("vllm"),
        "serve",
        model,
    ]
    command += [*rig.flags({}), *flags, "--node-rank=1", "--headless"]
    with rig.far(*command), rig.serve({}, *flags) as server:
        assert [rig.answer(server, n) for n in range(len(expected))] == expected
        accepted = server.metric("ssd_accepted_tokens_total")
        print(f"The tokens are plain's, and {accepted:.0f} came from drafts.")
        assert accepted and server.metric("ssd_hits_total")


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("check", choices=("faults", "speed", "pipeline"))
    args = parser.parse_args()
    wire.enter()
    os.environ.update(VLLM_SSD_KEY=secrets.token_hex(32), VLLM_HOST_IP=wire.NEAR)
    rig = Rig(args)
    if args.check == "pipeline":
        pipeline(rig, args.model)
    else:
        {"faults": faults, "speed": speed}[args.check](rig)


if __name__ == "__main__":
    main()
