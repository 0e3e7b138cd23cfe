"""How much the drafter holds and reads, which the pool's size and the pass share."""

from vllm_ssd.config.options import AUTO_BUDGET, Options
from vllm_ssd.link.messages import Load
from vllm_ssd.tree.grower import Limits, tree_depth

BLOCK_SIZE = 16
_NODES_A_REQUEST, _MAX_NODES = 256, 4096
# A CPU's pass grows with each row, so a node must be likelier to repay it there.
_CPU_LEAST_CHANCE, _GPU_LEAST_CHANCE = 0.01, 0.001


def budget(load: Load) -> int:
    asked = Options.parse(load.options).budget
    return AUTO_BUDGET if asked == "auto" else asked


def node_count(load: Load) -> int:
    """Read nodes in all trees together. Each has one slot of KV, outside the pool."""
    one_tree = 2 * budget(load) * tree_depth(load.width)
    count = min(max(one_tree, _NODES_A_REQUEST * load.num_slots), _MAX_NODES)
    return -(-count // BLOCK_SIZE) * BLOCK_SIZE


def limits(load: Load, nodes: int, max_len: int, on_cpu: bool) -> Limits:
    options = Options.parse(load.options)
    least = _CPU_LEAST_CHANCE if on_cpu else _GPU_LEAST_CHANCE
    return Limits(
        load.num_slots,
        nodes,
        load.width,
        max_len,
        load.vocab_size,
        budget(load),
        least * (options.budget == "auto"),
    )


def scratch_blocks(width: int) -> int:
    """Blocks for one node's path as a sequence, which may start at any offset."""
    return -(-(BLOCK_SIZE - 1 + tree_depth(width)) // BLOCK_SIZE)
