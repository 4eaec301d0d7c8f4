"""Speed through the pool on each CPU runtime, beside ONNX Runtime and OpenVINO on the same cores and ONNX file.

It needs the packages onnxruntime and openvino. One request is in flight at a time, with float32 host arrays in and out.
Each peer gets the best of its thread counts at each batch size. ONNX Runtime has all graph optimisations and spinning
threads. OpenVINO compiles for that batch size and for latency, and copies neither inputs nor outputs. It runs in fp32,
and also in its default precision where that is another, as bf16 is on CPUs that have it. All take short turns, so that
noise hits each, and a ratio is the median over the turns. Exits with 1 if any output is wrong.
"""

import argparse
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnxruntime
import results
import trio
from measure import Arrays, Workload, sustained

import clpool
from clpool.ipc.system import usable_cores
from clpool.network.accuracy import TOLERANCE

sys.modules["openvino_telemetry"] = None  # or importing OpenVINO would send a report to Intel
import openvino  # noqa: E402

LIMITS = TOLERANCE | {"bf16": 8 * TOLERANCE["fp16"]}
"""bf16 has three bits fewer than fp16, and its error is measured in the same way."""


class Peer(NamedTuple):
    name: str
    precision: str
    threads: int
    run: Callable[[Arrays], Arrays]


def write_onnx(net: clpool.Network, path: Path) -> None:
    """A built-in network, as PyTorch would export it."""
    nodes: list[onnx.NodeProto] = []

    def node(kind: str, *inputs: str, output: str = "", **attributes: Any) -> str:
        nodes.append(onnx.helper.make_node(kind, inputs, [output or f"t{len(nodes)}"], **attributes))
        return str(nodes[-1].output[0])

    def conv(name: str, x: str) -> str:
        margin = net.weights[f"{name}.weight"].shape[-1] // 2
        return node("Conv", x, f"{name}.weight", f"{name}.bias", pads=[margin] * 4)

    def dense(name: str, x: str, output: str = "") -> str:
        return node("Gemm", x, f"{name}.weight", f"{name}.bias", output=output, transB=1)

    x = node("Relu", conv("stem", "planes"))
    for block in range(sum(name.endswith(".first.weight") for name in net.weights)):
        hidden = node("Relu", conv(f"block{block}.first", x))
        x = node("Relu", node("Add", conv(f"block{block}.second", hidden), x))
    policy, value = (node("Flatten", node("Relu", conv(f"{head}.conv", x))) for head in ("policy", "value"))
    dense("policy.dense", policy, "policy")
    node("Tanh", dense("value.dense", node("Relu", dense("value.hidden", value))), output="value")
    inputs, outputs = (
        [onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["N", *s.shape]) for name, s in side.items()]
        for side in (net.inputs, net.outputs)
    )
    weights = [onnx.numpy_helper.from_array(array, name) for name, array in net.weights.items()]
    graph = onnx.helper.make_graph(nodes, net.description, inputs, outputs, weights)
    onnx.save(onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 17)], ir_version=8), path)


def open_onnxruntime(path: Path, threads: int) -> Peer:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return Peer("ONNX Runtime", "fp32", threads, lambda x: dict(zip(names, session.run(None, dict(x)), strict=True)))


def open_openvino(path: Path, work: Workload, precision: str, threads: int) -> Peer:
    core = openvino.Core()
    model = core.read_model(path)
    model.reshape({name: list(x.shape) for name, x in work.batch.items()})
    options = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": precision}
    options["ENABLE_HYPER_THREADING"] = threads > usable_cores() // 2  # or it would stop at the physical cores
    compiled = core.compile_model(model, "CPU", options)
    request = compiled.create_infer_request()
    used = compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name()
    names = [output.name for output in onnx.load(path, load_external_data=False).graph.output]

    def run(inputs: Arrays) -> Arrays:
        outputs = request.infer(dict(inputs), share_inputs=True, share_outputs=True)
        return dict(zip(names, outputs.to_tuple(), strict=True))

    return Peer("OpenVINO", {"f32": "fp32", "f16": "fp16"}.get(used, used), threads, run)


def best_peers(path: Path, work: Workload, seconds: float) -> Iterator[Peer]:
    cores = usable_cores()
    default = openvino.Core().get_property("CPU", "INFERENCE_PRECISION_HINT").get_type_name()
    openers = [partial(open_openvino, path, work, precision) for precision in dict.fromkeys(["f32", default])]
    for open_peer in partial(open_onnxruntime, path), *openers:
        candidates = map(open_peer, {1, max(1, cores // 4), max(1, cores // 2), cores})
        yield max(candidates, key=lambda peer: peer_turn(peer, work, seconds)[0])


def error_of(outputs: Arrays, work: Workload, precision: str) -> float:
    return work.batch_error(outputs, "fp32" if precision == "fp32" else "fp16")


def peer_turn(peer: Peer, work: Workload, seconds: float) -> tuple[float, Arrays]:
    """Positions a second. It returns once the peer's threads have stopped spinning."""
    peer.run(work.batch)
    started, calls = time.perf_counter(), 0
    while not calls or time.perf_counter() < started + seconds:
        outputs = peer.run(work.batch)
        calls += 1
    rate = calls * work.rows / (time.perf_counter() - started)
    for _ in range(200):
        before = time.process_time()
        time.sleep(0.02)
        if time.process_time() - before < 0.001:
            return rate, outputs
    raise RuntimeError(f"{peer.name}'s threads are still spinning after 4 s")


async def compare(path: Path, pool: clpool.Pool, work: Workload, args: argparse.Namespace) -> list[dict[str, Any]]:
    """A record for each peer."""
    turns: dict[Peer, list[tuple[float, Arrays]]] = {peer: [] for peer in best_peers(path, work, args.seconds)}
    ours, worst = [], 0.0
    for _ in range(args.turns):
        for peer, own in turns.items():
            own.append(peer_turn(peer, work, args.seconds))
        await pool.forward(work.batch)
        rate, (outputs,) = await sustained(pool.forward, work, 1, args.seconds)
        ours.append(rate)
        worst = max(worst, error_of(outputs, work, "fp32"))
        await trio.sleep(0.05)  # an OpenCL runtime's threads may spin too
    return [
        {
            "batch": work.rows,
            "clpool": statistics.median(ours),
            "clpool_error": worst,
            "peer": peer.name,
            "precision": peer.precision,
            "threads": peer.threads,
            "rate": statistics.median(rate for rate, _ in own),
            "error": max(error_of(outputs, work, peer.precision) for _, outputs in own),
            "ratio": float(np.median(np.divide(ours, [rate for rate, _ in own]))),
        }
        for peer, own in turns.items()
    ]


async def measure(path: Path, device: clpool.DeviceInfo, args: argparse.Namespace) -> list[dict[str, Any]]:
    line = (
        "{network:<12} {runtime:<28} batch {batch:>3}: {clpool:>7,.0f}/s, {ratio:.2f} times {peer} in {precision},"
        " which gets {rate:,.0f}/s with {threads} threads; errors {clpool_error:.0e} and {error:.0e}"
    )
    net, records = clpool.load(path), []
    async with clpool.open_pool(net, devices=device.index, kernels=args.kernels) as pool:
        await pool.wait_ready()
        for rows in args.batch:
            for record in await compare(path, pool, Workload(net, rows, uint8=False), args):
                records.append({"network": path.stem, "runtime": device.platform, **record})
                print(line.format_map(records[-1]), flush=True)
    return records


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("networks", nargs="*", default=["builtin:go-6x96"], help="ONNX files or built-in names")
    parser.add_argument("--batch", type=lambda text: [int(n) for n in text.split(",")], default=[1, 64])
    parser.add_argument("--runtime", default="", help="part of a runtime's name, such as intel or portable")
    parser.add_argument("--kernels", help="a kernel family")
    parser.add_argument("--seconds", type=float, default=0.3, help="for each turn")
    parser.add_argument("--turns", type=int, default=7)
    results.add_option(parser)
    args = parser.parse_args()
    cpus = [d for d in clpool.devices() if d.type == "cpu" and d.working and args.runtime.lower() in d.platform.lower()]
    if not cpus:
        sys.exit("no such CPU runtime works here; see `clpool devices`")
    records, versions = [], {"ONNX Runtime": onnxruntime.__version__, "OpenVINO": version("openvino")}
    with tempfile.TemporaryDirectory() as folder:
        for source in args.networks:
            path = Path(source)
            if source.startswith("builtin:"):
                path = Path(folder, f"{source.removeprefix('builtin:')}.onnx")
                write_onnx(clpool.load(source), path)
            for device in cpus:
                records += trio.run(measure, path, device, args)
                results.save(args.json, records, **versions)
    if not all(r["clpool_error"] <= LIMITS["fp32"] and r["error"] <= LIMITS[r["precision"]] for r in records):
        sys.exit("an output is wrong")


if __name__ == "__main__":
    main()
