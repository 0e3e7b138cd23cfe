"""The vLLM config that the draft is loaded with, and the size of its KV pool."""

from vllm.config import VllmConfig
from vllm.engine.arg_utils import EngineArgs

from vllm_ssd.drafter.roster import branch_blocks
from vllm_ssd.link.messages import Load

_BLOCK_SIZE = 16  # Small, since each branch has blocks of its own.


def draft_config(load: Load) -> VllmConfig:
    config = EngineArgs(
        **load.engine_args,
        skip_tokenizer_init=True,
        block_size=_BLOCK_SIZE,
        distributed_executor_backend="uni",
        # One block table then serves every layer, windowed or not.
        disable_hybrid_kv_cache_manager=True,
        enable_prefix_caching=False,
        async_scheduling=False,
    ).create_engine_config()
    config.cache_config.enable_extensible_kv_cache = False
    config.kernel_config.enable_jit_warmup = False
    if config.parallel_config.worker_cls.endswith(".PortableWorker"):
        config.parallel_config.worker_cls = "vllm_ssd.drafter.int8.Int8Worker"
    if load.max_kv_bytes:
        config.cache_config.kv_cache_memory_bytes = _kv_bytes(config, load)
    return config


def _kv_bytes(config: VllmConfig, load: Load) -> int:
    """Enough for a full batch at the widest budget, if allowed; never less than one."""
    model, parallel = config.model_config, config.parallel_config
    heads = model.get_num_layers(parallel) * model.get_num_kv_heads(parallel)
    token_bytes = heads * 2 * model.get_head_size() * model.dtype.itemsize
    size = config.cache_config.block_size
    branches = (load.max_budget + 2) * branch_blocks(size, load.draft_len) * size
    request = (model.max_model_len + branches) * token_bytes
    scratch = config.scheduler_config.max_num_batched_tokens * load.draft_len + size
    pool = max(request, min(request * load.num_slots, load.max_kv_bytes or 0))
    return pool + scratch * token_bytes
