"""Runs a function of tensors as a CUDA graph, one for each set of input shapes."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


class _Graph(NamedTuple):
    graph: "torch.cuda.CUDAGraph"
    inputs: list[Tensor]
    output: Tensor


class Graphs:
    def __init__(self, device: torch.device, enabled: bool) -> None:
        self._device, self.enabled = device, enabled
        self._graphs: dict[Hashable, _Graph] = {}
        # Each output is read before the next replay, so the graphs can share memory.
        self._pool = torch.cuda.graph_pool_handle() if enabled else None

    def run(
        self,
        function: Callable[..., Tensor],
        settings: tuple[Hashable, ...],
        arrays: Sequence[np.ndarray],
    ) -> Tensor:
        """`function(*settings, *arrays)`, which must be safe to run twice."""
        inputs = [torch.from_numpy(array) for array in arrays]
        if not self.enabled:
            inputs = [tensor.to(self._device, non_blocking=True) for tensor in inputs]
            return function(*settings, *inputs)
        key = function, settings, *(array.shape for array in arrays)
        if key not in self._graphs:
            self._graphs[key] = self._capture(function, settings, inputs)
        graph, static_inputs, output = self._graphs[key]
        for static, new in zip(static_inputs, inputs, strict=True):
            static.copy_(new, non_blocking=True)
        graph.replay()
        return output

    def _capture(
        self,
        function: Callable[..., Tensor],
        settings: tuple[Hashable, ...],
        inputs: list[Tensor],
    ) -> _Graph:
        inputs = [tensor.to(self._device, copy=True) for tensor in inputs]
        function(*settings, *inputs)  # Triton cannot compile during a capture.
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self._pool):
            output = function(*settings, *inputs)
        return _Graph(graph, inputs, output)
