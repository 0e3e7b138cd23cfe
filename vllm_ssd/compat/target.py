"""The target's pass: its layers, its attention metadata, and its CUDA graphs."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from vllm.config import CUDAGraphMode
from vllm.v1.kv_cache_interface import MambaSpec

from vllm_ssd.compat.check import require, vllm_imports, wrap
from vllm_ssd.compat.paths import follows_paths
from vllm_ssd.compat.runner import GPUModelRunner, InputBatch

with vllm_imports():
    from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager
    from vllm.v1.worker.gpu.model_states.default import DefaultModelState
    from vllm.v1.worker.gpu.model_states.mamba_hybrid import MambaHybridModelState

require(GPUModelRunner, "model_state", "kv_cache_config", "rejection_sampler")
require(GPUModelRunner, "cudagraph_manager", "capture_model", "max_num_tokens")
require(GPUModelRunner, "sampler")
require(CudaGraphManager, "graphs", "release_graphs", "cudagraph_mode")
require(DefaultModelState, "prepare_attn", "postprocess_state")
require(
    InputBatch,
    *("num_reqs_after_padding", "num_tokens_after_padding", "num_draft_tokens"),
    *("query_start_loc", "cu_num_logits", "cu_num_logits_np"),
    *("positions", "input_ids", "expanded_idx_mapping"),
)

# It gets the batch, each layer's metadata, each KV group's slots, and whether the pass
# is one whole CUDA graph. It gives the metadata to use.
AttentionHook = Callable[[InputBatch, dict[str, Any], Tensor, bool], dict[str, Any]]


class Target:
    def __init__(self, worker: Any) -> None:
        self._runner = runner = worker.model_runner
        self.verifier, self.max_tokens = runner.rejection_sampler, runner.max_num_tokens
        layers = runner.vllm_config.compilation_config.static_forward_context
        of_a_head = getattr(runner.speculator, "draft_attn_layer_names", ())
        # Layers by name: those of attention for each KV group, and the recurrent ones
        # for each group that has any.
        self.groups: list[dict[str, Any]] = []
        self.recurrent: list[dict[str, Any]] = []
        self.state_block_size = 0
        for group in runner.kv_cache_config.kv_cache_groups:
            own = {n: layers[n] for n in group.layer_names if n not in of_a_head}
            specs = group.kv_cache_specs.values()
            if own and any(isinstance(spec, MambaSpec) for spec in specs):
                self.recurrent.append(own)
                self.state_block_size, own = group.block_size, {}
            self.groups.append(own)

    @property
    def state_bytes(self) -> int:
        """Those of one request's recurrent state, on this rank."""
        layers = (layer for group in self.recurrent for layer in group.values())
        return sum(cache[0].nbytes for layer in layers for cache in layer.kv_cache)

    @property
    def has_known_state(self) -> bool:
        """Whether the model state is of a class that trees are known to suit. Both
        derive M-RoPE's positions from the batch's, after our hook has set those."""
        state = self._runner.model_state
        return type(state) in (DefaultModelState, MambaHybridModelState)

    @property
    def chain_processors(self) -> list[str]:
        """The logits processors that need chains. They come from the config, from the
        model, or from any installed package."""
        processors = self._runner.sampler.logits_processors
        return [type(one).__name__ for one in processors if not follows_paths(one)]

    @property
    def graphs_hold_prompts(self) -> bool:
        """Then a graph's attention must serve rows of any kind."""
        mode = self._runner.cudagraph_manager.cudagraph_mode
        return mode.mixed_mode() == CUDAGraphMode.FULL

    @property
    def has_graphs(self) -> bool:
        return bool(self._runner.cudagraph_manager.graphs)

    def capture_again(self) -> None:
        """vLLM captures a head's graphs along with the target's."""
        of_a_head = vars(self._runner.speculator).values()
        managers = [one for one in of_a_head if isinstance(one, CudaGraphManager)]
        managers.append(self._runner.cudagraph_manager)
        # PyTorch cannot capture into a pool whose last graph has gone, so these stay.
        old_graphs = [graph for one in managers for graph in one.graphs.values()]
        for manager in managers:
            manager.release_graphs()
        self._runner.capture_model()
        old_graphs.clear()

    def hook_attention(self, hook: AttentionHook | None) -> None:
        state = self._runner.model_state
        vars(state).pop("prepare_attn", None)  # That is any earlier hook.
        if not hook:
            return

        @wrap(state)
        def prepare_attn(
            vllms: Any,
            input_batch: InputBatch,
            cudagraph_mode: CUDAGraphMode,
            block_tables: Sequence[Tensor],
            slot_mappings: Tensor,
            *args: Any,
            for_capture: bool = False,
            **kwargs: Any,
        ) -> dict[str, Any]:
            given = input_batch, cudagraph_mode, block_tables, slot_mappings
            metadata = vllms(*given, *args, for_capture=for_capture, **kwargs)
            is_graph = for_capture or cudagraph_mode == CUDAGraphMode.FULL
            return hook(input_batch, metadata, slot_mappings, is_graph)

    def hook_commit(self, hook: Callable[[], None] | None) -> None:
        """It runs once a step's tokens are committed, and before vLLM saves recurrent
        states for the prefix cache."""
        state = self._runner.model_state
        vars(state).pop("postprocess_state", None)
        if not hook:
            return

        @wrap(state)
        def postprocess_state(vllms: Any, *args: Any, **kwargs: Any) -> None:
            hook()
            vllms(*args, **kwargs)
