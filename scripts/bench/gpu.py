"""Sustained speed and one-position latency through the pool, beside PyTorch with cuDNN on the same weights.

Host arrays go in, as uint8 where their values allow, and float32 results come out. Both sides' outputs are checked
against the NumPy reference. Built-in networks and KataGo transformers have a peer; other files are timed alone.
Exits with 1 if any output is wrong.
"""

import argparse
import json
import sys
import time
import traceback
from typing import Any, cast

import trio
from measure import Workload, latency, sustained

import clpool
from clpool.cli.profile import jobs
from clpool.device.tuning import database
from clpool.device.tuning.runner import BenchmarkRunner
from clpool.network.accuracy import TOLERANCE, Precision
from clpool.network.reductions import Attention
from clpool.pool.settings import Options

NETWORKS = [f"builtin:{name}" for name in ("chess-6x64", "go-6x96", "chess-20x256", "go-20x256", "go15-12x192")]


async def through_pool(net: clpool.Network, work: Workload, args: argparse.Namespace) -> dict[str, Any]:
    started = time.perf_counter()
    async with clpool.open_pool(net, devices=args.devices, kernels=args.kernels, precision=args.precision) as pool:
        opened = time.perf_counter() - started
        await pool.wait_ready()
        worker = pool.statistics().workers[0]
        loaded = worker.networks["default"]
        precision = cast(Precision, loaded.precision)
        await sustained(pool.forward, work, max(args.callers), args.seconds / 5)
        rates, answers = {}, []
        for callers in args.callers:
            rates[callers], batches = await sustained(pool.forward, work, callers, args.seconds)
            answers += batches
        under_load = pool.statistics()
        one, singles = await latency(pool.forward, work, args.seconds / 3)
    # Checked only now, as the peer's are: NumPy's BLAS threads spin on every core for a while afterwards.
    errors = [work.batch_error(batch, precision) for batch in answers]
    return {
        "device": worker.device,
        "kernels": loaded.kernels,
        "precision": precision,
        "open_time": opened,
        "rate": max(rates.values()),
        "rate_by_callers": rates,
        "tflops": max(rates.values()) * net._graph.flops / 1e12,
        "batch_rows": under_load.batch_rows.mean,
        "limited_by": under_load.limited_by,
        "latency": one,
        "error": max(*errors, work.singles_error(singles, precision)),
    }


def on_the_device(net: clpool.Network, args: argparse.Namespace) -> dict[str, float]:
    """Seconds from a batch's first launch to the end of its last, with no transfers, and the device's limit."""
    job = jobs(Options(devices=args.devices, kernels=args.kernels, precision=args.precision))[0]
    with BenchmarkRunner(net, job) as bench:
        tuning = database.shipped(bench.opened.key) | database.stored(bench.opened.key)
        return {"device_time": bench.compare(args.rows, tuning, tuning, 600).old, "limit": bench.limits().flops}


def has_peer(source: str, net: clpool.Network) -> bool:
    is_transformer = any(isinstance(tensor.op, Attention) for tensor in net._graph.tensors)
    return source.startswith("builtin:") or (is_transformer and "spatial" in net.inputs)


def compare(source: str, args: argparse.Namespace, record: dict[str, Any]) -> bool:
    """Fills in `record` and reports each side as it ends, so that a later failure loses nothing."""

    def report(line: str) -> None:
        print(line, file=sys.stderr if args.json else sys.stdout, flush=True)

    net = clpool.load(source)
    work = Workload(net, args.rows)
    ours = record["clpool"] = trio.run(through_pool, net, work, args)
    by_callers = ", ".join(f"{rate:,.0f} with {callers}" for callers, rate in ours["rate_by_callers"].items())
    report(
        f"{source} on {ours['device']}, {ours['kernels']} {ours['precision']}, open in {ours['open_time']:.1f} s\n"
        f"  clpool  {ours['rate']:>10,.0f}/s  one {ours['latency'] * 1e6:>6.0f} us  error {ours['error']:.0e}"
        f"  {ours['tflops']:.1f} TFLOP/s; {by_callers} in flight; limited by {ours['limited_by']}"
    )
    if source in args.device_time:
        ours |= on_the_device(net, args)
        alone, limit = ours["device_time"] * 1e6, ours["limit"] / 1e12
        report(f"          {alone:.0f} us on the device, whose limit is {limit:.3g} TFLOP/s")
    right = bool(ours["error"] <= TOLERANCE[ours["precision"]])
    if args.peer and has_peer(source, net):
        import torch_peer

        peer = record["peer"] = torch_peer.measure(net, work, args.seconds)
        ratio = record["ratio"] = {"rate": ours["rate"] / peer["rate"], "latency": peer["latency"] / ours["latency"]}
        report(
            f"  PyTorch {peer['rate']:>10,.0f}/s  one {peer['latency'] * 1e6:>6.0f} us  error {peer['error']:.0e}"
            f"  {peer['device_time'] * 1e6:.0f} us on the device for {args.rows}\n"
            f"  speed   {ratio['rate']:>10.2f}x   one {ratio['latency']:>6.2f}x"
        )
        right &= peer["error"] <= TOLERANCE["fp16"]
    if not right:
        report("  WRONG: an error is past its tolerance")
    return right


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("networks", nargs="*", default=NETWORKS, help="files or built-in names")
    parser.add_argument("--devices", default="gpu")
    parser.add_argument("--kernels", help="a kernel family")
    parser.add_argument("--precision", help="clpool's; the peer is always fp16")
    parser.add_argument("--seconds", type=float, default=0.8, help="for each sustained figure")
    parser.add_argument("--rows", type=int, default=256, help="positions in a request")
    parser.add_argument(
        "--callers",
        type=lambda text: [int(count) for count in text.split(",")],
        default=[3, 8],
        help="clpool's requests in flight, as a list of which the best counts (default: 3,8)",
    )
    parser.add_argument("--device-time", nargs="*", default=NETWORKS[:1], metavar="NET", help="also timed alone")
    parser.add_argument("--no-peer", dest="peer", action="store_false")
    parser.add_argument("--json", action="store_true", help="JSON on standard output, and the lines on standard error")
    args = parser.parse_args()
    records = []
    for source in args.networks:
        records.append(record := {"network": source, "ok": False})
        try:
            record["ok"] = compare(source, args, record)
        except Exception:  # the other networks are still worth their time on the device
            traceback.print_exc()
    if args.json:
        print(json.dumps(records, indent=2))
    sys.exit(not all(record["ok"] for record in records))


if __name__ == "__main__":
    main()
