"""The target's CUDA graphs. Each width needs its own, so their grid is thinned."""

from typing import TYPE_CHECKING

from vllm.platforms import current_platform

if TYPE_CHECKING:
    from vllm.config import VllmConfig

# Request counts. The larger a count, the fewer widths have a graph for it.
_GRID = (1, 2, 4, 8, 16, 24, 32, 48, 64, 80, 96, 112, *range(128, 513, 32))
_STEP = 64  # Beyond the grid.


def thin(config: "VllmConfig") -> None:
    """Sizes that the user set stay. So do those of an earlier resolution."""
    graphs = config.compilation_config
    if graphs.decode_cudagraph_capture_request_sizes is not None:
        return
    # With a limit in tokens, width 0 has graphs for as many requests as plain vLLM.
    most = graphs.max_decode_cudagraph_capture_requests
    tokens = graphs.max_cudagraph_capture_size
    if tokens := tokens or max(graphs.cudagraph_capture_sizes or [0]):
        graphs.max_decode_cudagraph_capture_tokens = (
            graphs.max_decode_cudagraph_capture_tokens or tokens
        )
        return
    defaults = current_platform.get_cudagraph_capture_defaults(config)
    if most is None:
        tokens = defaults.max_decode_tokens or defaults.legacy_max_tokens
        tokens = graphs.max_decode_cudagraph_capture_tokens or tokens
        graphs.max_decode_cudagraph_capture_tokens = tokens
        most = defaults.max_decode_requests or tokens
    most = min(most, config.scheduler_config.max_num_seqs)
    grid = (*_GRID, *range(_GRID[-1] + _STEP, most, _STEP))
    sizes = [count for count in grid if count < most] + [most]
    graphs.decode_cudagraph_capture_request_sizes = sizes if most else []
