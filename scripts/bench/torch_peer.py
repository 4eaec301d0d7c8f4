"""The PyTorch baseline on an NVIDIA GPU, with host arrays in and out.

cuDNN fp16, channels last and fused. Inputs are copied into pinned memory, the transfers and the network replay as one
CUDA graph, three streams are in flight, and float32 results are copied out.
"""

import statistics
import time
from collections.abc import Callable

import numpy as np
import torch
from measure import Arrays, Workload
from torch_model import Model

import clpool

STREAMS = 3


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


def sustained(lanes: list[Lane], work: Workload, seconds: float) -> tuple[float, list[Arrays]]:
    started, batches = time.perf_counter(), len(lanes)
    for lane in lanes:
        lane.start(work.batch)
    while time.perf_counter() < started + seconds:
        for lane in lanes:
            lane.finish()
            lane.start(work.batch)
        batches += len(lanes)
    last = [lane.finish() for lane in lanes]
    return batches * work.rows / (time.perf_counter() - started), last


def latency(lane: Lane, work: Workload, seconds: float) -> tuple[float, list[Arrays]]:
    times: list[float] = []
    until = time.perf_counter() + seconds
    while True:
        results = []
        for single in work.singles:
            started = time.perf_counter()
            lane.start(single)
            results.append(lane.finish())
            times.append(time.perf_counter() - started)
        if time.perf_counter() > until:
            return statistics.median(times), results


def device_seconds(model: Model, work: Workload) -> float:
    """One batch that is already on the device, from its raw inputs to float32 results."""
    inputs = {name: torch.tensor(x).cuda() for name, x in work.batch.items()}
    stream = torch.cuda.Stream()
    graph = capture(lambda: [y.to(torch.float32) for y in model(inputs).values()], stream)
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(16)]
    with torch.cuda.stream(stream):
        for mark in marks:
            graph.replay()
            mark.record()
    stream.synchronize()
    return statistics.median(marks[i].elapsed_time(marks[i + 1]) for i in range(len(marks) - 1)) / 1000


@torch.no_grad()
def measure(net: clpool.Network, work: Workload, seconds: float) -> dict[str, float]:
    torch.backends.cudnn.benchmark = True
    model = Model(net._graph, "cuda", torch.float16)
    lanes = [Lane(model, net, work.batch) for _ in range(STREAMS)]
    lone = Lane(model, net, work.singles[0])
    sustained(lanes, work, seconds / 5)
    rate, batches = sustained(lanes, work, seconds)
    one, singles = latency(lone, work, seconds / 3)
    torch.cuda.set_stream(torch.cuda.default_stream())
    error = max(work.singles_error(singles, "fp16"), *(work.batch_error(batch, "fp16") for batch in batches))
    return {"rate": rate, "latency": one, "device_time": device_seconds(model, work), "error": error}
