"""CUDA graphs for a machine with no GPU.

As on a GPU, a capture may not read a tensor on the host, and a replay runs the same
operators on the same memory with no Python between them.
"""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from support.no_reads import no_host_reads


class Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.replays = [], 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        from vllm import forward_context

        result = operator(*args, **kwargs or {})
        # An attention kernel gets its pointers from this while it is captured.
        context = forward_context._forward_context
        self.calls.append((operator, args, kwargs or {}, context, result))
        return result

    def replay(self):
        from vllm.forward_context import override_forward_context

        self.replays += 1
        for operator, args, kwargs, context, result in self.calls:
            with override_forward_context(context):
                fresh = operator(*args, **kwargs)
            for old, new in zip(tree_leaves(result), tree_leaves(fresh), strict=True):
                if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


@contextmanager
def _capture(graph, pool):
    with graph, no_host_reads():
        yield


def install():
    from vllm_ssd_kernels import native, noised_topk

    # A CPU's cache of noise rows is keyed by value; a GPU has the kernel instead.
    noised_topk._add_cached_noise = noised_topk._add_noise
    # The stand-in sees only operators, and so would miss a call of a C kernel.
    native.load = lambda *kernel: None
    torch.cuda.CUDAGraph, torch.cuda.graph = Graph, _capture
    torch.cuda.graph_pool_handle = object


def for_target(runner, rows, requests):
    """Gives the runner vLLM's own manager of graphs, and returns its capture."""
    from vllm.config import CUDAGraphMode
    from vllm.v1.worker.gpu import cudagraph_utils as graphs

    @contextmanager
    def capture(graph, pool, stream):
        with graph:  # A CPU's attention kernel reads its layout on the host.
            yield

    torch.cuda.CUDAGraph, torch.cuda.graph = Graph, capture
    graphs.graph_capture = lambda *args: nullcontext(SimpleNamespace(stream=None))
    graphs.capture_pool = lambda *args: nullcontext()
    type(graphs.current_platform).get_global_graph_pool = lambda self: None
    graphs.CudaGraphManager._capture_stream = lambda *args: None
    config, mode = runner.vllm_config, CUDAGraphMode.FULL_DECODE_ONLY
    config.compilation_config.decode_cudagraph_capture_request_sizes = requests
    config.compilation_config.max_cudagraph_capture_size = rows * max(requests)
    runner.cudagraph_manager = manager = graphs.ModelCudaGraphManager(
        config, runner.device, mode, {rows: max(requests)}
    )
    inputs = runner.model, runner.model_state, runner.input_buffers, None
    layers = runner.block_tables, runner.attn_groups, runner.kv_cache_config
    return torch.inference_mode()(lambda: manager.capture(*inputs, *layers))
