"""The PyTorch baseline on an NVIDIA GPU, with host arrays in and out.

cuDNN fp16, channels last and fused. Inputs are copied into pinned memory, the transfers and the network replay as one
CUDA graph, and float32 results are copied out.
"""

from collections.abc import Callable

import numpy as np
import torch
from measure import Arrays
from torch_model import Model

import clpool


def capture(function: Callable[[], object], stream: torch.cuda.Stream) -> torch.cuda.CUDAGraph:
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(2):  # cuDNN times its algorithms here, which it cannot do during a capture
            function()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        function()
    return graph


class Lane:
    """A stream, with pinned buffers and a graph of its own."""

    def __init__(self, model: Model, net: clpool.Network, example: Arrays) -> None:
        rows = len(next(iter(example.values())))
        sources = {name: torch.tensor(x).pin_memory() for name, x in example.items()}
        sinks = {name: torch.empty((rows, *spec.shape), pin_memory=True) for name, spec in net.outputs.items()}
        self._inputs = {name: x.numpy() for name, x in sources.items()}
        self._outputs = {name: y.numpy() for name, y in sinks.items()}

        def whole() -> None:
            for name, y in model({name: x.cuda(non_blocking=True) for name, x in sources.items()}).items():
                sinks[name].copy_(y.to(torch.float32).contiguous(), non_blocking=True)

        self._model = model  # a graph holds only the addresses of the weights
        self._stream = torch.cuda.Stream()
        self._graph = capture(whole, self._stream)

    def start(self, inputs: Arrays) -> None:
        for name, x in inputs.items():
            np.copyto(self._inputs[name], x)
        torch.cuda.set_stream(self._stream)
        self._graph.replay()

    def finish(self) -> Arrays:
        self._stream.synchronize()
        return {name: y.copy() for name, y in self._outputs.items()}
