"""What the pool itself costs, on a network that does next to nothing. Takes about 30 s.

python scripts/bench/pool_overhead.py [--devices pocl]
"""

import argparse
import json
import os
import statistics
import time
from pathlib import Path

import numpy as np
import trio

import clpool
from clpool.device.backend import open_backend
from clpool.device.drivers import start_driver_process
from clpool.ipc.subprocess import ControlChannel

POSITION = np.ones(8, np.float32)
ROUNDS = 5


def trivial() -> clpool.Network:
    return clpool.Builder(8).add(1.0).output("y").build()


def own_round_trip(channel: ControlChannel) -> None:
    """In a child: write, launch, read and wait, with no pool."""
    device, precision = channel.receive()
    backend, _ = open_backend(device)
    executor = backend.load(trivial()._graph, precision=precision, max_batch=256, kernels="auto").executor()
    executor.warm_up()
    memory = np.ones((2, 1, 8), np.float32)
    pin = backend.pin(memory.reshape(-1).view(np.uint8))
    times = []
    for _ in range(5000):
        started = time.perf_counter()
        executor.start([memory[0]], [memory[1]])
        executor.wait()
        times.append(time.perf_counter() - started)
    pin.release()
    channel.send(statistics.median(times))


async def lone_request(pool: clpool.Pool) -> float:
    times = []
    for _ in range(5000):
        started = time.perf_counter()
        await pool.forward(POSITION)
        times.append(time.perf_counter() - started)
    return statistics.median(times)


async def time_per_request(pool: clpool.Pool, tasks: int, requests: int) -> float:
    """The median of several rounds, each with the starting and ending of its tasks."""

    async def caller() -> None:
        for _ in range(requests // tasks):
            await pool.forward(POSITION)

    times = []
    for _ in range(ROUNDS):
        started = time.perf_counter()
        async with trio.open_nursery() as nursery:
            for _ in range(tasks):
                nursery.start_soon(caller)
        times.append((time.perf_counter() - started) / (requests // tasks * tasks))
    return statistics.median(times)


async def overhead(devices: str) -> dict[str, object]:
    async with clpool.open_pool(trivial(), devices=devices) as pool:
        assert (await pool.forward(POSITION))["y"].tolist() == [2] * 8
        lone = await lone_request(pool)
        each = {tasks: await time_per_request(pool, tasks, 50_000) for tasks in (256, 1000, 10_000)}
        worker = pool.statistics().workers[0]
    (device,) = [device for device in clpool.devices() if device.index == worker.device_index]
    with start_driver_process(f"{Path(__file__).stem}:own_round_trip") as child:
        child.send((device, worker.networks["default"].precision))
        own = child.receive(120)
    return {
        "device": str(device),
        "requests a second from 256 tasks (target 50,000)": round(1 / each[256]),
        "lone request, us": round(lone * 1e6),
        "device's own round trip, us": round(own * 1e6),
        "added to a lone request, us (target 150)": round((lone - own) * 1e6),
        "us a request with 1,000 tasks": round(each[1000] * 1e6, 1),
        "us a request with 10,000 tasks": round(each[10_000] * 1e6, 1),
        "their ratio (target 2)": round(each[10_000] / each[1000], 2),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--devices", default="auto", help="an OpenCL device, by index, type or name")
    arguments = parser.parse_args()
    report = {"cores": os.cpu_count()} | trio.run(overhead, arguments.devices)
    print(json.dumps(report, indent=2))
