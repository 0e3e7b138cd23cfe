"""The function by which each of vLLM's unquantised layers multiplies on a CPU."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from vllm_ssd.compat.check import require, require_in_source, vllm_imports, wrap

with vllm_imports():
    from vllm.model_executor.layers import utils
    from vllm.model_executor.layers.vocab_parallel_embedding import (
        VocabParallelEmbedding,
    )

require_in_source(utils, "layer.cpu_linear(x, weight, bias)")
require(utils, "check_cpu_sgl_kernel", "cpu_ops")


def avoid_compiled_products() -> None:
    """On some CPUs, vLLM gives small layers and convolutions kernels that only its CPU
    build has."""
    utils.check_cpu_sgl_kernel = lambda *shape_and_type: False
    utils.cpu_ops.causal_conv1d_weight_pack = lambda weight: weight[:, None]


def has_cpu_product(layer: Any) -> bool:
    # The attribute must be its own: a LoRA wrapper passes on those of the layer inside.
    return bool(vars(layer).get("cpu_linear")) and not layer.weight.is_meta


def set_cpu_product(layer: Any, product: Callable[..., Tensor]) -> None:
    """The product is called with the input, the layer's weight and its bias."""
    layer.cpu_linear = product


def before_loading_weights(model: Any, hook: Callable[[Any], None]) -> None:
    """The hook gets the model each time that its `load_weights` is called."""

    @wrap(model)
    def load_weights(vllms: Any, *args: Any, **kwargs: Any) -> Any:
        hook(model)
        return vllms(*args, **kwargs)


def may_be_tied(layer: Any) -> bool:
    """Whether the embedding may read this layer's weight too."""
    return isinstance(layer, VocabParallelEmbedding)
