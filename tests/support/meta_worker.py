"""vLLM's model runner for an H100, on meta tensors, which have sizes but no data.

So a step's peak memory can be counted at a real model's size. Triton's kernels do
nothing, and whatever the host reads from the device is 1. CUDA graphs and the
allocator's fragmentation are not counted.
"""

import os
import sys
import weakref
from importlib import import_module
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction
from vllm import SamplingParams
from vllm.config import set_current_vllm_config
from vllm.platforms import current_platform
from vllm.utils import torch_utils
from vllm.v1.core.sched.output import CachedRequestData, NewRequestData, SchedulerOutput
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor.uniproc_executor import UniProcExecutor
from vllm.v1.request import Request
from vllm.v1.sample.ops import topk_topp_triton
from vllm.v1.worker.gpu import buffer_utils
from vllm.v1.worker.gpu.warmup import warmup_kernels
from vllm.v1.worker.gpu_worker import Worker, init_worker_distributed_environment
from vllm.v1.worker.worker_base import CompilationTimes

from support.stand_in_cuda import MEMORY, _front_end, _unpickle

META = torch.device("meta")
_KV_BYTES = 40 << 30
_FLAGS = (
    *("--load-format=dummy", "--skip-tokenizer-init", "--enforce-eager"),
    "--attention-backend=TRITON_ATTN",
)
_IN_PLACE = (
    *("rms_norm", "fused_add_rms_norm", "silu_and_mul"),
    *("rotary_embedding", "rotary_embedding_out"),
)


class Memory(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.now = self.peak = 0
        self._seen = weakref.WeakSet()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = {k: v for k, v in (kwargs or {}).items() if k != "pin_memory"}
        with self:  # In inference mode, composite operators arrive whole.
            if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        if op is torch.ops.aten.copy_.default and args[1].is_meta:
            return args[0] if args[0].is_meta else args[0].fill_(1)
        is_to_host = kwargs.get("device", META) != META
        if op is torch.ops.aten._to_copy.default and args[0].is_meta and is_to_host:
            return torch.ones(args[0].shape, dtype=args[0].dtype)
        result = op(*args, **kwargs)
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and tensor.is_meta:
                self._count(tensor.untyped_storage())
        return result

    def _count(self, storage):
        if storage not in self._seen:
            self._seen.add(storage)
            self._change(size := storage.nbytes())
            weakref.finalize(storage, self._change, -size)

    def _change(self, size):
        self.now += size
        self.peak = max(self.peak, self.now)

    def take_peak(self):
        peak, self.peak = self.peak, self.now
        return peak


class MetaWorker(Worker):
    def init_device(self):
        self.device = META
        self.load_config.device = "meta"
        init_worker_distributed_environment(
            self.vllm_config, 0, self.distributed_init_method, 0, "gloo"
        )
        self._init_workspace_and_model_runner()

    def load_model(self):
        with set_current_vllm_config(self.vllm_config):
            self.model_runner.load_model()

    def determine_available_memory(self):
        self.model_runner.profile_run()
        return _KV_BYTES

    def compile_or_warm_up_model(self):
        warmup_kernels(self.model_runner, self.execute_model, self.sample_tokens)
        return CompilationTimes(0.0, 0.0)


class _HostBuffer:
    """A GPU reads these in the host's memory."""

    def __init__(self, size, dtype):
        self.cpu = torch.zeros(size, dtype=dtype, device="cpu")
        self.np = self.cpu.numpy()
        self._view = torch.zeros((), dtype=dtype, device=META).expand(self.cpu.shape)

    def uva(self, n=None):
        return self._view[:n]


def peaks(argv, usage):
    """The GiB besides weights and KV: at start-up, and in the largest steps that the
    scheduler may ask for. `usage` picks the defaults of `vllm serve` or of `LLM`."""
    _stand_in_for_the_device()
    argv = [*argv, f"--worker-cls={__name__}.MetaWorker", *_FLAGS]
    config = _unpickle(_front_end(argv, usage)[0])
    config.cache_config.enable_extensible_kv_cache = False
    with Memory() as memory:
        core = EngineCore(config, UniProcExecutor, False)
        worker = core.model_executor.driver_worker
        held = _weights_and_kv(worker)
        found = {"warm-up": memory.take_peak()}
        for name, params in (
            ("greedy step", SamplingParams(temperature=0)),
            ("step with every option", SamplingParams.for_sampler_warmup()),
        ):
            for requests, width in _largest_steps(config, core.scheduler):
                _step(worker, params, requests, width)
            found[name] = memory.take_peak()
    return SimpleNamespace(
        gib={name: (peak - held) / 2**30 for name, peak in found.items()},
        k=config.num_speculative_tokens,
        has_trees=bool(getattr(worker.model_runner.rejection_sampler, "trees", None)),
    )


def _stand_in_for_the_device():
    h2d = torch_utils.async_tensor_h2d
    import_module("vllm.v1.worker.cpu.shm")  # Its streams and events do nothing.
    torch_utils.async_tensor_h2d = h2d
    for name, module in sys.modules.items():
        if name.startswith("vllm.") and "PIN_MEMORY" in vars(module):
            module.PIN_MEMORY = False
    torch.Tensor.is_cuda = property(lambda tensor: tensor.is_meta)
    # Stock's drafter imports these, which need compiled operators. Nothing is compiled.
    sys.modules["vllm.compilation.passes.pass_manager"] = SimpleNamespace(
        PostGradPassManager=None
    )
    buffer_utils.UvaBuffer = buffer_utils.NonUvaBuffer = _HostBuffer
    JITFunction.run = Autotuner.run = _write_in_place
    current_platform.num_compute_units = lambda gpu=0: 132
    topk_topp_triton.capacity = lambda *args: 2 * 132  # It asks a compiled kernel.
    torch.cuda.get_device_properties = lambda gpu=0: SimpleNamespace(
        total_memory=MEMORY, multi_processor_count=132
    )
    current_platform.opaque_attention_op = lambda: False
    os.environ["VLLM_USE_FLASHINFER_SAMPLER"] = "0"
    torch.accelerator.current_device_index = lambda: 0
    for name in _IN_PLACE:
        setattr(torch.ops._C, name, _write_in_place)
    current_platform.get_current_memory_usage = lambda device=None: 0


def _write_in_place(*args, **kwargs):
    """A kernel allocates nothing, and on meta tensors it has nothing to write."""


def _weights_and_kv(worker):
    models = filter(None, (worker.get_model(), worker.get_draft_model()))
    tensors = [one for model in models for one in model.parameters()]
    storages = {
        one.untyped_storage() for one in tensors + worker.model_runner.kv_caches
    }
    return sum(storage.nbytes() for storage in storages)


def _largest_steps(config, scheduler):
    """Each is a number of requests, and their width."""
    limits, width = config.scheduler_config, config.num_speculative_tokens
    if not (widths := scheduler.dynamic_sd_lookup):
        return [(limits.max_num_seqs, width)]
    widths.feedback = widths.feedback._replace(width=width, batch=limits.max_num_seqs)
    most_requests = {
        widths[batch]: batch
        for batch in range(1, limits.max_num_seqs + 1)
        if batch * (widths[batch] + 1) <= limits.max_num_batched_tokens
    }
    return [(batch, width) for width, batch in most_requests.items()]


def _step(worker, params, requests, width):
    names = [str(number) for number in range(requests)]
    prefill, decode, finish = (SchedulerOutput.make_empty() for _ in range(3))
    blocks = tuple([1, 2] for _ in worker.model_runner.kv_cache_config.kv_cache_groups)
    prefill.scheduled_new_reqs = [
        NewRequestData.from_request(Request(name, [5], params, None), blocks, [5])
        for name in names
    ]
    decode.scheduled_cached_reqs = running = CachedRequestData.make_empty()
    running.req_ids, running.new_block_ids = names, [None] * requests
    running.num_computed_tokens = running.num_output_tokens = [1] * requests
    decode.scheduled_spec_decode_tokens = dict.fromkeys(names, [0] * width)
    for step, rows in ((prefill, 1), (decode, 1 + width)):
        step.num_scheduled_tokens = dict.fromkeys(names, rows)
        step.total_num_scheduled_tokens = requests * rows
        step.num_spec_tokens_to_schedule = width
        worker.execute_model(step)
        worker.sample_tokens(None)
    finish.finished_req_ids = set(names)
    worker.execute_model(finish)
