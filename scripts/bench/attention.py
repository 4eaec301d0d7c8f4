"""clpool's attention kernel beside cuDNN's, on an NVIDIA GPU in fp16.

    python scripts/bench/attention.py [128x6x361x32 ...]

A shape is positions x heads x tokens x channels. clpool's kernel also applies a rotary embedding and a mask over the
keys, as KataGo's needs to, and its time includes its launch. cuDNN's does neither, and is replayed in a CUDA graph.
Exits with 1 if either side's outputs are wrong.
"""

import argparse
import os
import statistics
import sys
from collections.abc import Callable

import numpy as np
import results
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch_peer import capture

import clpool
from clpool.compiler.compile import Compiler
from clpool.device.drivers import driver_environment
from clpool.device.enumeration import find
from clpool.device.executor import Loaded
from clpool.device.runtime import Runtime
from clpool.network import layers
from clpool.network.accuracy import TOLERANCE, error
from clpool.network.graph import Graph, Tensor, constant, placeholder
from clpool.network.reductions import Attention, Rotary

SHAPES = "128x6x361x32", "128x12x361x32"
TURNS, REPEATS = 5, 20
FEATURES = 32
Side = tuple[Callable[[], float], float]
"""A function that gives the seconds for one run, and the error of the outputs."""


def network(heads: int, tokens: int, depth: int) -> clpool.Network:
    """Dense layers on both sides make the attention read and write halves, as in a transformer."""
    rng, inputs = np.random.default_rng(0), {"x": placeholder((tokens, FEATURES)), "mask": placeholder((1, 1, tokens))}

    def dense(x: Tensor, count: int) -> Tensor:
        return layers.dense(x, constant(rng.standard_normal((count, x.shape[1]), np.float32) * x.shape[1] ** -0.5))

    q, k, v = (layers.reshape(dense(inputs["x"], heads * depth), tokens, heads, depth) for _ in range(3))
    q, k, v = (layers.transpose(x, 1, 0, 2) for x in (q, k, v))
    angles = constant(rng.standard_normal((heads, tokens, depth // 2), np.float32), "angles")
    q, k = (Rotary()(x, layers.apply("cos", angles), layers.apply("sin", angles)) for x in (q, k))
    mixed = layers.transpose(Attention(depth**-0.5)(q, k, v, inputs["mask"]), 1, 0, 2)
    return clpool.Network(Graph(inputs, {"y": dense(layers.reshape(mixed, tokens, -1), FEATURES)}), "attention")


def clpool_side(runtime: Runtime, rows: int, heads: int, tokens: int, depth: int) -> Side:
    net, rng = network(heads, tokens, depth), np.random.default_rng(1)
    compiler = Compiler(net._graph, runtime.caps, "fp16")
    key, ways = next(item for item in compiler.plan([rows], {}).choices.items() if "launches" in item[0])
    plan = compiler.plan([rows], {key: next(way for way in ways if way.startswith("small steps"))})
    executor = Loaded(runtime.context, runtime.programs, plan).executor(profiling=True)
    x = rng.standard_normal((rows, tokens, FEATURES), np.float32)
    mask = np.float32(-1e4) * (rng.random((rows, 1, 1, tokens)) < 0.2)
    executor.start([x, mask], [y := np.empty_like(x)])
    executor.wait()

    def seconds() -> float:
        runs = [executor.run_again([x, mask]) for _ in range(REPEATS)]
        executor.wait()
        times = [event.profile for run in runs for launch, event in run if launch.label.startswith("attention")]
        return float(statistics.median(time.end - time.start for time in times)) / 1e9

    return seconds, error(y[-2:], net.reference({"x": x[-2:], "mask": mask[-2:]})["y"], "fp16")


def cudnn_side(*shape: int) -> Side:
    operands = [torch.randn(shape, device="cuda", dtype=torch.half) for _ in range(3)]
    attend = torch.nn.functional.scaled_dot_product_attention
    expected = attend(*(x[-2:].double() for x in operands)).float().cpu().numpy()
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        actual = attend(*operands)[-2:].float().cpu().numpy()
        graph = capture(lambda: [attend(*operands) for _ in range(REPEATS)], torch.cuda.Stream())

    def seconds() -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        assert operands  # a graph holds only their addresses
        return float(start.elapsed_time(end)) / 1e3 / REPEATS

    return seconds, error(actual, expected, "fp16")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shapes", nargs="*", default=SHAPES)
    results.add_option(parser)
    options = parser.parse_args()
    if (address := next((device._address for device in clpool.devices() if "NVIDIA" in device.vendor), None)) is None:
        parser.error("there is no NVIDIA GPU")
    os.environ.update(driver_environment())
    runtime, records, right = Runtime(find(address)), [], True
    for name in options.shapes:
        rows, heads, tokens, depth = shape = tuple(map(int, name.split("x")))
        (ours, our_error), (theirs, their_error) = clpool_side(runtime, *shape), cudnn_side(*shape)
        turns = [(ours(), theirs()) for _ in range(TURNS)]
        tflops, peer = (4e-12 * rows * heads * tokens**2 * depth / min(times) for times in zip(*turns, strict=True))
        right &= all(e <= TOLERANCE["fp16"] for e in (our_error, their_error))
        records.append({"shape": name, "clpool": tflops, "cudnn": peer, "ratio": tflops / peer})
        errors = f"errors {our_error:.0e} {their_error:.0e}"
        print(f"{name:16} clpool {tflops:4.0f} TFLOP/s, cuDNN {peer:4.0f}  x{tflops / peer:.2f}  {errors}", flush=True)
    results.save(options.json, records, cuDNN=str(torch.backends.cudnn.version()))
    return int(not right)


if __name__ == "__main__":
    sys.exit(main())
