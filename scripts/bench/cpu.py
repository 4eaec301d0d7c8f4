"""Speed through the pool on each CPU runtime, beside ONNX Runtime on the same cores and the same ONNX file.

One request is in flight at a time, with float32 host arrays in and out, and both sides' outputs are checked. ONNX
Runtime gets the best of its thread counts at each batch size, with all graph optimisations and spinning threads.
The two take short turns, so that noise hits both, and the ratio is the median over the pairs of turns.
Exits with 1 if any output is wrong.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import trio
from measure import Arrays, Workload, sustained

import clpool
from clpool.ipc.system import usable_cores
from clpool.network.accuracy import TOLERANCE

Peer = Callable[[Arrays], Arrays]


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


def open_peer(path: Path, threads: int) -> Peer:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda inputs: dict(zip(names, session.run(None, dict(inputs)), strict=True))


def peer_turn(peer: Peer, work: Workload, seconds: float) -> tuple[float, Arrays]:
    """Positions a second. It returns once the peer's threads have stopped spinning."""
    peer(work.batch)
    started, calls = time.perf_counter(), 0
    while not calls or time.perf_counter() < started + seconds:
        outputs = peer(work.batch)
        calls += 1
    rate = calls * work.rows / (time.perf_counter() - started)
    for _ in range(200):
        before = time.process_time()
        time.sleep(0.02)
        if time.process_time() - before < 0.001:
            return rate, outputs
    raise RuntimeError("ONNX Runtime's threads are still spinning after 4 s")


async def compare(path: Path, device: clpool.DeviceInfo, args: argparse.Namespace) -> list[dict[str, Any]]:
    net, cores = clpool.load(path), usable_cores()
    peers = {threads: open_peer(path, threads) for threads in {1, max(1, cores // 4), max(1, cores // 2), cores}}
    records = []
    async with clpool.open_pool(net, devices=device.index, kernels=args.kernels) as pool:
        await pool.wait_ready()
        for rows in args.batch:
            work = Workload(net, rows, uint8=False)
            threads = max(peers, key=lambda count: peer_turn(peers[count], work, args.seconds)[0])
            ours, theirs, errors = [], [], []
            for _ in range(args.turns):
                rate, outputs = peer_turn(peers[threads], work, args.seconds)
                theirs.append(rate)
                await pool.forward(work.batch)
                rate, results = await sustained(pool.forward, work, 1, args.seconds)
                ours.append(rate)
                errors += [work.batch_error(each, "fp32") for each in (outputs, *results)]
                await trio.sleep(0.05)  # an OpenCL runtime's threads may spin too
            records.append(
                {
                    "network": path.name,
                    "runtime": device.platform,
                    "cores": cores,
                    "batch": rows,
                    "clpool": statistics.median(ours),
                    "onnxruntime": statistics.median(theirs),
                    "onnxruntime_threads": threads,
                    "ratio": float(np.median(np.divide(ours, theirs))),
                    "error": max(errors),
                }
            )
            line = (
                "{network:<16} {runtime:<28} batch {batch:>3}: {clpool:>7,.0f}/s, ONNX Runtime {onnxruntime:>7,.0f}/s"
                " on {onnxruntime_threads} of {cores} cores, {ratio:.2f}x, error {error:.0e}"
            )
            print(line.format_map(records[-1]), file=sys.stderr if args.json else sys.stdout, flush=True)
    return records


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("networks", nargs="*", default=["builtin:go-6x96"], help="ONNX files or built-in names")
    parser.add_argument("--batch", type=lambda text: [int(n) for n in text.split(",")], default=[1, 64])
    parser.add_argument("--runtime", default="", help="part of a runtime's name, such as intel or portable")
    parser.add_argument("--kernels", help="a kernel family")
    parser.add_argument("--seconds", type=float, default=0.3, help="for each turn")
    parser.add_argument("--turns", type=int, default=7)
    parser.add_argument("--json", action="store_true", help="JSON on standard output, and the lines on standard error")
    args = parser.parse_args()
    cpus = [d for d in clpool.devices() if d.type == "cpu" and d.working and args.runtime.lower() in d.platform.lower()]
    if not cpus:
        sys.exit("no such CPU runtime works here; see `clpool devices`")
    records = []
    with tempfile.TemporaryDirectory() as folder:
        for source in args.networks:
            path = Path(source)
            if source.startswith("builtin:"):
                path = Path(folder, f"{source.removeprefix('builtin:')}.onnx")
                write_onnx(clpool.load(source), path)
            for device in cpus:
                records += trio.run(compare, path, device, args)
    if args.json:
        print(json.dumps(records, indent=2))
    if any(record["error"] > TOLERANCE["fp32"] for record in records):
        sys.exit("an output is wrong")


if __name__ == "__main__":
    main()
