"""How a pool on a GPU stands up to a swap, a busy Python thread and the CPU as a second device.

    python scripts/bench/pool_gpu.py [--network builtin:go-20x256] [--small builtin:go-6x96]

With a warm cache it takes under a minute. The CPU joins on the small network, of which it can do a useful part soonest.
"""

import argparse
import json
import statistics
import threading
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import numpy as np
import trio

import clpool

ROWS = 256


class Load:
    def __init__(self) -> None:
        self.answers: list[tuple[float, int]] = []

    async def rate(self, seconds: float) -> float:
        """Positions a second, from one answer to another."""
        await trio.sleep(seconds / 5)
        first = len(self.answers)
        await trio.sleep(seconds)
        while len(self.answers) < first + 8:
            await trio.sleep(0.01)
        answers = self.answers[first:]
        return sum(rows for _, rows in answers[1:]) / (answers[-1][0] - answers[0][0])


@asynccontextmanager
async def loaded(pool: clpool.Pool, network: clpool.Network, callers: int, rows: int) -> AsyncIterator[Load]:
    inputs, load = {name: x.astype(np.uint8) for name, x in network.sample_inputs(rows).items()}, Load()

    async def caller() -> None:
        while True:
            await pool.forward(inputs)
            load.answers.append((time.perf_counter(), rows))

    async with trio.open_nursery() as nursery:
        for _ in range(callers):
            nursery.start_soon(caller)
        yield load
        nursery.cancel_scope.cancel()


def think(stop: threading.Event) -> None:
    while not stop.is_set():
        sum(number * number for number in range(1000))


async def swap_and_busy_thread(network: clpool.Network, devices: str, seconds: float) -> dict[str, object]:
    async with clpool.open_pool(network, devices=devices) as pool:
        await pool.wait_ready()
        async with loaded(pool, network, 4, 4 * ROWS) as load:
            alone = await load.rate(seconds)
            thread = threading.Thread(target=think, args=(stop := threading.Event(),))
            thread.start()
            try:
                beside = await load.rate(seconds)
            finally:
                stop.set()
                thread.join()
        async with loaded(pool, network, 4, ROWS) as load:
            swaps, pauses = [], []
            for step in range(3):
                weights = {name: array * np.float32(0.99 - 0.01 * step) for name, array in network.weights.items()}
                await load.rate(seconds / 10)
                first, started = len(load.answers) - 1, time.perf_counter()
                await pool.swap(weights)
                swaps.append(time.perf_counter() - started)
                await load.rate(seconds / 10)
                pauses.append(np.diff([at for at, _ in load.answers[first:]]).max())
        worker = pool.statistics().workers[0]
    return {
        "device": worker.device,
        "network": f"{network.description}, {worker.networks['default']}",
        "positions a second, 4 callers of 1,024": round(alone),
        "beside a busy thread": round(beside),
        "their ratio (target 0.8)": round(beside / alone, 3),
        "swap under load, median s (target 0.3)": round(statistics.median(swaps), 3),
        "longest gap between results during a swap, ms": round(max(pauses) * 1e3),
    }


async def with_cpu(network: clpool.Network, devices: str, seconds: float) -> dict[str, object]:
    """Both pools stay open and take turns, so that a drift in clock speed falls on both."""
    async with (
        clpool.open_pool(network, devices=devices) as alone,
        clpool.open_pool(network, devices=[devices, "cpu"]) as both,
    ):
        await alone.wait_ready()
        await both.wait_ready()
        rates: dict[clpool.Pool, list[float]] = {alone: [], both: []}
        for pool in [alone, both] * 3:
            async with loaded(pool, network, 8, ROWS) as load:
                rates[pool].append(await load.rate(seconds / 2))
        workers = both.statistics().workers
    gpu, together = statistics.median(rates[alone]), statistics.median(rates[both])
    return {
        "small network": network.description,
        "positions a second, GPU alone": round(gpu),
        "with the CPU": round(together),
        "their ratio (target 0.97)": round(together / gpu, 3),
        "positions by device": {w.device: sum(v.rows for v in workers if v.pid == w.pid) for w in workers},
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--network", default="builtin:go-20x256")
    parser.add_argument("--small", default="builtin:go-6x96")
    parser.add_argument("--devices", default="gpu")
    parser.add_argument("--seconds", type=float, default=2, help="for each rate")
    parser.add_argument("--no-cpu", action="store_true", help="leave out the CPU as a second device")
    arguments = parser.parse_args()
    measures = [(swap_and_busy_thread, arguments.network), (with_cpu, arguments.small)]
    for measure, name in measures[:1] if arguments.no_cpu else measures:
        report = trio.run(measure, clpool.load(name), arguments.devices, arguments.seconds)
        print(json.dumps(report, indent=2), flush=True)
