"""vLLM's real CUDA platform, on a machine that it is told has H100s.

Only the driver and the compiled kernels are stood in for. So an engine can be taken as
far as its first allocation: its config, its placement and its drafter's config.
"""

import json
import os
import pickle
import shlex
import sys
import traceback
from contextlib import redirect_stdout
from importlib import import_module
from io import StringIO
from types import ModuleType, SimpleNamespace

MEMORY = 80 << 30
_IDLE = 500 << 20  # What the driver keeps on a GPU that nobody uses.
_COMPILED = (
    *("_C_stable_libtorch", "_moe_C_stable_libtorch", "_qutlass_C"),
    *("vllm_flash_attn._vllm_fa2_C", "vllm_flash_attn._vllm_fa3_C"),
)
_machine = SimpleNamespace(gpus=8, used={}, capability=(9, 0))


def install():
    """For a new process, before it imports Triton or asks vLLM for its platform."""
    for name in ("TRITON_INTERPRET", "CUDA_VISIBLE_DEVICES", "VLLM_SSD_PORTABLE"):
        os.environ.pop(name, None)
    os.environ["VLLM_LOGGING_LEVEL"] = "ERROR"
    for name in _COMPILED:
        sys.modules[f"vllm.{name}"] = ModuleType(name)

    import torch
    from triton.backends import backends

    backends["nvidia"].driver.is_active = staticmethod(lambda: True)
    torch.cuda._device_count_nvml = torch.accelerator.device_count = _visible_gpus
    torch.cuda.get_device_capability = lambda gpu=0: _machine.capability
    torch.cuda.get_device_properties = lambda gpu=0: SimpleNamespace(
        total_memory=MEMORY
    )
    for question in ("scaled_mm_supports_fp8", "scaled_mm_supports_block_fp8"):
        setattr(torch.ops._C, f"cutlass_{question}", lambda capability: True)
    _answer_for_the_driver()

    from vllm.platforms import current_platform

    assert current_platform.is_cuda()
    # Imported once, for every process that is forked from this one.
    for module in ("engine.arg_utils", "entrypoints.common.cli_args", "v1.engine.core"):
        import_module(f"vllm.{module}")
    import_module("vllm.v1.worker.gpu.model_runner")


def serve(command, gpus, used=None, capability=(9, 0), env=None):
    """What `vllm serve COMMAND` would start: one record for each replica.

    Each of vLLM's processes is a fork of this one, which has never selected "ssd". So
    like a spawned process, it knows only what was pickled for it.
    """
    assert "vllm_ssd.worker.config" not in sys.modules
    vars(_machine).update(gpus=gpus, used=used or {}, capability=capability)
    env = dict(os.environ) | (env or {})
    argv = shlex.split(command) if isinstance(command, str) else command
    config, replicas, graphs = _in_a_process(env, _front_end, argv)
    started = []
    for replica in range(replicas):
        again, seen = _in_a_process(env, _engine, config, replica, replicas)
        seen.graphs_at_first = graphs
        if seen.method == "ssd":
            vars(seen).update(_in_a_process(env, _worker, again))
            if not seen.head and seen.env["CUDA_VISIBLE_DEVICES"]:
                seen.drafter = _in_a_process(seen.env, _drafter, seen.load)
        started.append(seen)
    return started


def reason_for_chains(argv, capability):
    """What `doctor` would give."""

    def reason():
        from vllm_ssd.compat.attention import expected_obstacle
        from vllm_ssd.config import chains

        config = _unpickle(_front_end(argv)[0])
        return chains.reason(config) or expected_obstacle(config)

    vars(_machine).update(gpus=1, used={}, capability=capability)
    return _in_a_process(dict(os.environ), reason)


def doctor_and_engine(path, env, change):
    """For one file of `vllm serve --config`: `doctor`'s exit code and output, and what
    the engine does. That is "trees", "chains: " with the reason, or "refused: "."""
    vars(_machine).update(gpus=8, used={}, capability=(9, 0))
    env = dict(os.environ) | env
    doctor = _in_a_process(env, _doctor, path, change)
    try:
        argv = [json.loads(path.read_text())["model"], "--config", str(path)]
        config, replicas, _ = _in_a_process(env, _front_end, argv)
        config, _ = _in_a_process(env, _engine, config, 0, replicas)
        return doctor, _in_a_process(env, _shape, config, change)
    except RuntimeError as error:
        return doctor, f"refused: {error}"


def _change_the_machine(change):
    from vllm.platforms import PlatformEnum, current_platform

    from vllm_ssd.compat import versions

    if change == "newer":
        versions.version = lambda name: "0.99.0"
    elif change == "another accelerator":
        type(current_platform)._enum = PlatformEnum.XPU


def _doctor(path, change):
    from vllm_ssd import cli
    from vllm_ssd.measure import size

    _change_the_machine(change)
    size.least_bytes = lambda model: 0  # The largest of these models need not fit.
    # Adaptive verification has vLLM import its compiler, which needs compiled kernels.
    sys.modules.setdefault("vllm.compilation.backends", SimpleNamespace(model_tag=""))
    with redirect_stdout(StringIO()) as said:
        return cli.main(["doctor", "--config", str(path)]), said.getvalue()


def _shape(pickled, change):
    """The worker's own checks. One of the target's attention layers is really built."""
    import torch
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.layers.attention import Attention
    from vllm.utils.torch_utils import set_default_torch_dtype

    from vllm_ssd.compat.attention import allow_custom_attention
    from vllm_ssd.config import checks
    from vllm_ssd.verify import shape

    config, said = _unpickle(pickled), []
    _change_the_machine(change)
    shape.logger.info = lambda text, reason: said.append(reason)
    checks.check_engine(config)
    found, model = shape.Shape(config), config.model_config
    if found._is_wanted:
        size, heads = model.get_head_size(), model.get_total_num_kv_heads()
        with set_current_vllm_config(config), set_default_torch_dtype(model.dtype):
            layer = Attention(heads, size, 1.0, cache_config=config.cache_config)
        layer.kv_cache = torch.empty(0, 2 * size)
        found._refuse(allow_custom_attention([layer]))
    return f"chains: {said[0]}" if said else "trees"


def on_gpus(gpus, function, *args):
    _machine.gpus = gpus
    return _in_a_process(dict(os.environ), function, *args)


def _front_end(argv, usage="OPENAI_API_SERVER"):
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.entrypoints.common.cli_args import make_arg_parser
    from vllm.usage.usage_lib import UsageContext
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    args = make_arg_parser(FlexibleArgumentParser()).parse_args(argv)
    args.model = args.model_tag
    config = AsyncEngineArgs.from_cli_args(args).create_engine_config(
        UsageContext[usage]
    )
    replicas = config.parallel_config.data_parallel_size_local
    return pickle.dumps(config), replicas, _graphs(config)


def _engine(pickled, replica, replicas):
    """The steps of `EngineCoreProc.run_engine_core` that touch the config."""
    config = _unpickle(pickled)
    parallel = config.parallel_config
    parallel.data_parallel_index = replica
    is_parallel = parallel.data_parallel_size > 1
    if is_parallel:
        parallel.data_parallel_rank_local = replica
    if is_parallel and config.model_config.is_moe:
        parallel.data_parallel_rank = replica
    else:
        parallel.reconfigure_for_independent_dp_rank()
    config.__post_init__()
    spec, scheduler = config.speculative_config, config.scheduler_config
    made = scheduler.get_scheduler_cls()
    if not isinstance(made, type):
        made = import_module(made.__module__).scheduler_class(config)
    return pickle.dumps(config), SimpleNamespace(
        method=spec and (spec.custom_method or spec.method),
        schedulers={cls.__name__ for cls in made.__mro__},
        async_scheduling=scheduler.async_scheduling,
        max_num_seqs=scheduler.max_num_seqs,
        graphs=_graphs(config),
        decode_graphs=_decode_graphs(config, config.uniform_decode_query_len),
        # Stock also captures its draft's first pass, and its later ones.
        draft_graphs=len(_decode_graphs(config, config.uniform_decode_query_len + 1))
        + len(config.get_draft_decode_cudagraph_request_sizes()),
    )


def _decode_graphs(config, widest):
    """The requests and rows of each, as vLLM's graph manager works them out."""
    from vllm.config import compilation

    return compilation.decode_cudagraph_capture_shapes(
        config.compilation_config.decode_cudagraph_capture_request_sizes or [],
        config.get_decode_cudagraph_query_lens(widest),
        compilation.decode_cudagraph_capture_max_tokens(config.compilation_config),
    )


def _worker(pickled):
    """The rank that owns the drafter: the first of the last pipeline stage."""
    import torch
    from vllm.platforms import current_platform, interface

    config = _unpickle(pickled)
    parallel, spec = config.parallel_config, config.speculative_config
    if parallel.assigned_physical_gpu_ids is not None:
        interface.set_assigned_physical_gpu_ids(parallel.assigned_physical_gpu_ids)
    rank = parallel.get_local_gpu_index(
        parallel.world_size - parallel.tensor_parallel_size
    )
    device = torch.device(
        "cuda", current_platform.logical_device_id_to_visible_device_id(rank)
    )
    import_module(spec.speculator_config.speculator_class.rpartition(".")[0])

    from vllm_ssd.config import checks
    from vllm_ssd.config.placement import place
    from vllm_ssd.sources.model import launch
    from vllm_ssd.verify import shape
    from vllm_ssd.worker.host import describe_host

    checks.check_engine(config)
    seen = {
        "query_lens": _query_lens(config),
        "wants_trees": shape.Shape(config)._is_wanted,
        "head": spec.ssd_head and _head(config),
    }
    if spec.ssd_head:
        return seen
    placement = place(spec.ssd_options.draft_device, describe_host(config, device))
    return seen | {
        "placement": placement,
        "load": launch.load_message(config, placement),
        "env": launch.environment(placement),
    }


def _query_lens(config):
    return config.get_decode_cudagraph_query_lens(config.uniform_decode_query_len)


def _head(config):
    """Some heads resolve their copy of the config again as they load."""
    from vllm.config import replace
    from vllm.model_executor.model_loader.utils import get_draft_load_config

    from vllm_ssd.compat.heads import stock_config

    spec = config.speculative_config
    own = replace(stock_config(config, spec.ssd_depth or spec.num_speculative_tokens))
    return SimpleNamespace(
        method=spec.method,
        depth=spec.ssd_depth,
        load_format=get_draft_load_config(own).load_format,
        query_lens=_query_lens(own),
        graphs=_graphs(config),
    )


def _drafter(load):
    from vllm.platforms import current_platform

    from vllm_ssd.drafter.model.config import draft_config

    config = draft_config(load)
    backend = config.attention_config.backend
    return SimpleNamespace(
        gpus=current_platform.device_count(),
        kv_bytes=config.cache_config.kv_cache_memory_bytes,
        gpu_share=config.cache_config.gpu_memory_utilization,
        compiled=bool(config.compilation_config.mode),
        backend=backend and backend.name,
    )


def _unpickle(config):
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    return pickle.loads(config)


def _graphs(config):
    compilation = config.compilation_config
    return (
        compilation.cudagraph_mode.name,
        compilation.cudagraph_capture_sizes,
        compilation.decode_cudagraph_capture_request_sizes,
    )


def _in_a_process(env, function, *args):
    reader, writer = os.pipe()
    if not (pid := os.fork()):
        try:
            os.environ.clear()
            os.environ.update(env)
            reply = pickle.dumps((None, function(*args)))
        except BaseException:
            reply = pickle.dumps((traceback.format_exc(-4), None))
        with open(writer, "wb") as file:
            file.write(reply)
        os._exit(0)
    os.close(writer)
    with open(reader, "rb") as file:
        error, result = pickle.load(file)
    os.waitpid(pid, 0)
    if error:
        raise RuntimeError(f"In {function.__name__}: {error}")
    return result


def _visible_gpus():
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return (
        _machine.gpus if visible is None else len([*filter(None, visible.split(","))])
    )


def _answer_for_the_driver():
    from vllm.third_party import pynvml

    def handle(index):
        if not 0 <= index < _machine.gpus:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_INVALID_ARGUMENT)
        return index

    def memory(gpu):
        used = _IDLE + _machine.used.get(gpu, 0)
        return SimpleNamespace(total=MEMORY, used=used, free=MEMORY - used)

    answers = {
        "Init": lambda: None,
        "Shutdown": lambda: None,
        "DeviceGetCount": lambda: _machine.gpus,
        "DeviceGetHandleByIndex": handle,
        "DeviceGetName": lambda gpu: "NVIDIA H100 80GB HBM3",
        "DeviceGetUUID": lambda gpu: f"GPU-{gpu}",
        "DeviceGetCudaComputeCapability": lambda gpu: _machine.capability,
        "DeviceGetMemoryInfo": memory,
        "DeviceGetP2PStatus": lambda *pair: pynvml.NVML_P2P_STATUS_OK,
    }
    for name, answer in answers.items():
        setattr(pynvml, f"nvml{name}", answer)
