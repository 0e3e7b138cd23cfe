"""The vLLM config that the draft is loaded with, and the size of its KV cache."""

from vllm.config import VllmConfig
from vllm.engine.arg_utils import EngineArgs

from vllm_ssd.compat import registries
from vllm_ssd.compat.bare_model import fit_context_to_cache
from vllm_ssd.drafter.sizes import BLOCK_SIZE, node_count
from vllm_ssd.link.messages import Load

INT8_WORKER = "vllm_ssd.portable.int8_worker.Int8Worker"


def draft_config(load: Load) -> VllmConfig:
    args = EngineArgs(
        **load.engine_args,
        skip_tokenizer_init=True,
        language_model_only=True,
        block_size=BLOCK_SIZE,
        distributed_executor_backend="uni",
        # One block table then serves every layer, windowed or not.
        disable_hybrid_kv_cache_manager=True,
        enable_prefix_caching=False,
        async_scheduling=False,
    )
    # Offline, vLLM turns a name into its folder in the default cache, which would hide
    # the weights in `download_dir`. It does not do so for a stock method's draft.
    args.model = load.engine_args["model"]
    if load.registered:
        registries.restore(load.registered)
    config = args.create_engine_config()
    config.cache_config.enable_extensible_kv_cache = False
    config.kernel_config.enable_jit_warmup = False
    if config.parallel_config.worker_cls.endswith(".PortableWorker"):
        config.parallel_config.worker_cls = INT8_WORKER
    if load.max_kv_bytes:
        config.cache_config.kv_cache_memory_bytes = kv_bytes(config, load)
    fit_context_to_cache(config)
    return config


def kv_bytes(config: VllmConfig, load: Load) -> int:
    """Enough for a full batch at full length and for the nodes, if that is allowed."""
    model, parallel = config.model_config, config.parallel_config
    heads = model.get_num_layers(parallel) * model.get_num_kv_heads(parallel)
    token_bytes = heads * 2 * model.get_head_size() * model.dtype.itemsize
    contexts = (model.max_model_len + 2 * BLOCK_SIZE) * load.num_slots
    # The nodes take at most a quarter of the cache, and so does scratch room.
    tokens = max(2 * contexts, 4 * node_count(load))
    return min(tokens * token_bytes, load.max_kv_bytes or 0)
