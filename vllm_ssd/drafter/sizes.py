"""How much the drafter holds and reads, which the pool's size and the pass share."""

from vllm_ssd.link.messages import Load
from vllm_ssd.tree.grower import CHILDREN, Limits, tree_depth

BLOCK_SIZE = 16
_NODES_A_REQUEST, _MAX_NODES = 256, 4096
# A CPU's pass grows with each row, so a node must be likelier to repay it there.
_CPU_FLOOR, _GPU_FLOOR = 0.01, 0.002
_MOST_CHILDREN = 33


def node_count(load: Load) -> int:
    """Read nodes in all trees together. Each has one slot of KV, outside the pool."""
    one_tree = 2 * load.options.most_nodes * tree_depth(load.width)
    count = min(max(one_tree, _NODES_A_REQUEST * load.num_slots), _MAX_NODES)
    return -(-count // BLOCK_SIZE) * BLOCK_SIZE


def limits(load: Load, nodes: int, max_len: int, on_cpu: bool) -> Limits:
    options, floor, children = load.options, 0.0, CHILDREN
    if options.budget == "auto":
        floor = _CPU_FLOOR if on_cpu else _GPU_FLOOR
    if options.fan_out != "best_first":  # One position may get the whole budget.
        children = min(max(CHILDREN, options.most_nodes + 1), _MOST_CHILDREN)
    sizes = load.num_slots, nodes, load.width, max_len, load.vocab_size
    return Limits(*sizes, options.most_nodes, floor, children)


def scratch_blocks(width: int) -> int:
    """Blocks for one node's path as a sequence, which may start at any offset."""
    return -(-(BLOCK_SIZE - 1 + tree_depth(width)) // BLOCK_SIZE)
