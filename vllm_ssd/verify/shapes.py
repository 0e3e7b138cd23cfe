"""A draft's shape, as the table that the target's attention and verifier read."""

import numpy as np

from vllm_ssd.tree.compiled import compiled

# The columns. From `PATH` on come the rows from the root to the node itself, then 0.
PARENT, DEPTH, PATH = range(3)


def chain_parents(requests: int, width: int) -> np.ndarray:
    """[requests, width]: the parents of rows 1 to `width`."""
    return np.tile(np.arange(width), (requests, 1))


@compiled
def shapes_of(parents: np.ndarray) -> np.ndarray:
    """[requests, rows, PATH + rows], where the rows are the root and the nodes."""
    rows = 1 + parents.shape[1]
    shapes = np.zeros((len(parents), rows, PATH + rows), np.uint8)
    for request, shape in enumerate(shapes):
        for row in range(1, rows):
            parent = parents[request, row - 1]
            depth = shape[parent, DEPTH] + 1
            for column in range(PATH, PATH + depth):
                shape[row, column] = shape[parent, column]
            shape[row, PARENT], shape[row, DEPTH] = parent, depth
            shape[row, PATH + depth] = row
    return shapes
