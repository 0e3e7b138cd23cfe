"""A model that vLLM loads and gives a KV cache, but whose batches we lay out."""

import os
from typing import Any

import huggingface_hub
import torch
from torch import Tensor
from vllm.config import ModelConfig, VllmConfig, set_current_vllm_config
from vllm.platforms import current_platform

from vllm_ssd.compat.check import overrides, require, vllm_imports
from vllm_ssd.compat.platform import replace_cuda_streams

if current_platform.is_cpu():
    replace_cuda_streams()
with vllm_imports():
    from vllm.distributed import parallel_state
    from vllm.forward_context import set_forward_context
    from vllm.v1.engine.core import EngineCore
    from vllm.v1.executor.uniproc_executor import UniProcExecutor
    from vllm.v1.kv_cache_interface import AttentionSpec
    from vllm.v1.worker.gpu.attn_utils import build_attn_metadata
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

require(parallel_state, "_groups")
require(ModelConfig, "original_max_model_len")
require(UniProcExecutor, "_distributed_args")
require(GPUModelRunner, "model", "input_buffers", "attn_groups", "kv_caches")
require(GPUModelRunner, "kv_cache_config", "kernel_block_sizes", "model_state")


class BareModel:
    def __init__(self, config: VllmConfig) -> None:
        self._config = config
        # The core loads the model and sizes its cache; its scheduler is never run.
        self._core = EngineCore(config, _Executor, False)
        self._worker = self._core.model_executor.driver_worker
        self._runner = runner = self._worker.model_runner
        self.caches: list[Tensor] = runner.kv_caches
        _close_sockets()

        groups = runner.kv_cache_config.kv_cache_groups
        layers = config.compilation_config.static_forward_context
        self.layers = {name: layers[name] for g in groups for name in g.layer_names}
        specs = [spec for group in groups for spec in group.kv_cache_specs.values()]
        self.has_one_kind_of_block = runner.kernel_block_sizes == [
            config.cache_config.block_size
        ] and all(isinstance(spec, AttentionSpec) for spec in specs)
        self.device: torch.device = runner.device
        self.vocab_size: int = config.model_config.get_vocab_size()
        self.num_blocks: int = runner.kv_cache_config.num_blocks
        self.kv_bytes: int = sum(cache.nbytes for cache in runner.kv_caches)

    def run_sequences(
        self,
        tokens: Tensor,  # [tokens]
        positions: Tensor,  # [tokens]
        slots: Tensor,  # [tokens]
        block_table: Tensor,  # [sequences, blocks] int32
        rows: list[int],  # [sequences + 1], where each sequence's tokens start
        lengths: list[int],  # [sequences], with these tokens
    ) -> Tensor:
        """One pass on vLLM's own attention backend."""
        rows_cpu = torch.tensor(rows, dtype=torch.int32)
        lengths_cpu = torch.tensor(lengths, dtype=torch.int32)
        with set_current_vllm_config(self._config):
            metadata = build_attn_metadata(
                attn_groups=self._runner.attn_groups,
                num_reqs=len(lengths),
                num_tokens=rows[-1],
                query_start_loc_gpu=rows_cpu.to(self.device, non_blocking=True),
                query_start_loc_cpu=rows_cpu,
                max_query_len=int(rows_cpu.diff().max()),
                seq_lens=lengths_cpu.to(self.device, non_blocking=True),
                max_seq_len=max(lengths),
                block_tables=[block_table],
                slot_mappings=slots[None],
                kv_cache_config=self._runner.kv_cache_config,
                seq_lens_cpu_upper_bound=lengths_cpu,
                positions=positions,
            )
        return self.run(tokens, positions, slots, metadata)

    def run(
        self, tokens: Tensor, positions: Tensor, slots: Tensor, metadata: dict[str, Any]
    ) -> Tensor:
        """[tokens, hidden]"""
        is_padding = self._runner.input_buffers.is_padding[: len(tokens)]
        if rope := getattr(self._runner.model_state, "rope_state", None):
            # In text, all of M-RoPE's positions are the same.
            positions = rope.get_positions(len(tokens)).copy_(positions)
        with set_forward_context(
            metadata,
            self._config,
            num_tokens=len(tokens),
            slot_mapping=dict.fromkeys(self.layers, slots),
            is_padding=is_padding.fill_(False),
        ):
            return self._runner.model(
                # A draft's vocabulary may lack the target's padding rows.
                input_ids=tokens.clamp(0, self.vocab_size - 1).int(),
                positions=positions,
                inputs_embeds=None,
                intermediate_tensors=None,
            )

    def logits(self, hidden: Tensor) -> Tensor:
        return self._runner.model.compute_logits(hidden)

    def sleep(self) -> None:
        """On a GPU. The weights move to the host, and every address stays valid."""
        self._worker.sleep(level=1)

    def wake(self) -> None:
        self._worker.wake_up()

    def reload(self, model: str) -> None:
        if self._config.load_config.load_format == "dummy":
            self._config.load_config.load_format = "auto"
        self._worker.reload_weights(weights_path=model)
        huggingface_hub.close_session()


def fit_context_to_cache(config: VllmConfig) -> None:
    """vLLM then lowers `max_model_len` to what the cache holds, and does not refuse."""
    config.model_config.original_max_model_len = -1


@overrides(UniProcExecutor)
class _Executor(UniProcExecutor):
    def _distributed_args(self) -> tuple[str, int, int]:
        """vLLM's rendezvous file would outlive a drafter that is killed as it loads."""
        _, rank, local_rank = super()._distributed_args()
        return f"file:///proc/self/fd/{os.memfd_create('store')}", rank, local_rank


def _close_sockets() -> None:
    """vLLM makes process groups even for one rank, where they only listen on ports."""
    huggingface_hub.close_session()
    for reference in parallel_state._groups.values():
        if group := reference():
            group.destroy()
    torch.distributed.destroy_process_group()
