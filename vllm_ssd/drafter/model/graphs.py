"""Runs a function of tensors as a graph, one for each set of input shapes."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from vllm_ssd.portable.graph import CannotReplay, CpuGraph


class _Graph(NamedTuple):
    graph: Any
    inputs: list[Tensor]
    output: Tensor


class Graphs:
    def __init__(self, device: torch.device, kind: str | None) -> None:
        """`kind` is "CUDA" or "CPU", or None for no graphs."""
        self._device, self.kind = device, kind
        self._graphs: dict[Hashable, _Graph] = {}
        # Each output is read before the next replay, so the graphs can share memory.
        self._pool = torch.cuda.graph_pool_handle() if kind == "CUDA" else None

    def run(
        self,
        function: Callable[..., Tensor],
        settings: tuple[Hashable, ...],
        arrays: Sequence[np.ndarray],
        has_graph: bool = True,
    ) -> Tensor:
        """`function(*settings, *arrays)`, which must be safe to run twice."""
        inputs = [torch.from_numpy(array) for array in arrays]
        if not (self.kind and has_graph):
            inputs = [tensor.to(self._device, non_blocking=True) for tensor in inputs]
            return function(*settings, *inputs)
        key = function, settings, *(array.shape for array in arrays)
        if key not in self._graphs:
            try:
                self._graphs[key] = self._capture(function, settings, inputs)
            except CannotReplay:
                self.kind = None
                return function(*settings, *inputs)
        graph, static_inputs, output = self._graphs[key]
        for static, new in zip(static_inputs, inputs, strict=True):
            static.copy_(new, non_blocking=True)
        graph.replay()
        return output

    def clear(self) -> None:
        self._graphs.clear()

    def _capture(
        self,
        function: Callable[..., Tensor],
        settings: tuple[Hashable, ...],
        inputs: list[Tensor],
    ) -> _Graph:
        inputs = [tensor.to(self._device, copy=True) for tensor in inputs]
        function(*settings, *inputs)  # No kernel can be compiled during a capture.
        graph, capturing = self._new_graph()
        with capturing:
            output = function(*settings, *inputs)
        if isinstance(graph, CpuGraph) and all(output is not one for one in inputs):
            graph.check(output)
        return _Graph(graph, inputs, output)

    def _new_graph(self) -> tuple[Any, AbstractContextManager[Any]]:
        if self.kind == "CPU":
            return (recorded := CpuGraph()), recorded.capture()
        graph = torch.cuda.CUDAGraph()
        return graph, torch.cuda.graph(graph, pool=self._pool)
