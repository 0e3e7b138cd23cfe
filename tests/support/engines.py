"""Real engines, each in a process of its own that runs the functions it is sent."""

import multiprocessing
import os
import sys
import time
import traceback
from collections import Counter
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import cloudpickle
import psutil

from support import pace
from support.spare import Spare

# Forking from a process that has imported vLLM saves most of an engine's start.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["support.preload"])
# Other processes find that module and the tests' plugins through the environment.
_HERE = Path(__file__).parent
_paths = [str(_HERE.parent), str(_HERE / "plugin")]
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [*_paths, os.environ.get("PYTHONPATH")])
)
sys.path.append(_paths[1])

PACED, REAL_CLOCK = {pace.SWITCH: "1"}, {pace.SWITCH: "0"}

DEFAULTS = {
    "dtype": "float32",
    "enforce_eager": True,
    "max_model_len": 256,
    "block_size": 16,
    "max_num_seqs": 16,
    "kv_cache_memory_bytes": 400 << 20,
    "gpu_memory_utilization": 0.2,
    "disable_log_stats": False,
}


def ssd(draft, k=4, options=None, **config):
    """The default options, but for those that are a test's subject."""
    if k:
        config["num_speculative_tokens"] = k
    if options:
        config["speculator_options"] = options
    return {"method": "ssd", "model": draft, **config}


class RemoteError(Exception):
    pass


class Host:
    """A process that holds `build()`; `run(f, *args)` gives `f(that, *args)`."""

    def __init__(self, build, env=None, forked=True):
        """A forked one starts sooner, but vLLM has already chosen its platform."""
        context = _context if forked else multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        env = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"} | PACED | (env or {})
        self._process = context.Process(
            target=_serve, args=(theirs, env, _dumps(build))
        )
        self._process.start()
        theirs.close()
        self.pid = self._process.pid
        try:
            self._reply()
        except BaseException:
            self.close()
            raise

    def run(self, function, *args):
        self._pipe.send_bytes(_dumps(function, *args))
        return self._reply()

    def close(self):
        self._pipe.close()
        if self._process.is_alive():
            for process in psutil.Process(self.pid).children(recursive=True):
                end(process.pid)
            self._process.kill()
        self._process.join()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.close()

    def _reply(self):
        ok, value = cloudpickle.loads(self._pipe.recv_bytes())
        if not ok:
            raise RemoteError(value)
        return value


class Engine(Host):
    def __init__(self, model, spec=None, env=None, cores=None, spare=True, **args):
        def build():
            from vllm import LLM

            os.sched_setaffinity(0, cores or os.sched_getaffinity(0))
            if spec and spare and "TRITON_INTERPRET" in os.environ:
                Spare()
            return LLM(model, speculative_config=spec, **DEFAULTS | args)

        super().__init__(build, env)

    def generate(self, prompts, params, **kwargs):
        """`params` is a dict of `SamplingParams` arguments, or one for each prompt."""
        return self.run(generate, prompts, params, kwargs)

    def tokens(self, prompts, params, **kwargs):
        return tokens_of(self.generate(prompts, params, **kwargs))

    def stats(self):
        import vllm_ssd

        return self.run(vllm_ssd.stats)

    def metric(self, name):
        return self.run(
            lambda llm: sum(m.value for m in llm.get_metrics() if m.name == name)
        )

    @contextmanager
    def counting(self):
        """Gives what the stats grew by in the block, and `acceptance`, once it ends.

        That is over the drafts' main lines, since side branches cannot all be accepted.
        """
        before, grown = self.stats(), Counter()
        yield grown
        for key, value in self.stats().items():
            grown[key] = (value or 0) - (before[key] or 0)
        in_line = grown["drafted_tokens"] - grown["side_tokens"]
        grown["acceptance"] = grown["accepted_tokens"] / max(1, in_line)


def generate(llm, prompts, params, kwargs=None):
    from vllm import SamplingParams

    each = params if isinstance(params, list) else [params] * len(prompts)
    base = {"temperature": 0, "max_tokens": 32, "ignore_eos": True}
    params = [SamplingParams(**base | one) for one in each]
    return llm.generate(prompts, params, use_tqdm=False, **kwargs or {})


def speculator_of(llm):
    return llm.llm_engine.model_executor.driver_worker.model_runner.speculator


def proposer_of(llm):
    return speculator_of(llm).source.proposer


def switch_fallback(llm, kind):
    """The drafter does not know the fallback, so one engine can try them all."""
    from vllm_ssd.paper.proposer import proposer_class

    proposer = proposer_of(llm)
    proposer._options = replace(proposer._options, fallback=kind)
    proposer.__class__ = proposer_class(proposer._options)
    proposer.reset()


def tokens_of(outputs):
    return [list(one.token_ids) for output in outputs for one in output.outputs]


def wait_for(condition, seconds):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"not within {seconds} s"
        time.sleep(0.05)
    return result


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def end(pid):
    try:
        psutil.Process(pid).kill()
    except psutil.NoSuchProcess:
        return


def _dumps(function, *args):
    module = sys.modules.get(function.__module__)
    if module and "test_" in module.__name__:  # The other process cannot import it.
        cloudpickle.register_pickle_by_value(module)
    return cloudpickle.dumps((function, args))


def _serve(pipe, env, build):
    os.environ.update(env)
    held, message = [], build
    while True:
        try:
            function, args = cloudpickle.loads(message)
            result = function(*held, *args)
            if message is build:
                held, result = [result], None
            reply = True, result
        except Exception:
            reply = False, traceback.format_exc(-5)
        pipe.send_bytes(cloudpickle.dumps(reply))
        try:
            message = pipe.recv_bytes()
        except EOFError:
            return
