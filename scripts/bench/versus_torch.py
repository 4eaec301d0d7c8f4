"""clpool beside PyTorch on an NVIDIA GPU, with the same requests in flight on both sides, and host arrays in and out.

PyTorch runs in fp16 and in CUDA graphs: with cuDNN's fused kernels for plain towers, and torch.compile for the rest.
Each side of each network is a process. They all get ready at once, and then take turns on the device.
Exits with 1 if a network could not be measured, or if either side's outputs are wrong.
"""

import argparse
import io
import multiprocessing
import statistics
import sys
import time
import warnings
from collections.abc import Iterator
from multiprocessing.connection import Connection
from multiprocessing.synchronize import Lock
from typing import Any

import numpy as np
import results
import torch
import torch_networks
import trio

import clpool
from clpool.network.graph import Array

LOADS = (1, 1), (2, 32), (1, 64), (2, 128), (3, 256)
"""Requests in flight, and the positions in each."""
Loads = list[tuple[int, int]]
TURNS = 3
TOLERANCE = 1e-2


def positions(net: torch.nn.Module, loads: Loads) -> Array:
    count = max(32, *(rows for _, rows in loads))  # `error` needs the spread of several
    return (np.random.default_rng(0).random((count, *net.shape)) < 0.3).astype(np.uint8)


class Lane:
    """One stream, with pinned buffers and a captured graph that includes the transfers."""

    def __init__(self, net: torch.nn.Module, x: Array) -> None:
        self._stream, self._graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        self._input = torch.from_numpy(x).pin_memory()
        with torch.cuda.stream(self._stream):
            outputs = [torch.empty(y.shape).pin_memory() for y in forward(net, self._input)]
            forward(net, self._input)
        torch.cuda.synchronize()
        with torch.cuda.graph(self._graph, stream=self._stream):
            for host, y in zip(outputs, forward(net, self._input), strict=True):
                host.copy_(y.float(), non_blocking=True)
        self._outputs = [y.numpy() for y in outputs]

    def submit(self, x: Array) -> None:
        np.copyto(self._input.numpy(), x)
        torch.cuda.set_stream(self._stream)
        self._graph.replay()

    def result(self) -> list[Array]:
        self._stream.synchronize()
        return [y.copy() for y in self._outputs]


def forward(net: torch.nn.Module, x: torch.Tensor) -> Any:
    return net(x.cuda(non_blocking=True).to(torch.half, memory_format=torch.channels_last))


@torch.no_grad()
def torch_side(parent: Connection, name: str, loads: Loads, tuning: Lock) -> None:
    """Sends the fp32 outputs once it is ready. Then it answers each turn with a rate and the last outputs."""
    torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = False
    net = torch_networks.make(name).cuda()
    x = positions(net, loads)
    expected = [y.cpu().numpy() for y in net(torch.from_numpy(x).cuda().float())]
    net = net.half().to(memory_format=torch.channels_last)
    torch.backends.cudnn.benchmark = True
    with tuning:  # cuDNN times its algorithms in a shape's first run, which another network's would disturb
        for _, rows in loads:
            forward(net, torch.from_numpy(x[:rows]))
        torch.cuda.synchronize()
    torch._dynamo.config.recompile_limit = 64  # past it, a block would silently run uncompiled
    for block in getattr(net, "blocks", ()):
        block.compile(dynamic=False)
    lanes = {(callers, rows): [Lane(net, x[:rows]) for _ in range(callers)] for callers, rows in loads}
    parent.send(expected)
    for callers, rows, seconds in iter(parent.recv, None):
        own, batch, done, started = lanes[callers, rows], x[:rows], 0, time.perf_counter()
        for lane in own:
            lane.submit(batch)
        while time.perf_counter() - started < seconds:
            own[done % callers].result()
            own[done % callers].submit(batch)
            done += 1
        last = [lane.result() for lane in own]
        parent.send(((done + callers) * rows / (time.perf_counter() - started), last[-1]))


def clpool_side(parent: Connection, name: str, loads: Loads) -> None:
    """Sends the kernels and precision in use once it is ready. Then it answers turns as `torch_side` does."""
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    net, file = torch_networks.make(name), io.BytesIO()
    names = {"input_names": ["planes"], "output_names": ["policy", "value"], "dynamic_axes": {"planes": {0: "n"}}}
    torch.onnx.export(net, torch.zeros(2, *net.shape), file, dynamo=False, **names)
    x = positions(net, loads)

    async def turn(pool: clpool.Pool, callers: int, rows: int, seconds: float) -> tuple[float, list[Array]]:
        batch, done, last, started = x[:rows], 0, {}, time.perf_counter()

        async def call() -> None:
            nonlocal done, last
            while time.perf_counter() - started < seconds:
                last = await pool.forward(batch)
                done += rows

        async with trio.open_nursery() as nursery:
            for _ in range(callers):
                nursery.start_soon(call)
        return done / (time.perf_counter() - started), [last["policy"], last["value"]]

    async def serve() -> None:
        async with clpool.open_pool(clpool.load(file.getvalue())) as pool:
            await pool.wait_ready()
            loaded = pool.statistics().workers[0].networks["default"]
            parent.send(f"{loaded.kernels} {loaded.precision}")
            while asked := await trio.to_thread.run_sync(parent.recv):
                parent.send(await turn(pool, *asked))

    trio.run(serve)


class Side:
    def __init__(self, main: Any, *arguments: Any) -> None:
        self.connection, theirs = multiprocessing.Pipe()
        self.process = multiprocessing.Process(target=main, args=(theirs, *arguments))
        self.process.start()
        theirs.close()

    def ask(self, *question: Any) -> Any:
        self.connection.send(question)
        return self.connection.recv()


def error(actual: list[Array], expected: list[Array]) -> float:
    """The policy's relative L2 error. Its mean over the positions is left out of the scale, as it says little."""
    got, wanted = actual[0], expected[0]
    return float(np.linalg.norm(got - wanted[: len(got)]) / np.linalg.norm((wanted - wanted.mean(0))[: len(got)]))


def compare(name: str, ours: Side, theirs: Side, loads: Loads, seconds: float) -> Iterator[dict[str, Any]]:
    """A record for each load, with each side's best turn."""
    kernels, expected = ours.connection.recv(), theirs.connection.recv()
    for callers, rows in loads:
        record = {"network": name, "load": f"{callers}x{rows}", "kernels": kernels}
        turns = [[side.ask(callers, rows, seconds) for side in (ours, theirs)] for _ in range(TURNS)]
        for label, answers in zip(("clpool", "torch"), zip(*turns, strict=True), strict=True):
            record[label] = max(rate for rate, _ in answers)
            record[f"{label}_error"] = float(np.max([error(outputs, expected) for _, outputs in answers]))
        yield record | {"ratio": record["clpool"] / record["torch"]}


def is_right(record: dict[str, Any]) -> bool:
    return bool(record["clpool_error"] <= TOLERANCE and record["torch_error"] <= TOLERANCE)


def describe(record: dict[str, Any]) -> str:
    return (
        "{network:16} {load:>6} {clpool:>10,.0f}/s {torch:>10,.0f}/s  x{ratio:.2f}"
        "  errors {clpool_error:.0e} {torch_error:.0e}  {kernels}"
    ).format(**record) + ("" if is_right(record) else "  WRONG")


def main() -> None:
    def load(text: str) -> tuple[int, int]:
        callers, rows = map(int, text.split("x"))
        return callers, rows

    known = [*torch_networks.NETS, *torch_networks.OTHERS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("networks", nargs="*", default=list(torch_networks.NETS), help=", ".join(known))
    parser.add_argument("--loads", nargs="+", type=load, default=list(LOADS), help="such as 2x32: two requests of 32")
    parser.add_argument("--seconds", type=float, default=0.3, help="the length of a turn")
    results.add_option(parser)
    args = parser.parse_args()
    if unknown := set(args.networks) - set(known):
        parser.error(f"no such network: {', '.join(unknown)}")
    multiprocessing.set_start_method("spawn")
    tuning, records = multiprocessing.Lock(), []
    sides = {n: (Side(clpool_side, n, args.loads), Side(torch_side, n, args.loads, tuning)) for n in args.networks}
    everyone = [side for pair in sides.values() for side in pair]
    try:
        for side in everyone:
            side.connection.poll(None)
        print(f"{'network':16} {'load':>6} {'clpool':>12} {'PyTorch':>12}")
        for name, pair in sides.items():
            try:
                for record in compare(name, *pair, args.loads, args.seconds):
                    records.append(record)
                    print(describe(record), flush=True)
                    results.save(args.json, records, PyTorch=torch.__version__)
            except EOFError:
                print(f"{name}: not measured, as one of its processes ended")
    finally:
        for side in everyone:
            side.process.kill()
    if ratios := [record["ratio"] for record in records]:
        print(f"geometric mean x{statistics.geometric_mean(ratios):.2f}, least x{min(ratios):.2f}")
    sys.exit(len(records) < len(sides) * len(args.loads) or not all(map(is_right, records)))


if __name__ == "__main__":
    main()
