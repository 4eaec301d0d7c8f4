"""Loads a pool over each transport while killing and stopping its devices and clients, and checks every answer.

    python scripts/load/fault_run.py [--short]

It also cancels requests, swaps weights and sends extreme values. Every position carries its own number through the
network, so a lost, repeated, misdelivered or wrong answer shows. Exits with 1 if there is one, if memory grows, or if a
device is quarantined or leaves fp16.
"""

import argparse
import contextlib
import itertools
import json
import logging
import math
import multiprocessing
import os
import random
import signal
import socket
import sys
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import trio
from fault_callers import CLIENTS, PROBLEMS, WEIGHT_SETS, Callers, Counts, network, reach, run_client
from served import Served

import clpool

TRANSPORTS = ("process", "socket", "shared", "http")
DEVICE_FAULTS = ("kill device", "pause device", "stop device")
OTHER_FAULTS = ("cancel", "kill client", "extreme values", "stop client", "swap")
EXTREMES = (1e6, np.inf, 1e30, np.nan)
SETTINGS = {"precision": "fp16", "max_batch": 256, "max_outstanding": 1024, "batch_timeout": 2.0}
ALLOWED_GROWTH = 16 << 20
KILLED, STOPPED = 1, 2
"""The clients."""

processes = multiprocessing.get_context("forkserver")  # a new client then costs a fork, and no imports


class Target(NamedTuple):
    pool: Any
    """For swaps and statistics."""
    pid: int
    address: str | int | None
    """Where callers reach it, unless it is in this process."""


@contextlib.asynccontextmanager
async def open_target(transport: str, device: str) -> AsyncIterator[Target]:
    if transport == "process":
        async with clpool.open_pool(network(1), devices=device, **SETTINGS) as pool:
            yield Target(pool, os.getpid(), None)
        return
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    lines = ["allow_swap = true", f'http = "127.0.0.1:{port}"' if transport == "http" else "", "[pool]"]
    lines += [f"{key} = {json.dumps(value)}" for key, value in SETTINGS.items()]
    with Served("builtin:chess-1x8", device, transport, "\n".join(lines), log_level="error") as server:
        async with clpool.connect(server.address) as pool:
            await pool.swap(network(2))
            yield Target(pool, server.process.pid, port if transport == "http" else server.address)


def memory(pid: int) -> int:
    """Resident bytes that are not a library's."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return 1024 * sum(int(line.split()[1]) for line in lines if line.startswith(("RssAnon", "RssShmem")))


async def until(condition: Callable[[], object], interval: float = 0.01) -> None:
    while not condition():
        await trio.sleep(interval)


class Saboteur:
    def __init__(self, target: Target, counts: Counts, callers: Callers, seed: int) -> None:
        self.faults: Counter[str] = Counter()
        self.memory: list[tuple[int, int]] = []
        """The pool's process and the largest device process, before each fault in a device."""
        self.problems: Counter[str] = Counter()
        self._target, self._counts, self._callers = target, counts, callers
        self._random = random.Random(seed)
        self._extremes = itertools.cycle(EXTREMES)
        self._clients: dict[int, Any] = {}

    async def run(self, faults: int, positions: int) -> None:
        counts, step = self._counts, positions / faults
        kinds = OTHER_FAULTS if self._target.address is not None else ("cancel", "extreme values", "cancel", "swap")
        others, in_devices = itertools.cycle(kinds), itertools.cycle(DEVICE_FAULTS)
        spacing = min(8, max(2, faults // len(DEVICE_FAULTS)))  # a new device process takes most of the run's time
        try:
            for client in range(1, CLIENTS) if self._target.address is not None else ():
                self._start_client(client)
            for number in range(faults):
                kind = next(others if number % spacing else in_devices)
                workers = await self.ready_workers() if "device" in kind else []
                answered = counts.total("answered")
                counts.allowance[0] = int(max(counts.allowance[0], answered + step / 2) + step)
                await until(lambda start=answered: counts.total("answered") > start + step / 4)
                await self._inject(kind, workers)
                self.faults[kind] += 1
                await until(lambda: counts.total("answered") >= self.faults.total() * step)
                if number % 25 == 24:
                    print(f"{number + 1} of {faults} faults, {counts.total('answered'):,} positions", file=sys.stderr)
            counts.finished[0] = True
            for process in self._clients.values():
                await until(lambda process=process: process.exitcode is not None)
                self.problems["client crashed"] += process.exitcode != 0
        finally:
            for process in self._clients.values():
                process.kill()

    async def ready_workers(self) -> list[int]:
        while True:
            workers = self._target.pool.statistics().workers
            if quarantined := [worker.last_fault for worker in workers if worker.state == "quarantined"]:
                sys.exit(f"a device was quarantined: {quarantined[0]}")
            if all(worker.state == "ready" and worker.networks for worker in workers):
                break
            await trio.sleep(0.1)
        self.problems["left fp16"] += any(worker.networks["default"].precision != "fp16" for worker in workers)
        pids = sorted({worker.pid for worker in workers})
        with contextlib.suppress(FileNotFoundError):  # the pool may just have taken one for hung
            self.memory.append((memory(self._target.pid), max(map(memory, pids))))
        return pids

    async def _inject(self, kind: str, workers: list[int]) -> None:
        counts = self._counts
        if kind == "swap":
            counts.version[0] = await self._target.pool.swap(network((counts.version[0] + 1) % WEIGHT_SETS).weights)
        elif kind == "cancel":
            await until(self._callers.cancel, 0.001)
        elif kind == "extreme values":
            await self._callers.send_extreme(next(self._extremes))
        elif kind == "kill client":
            await self._progress(KILLED)
            self.problems["client crashed"] += not self._clients[KILLED].is_alive()
            self._clients[KILLED].kill()
            await until(lambda: self._clients[KILLED].exitcode is not None)
            self._start_client(KILLED)
        elif kind == "stop client":
            await self._progress(STOPPED)
            os.kill(self._clients[STOPPED].pid, signal.SIGSTOP)
            for _ in range(3):
                await self._progress(0)
            os.kill(self._clients[STOPPED].pid, signal.SIGCONT)
        else:
            with contextlib.suppress(ProcessLookupError):
                await self._upset_device(kind, self._random.choice(workers))

    async def _upset_device(self, kind: str, pid: int) -> None:
        """A pause is over soon. A stop lasts until the pool gives the process up, unless it has no work for it."""
        os.kill(pid, signal.SIGKILL if kind == "kill device" else signal.SIGSTOP)
        with trio.move_on_after({"pause device": 0.1, "stop device": 6, "kill device": math.inf}[kind]):
            await until(lambda: all(worker.pid != pid for worker in self._target.pool.statistics().workers), 0.1)
            return
        os.kill(pid, signal.SIGCONT)

    async def _progress(self, client: int) -> None:
        before = self._counts.of(client, "answered")
        await until(lambda: self._counts.of(client, "answered") > before)

    def _start_client(self, client: int) -> None:
        arguments = self._target.address, self._counts, client, self._random.getrandbits(32)
        self._clients[client] = processes.Process(target=run_client, args=arguments)
        self._clients[client].start()


async def run(transport: str, arguments: argparse.Namespace) -> dict[str, Any]:
    counts, started, parts = Counts(), time.monotonic(), len(arguments.transport)
    async with open_target(transport, arguments.device) as target, contextlib.AsyncExitStack() as stack:
        counts.version[0] = target.pool.statistics().versions["default"]
        pools = [target.pool] * arguments.connections
        if target.address is not None:
            pools = await stack.enter_async_context(reach(target.address, arguments.connections))
        callers = Callers(pools, counts, 0, arguments.seed)
        saboteur = Saboteur(target, counts, callers, arguments.seed)
        with trio.move_on_after(arguments.seconds) as scope:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(callers.run, 8 if transport == "http" else 32)
                await saboteur.run(math.ceil(arguments.faults / parts), math.ceil(arguments.positions / parts))
            await saboteur.ready_workers()
        if scope.cancelled_caught:
            print(f"gave up after {dict(saboteur.faults)}, with {target.pool.statistics()}")
            saboteur.problems["gave up"] = 1
        with trio.move_on_after(10):  # a server may not have heard of the last cancellations yet
            await until(lambda: not target.pool.statistics().outstanding, 0.1)
        statistics = target.pool.statistics()

    problems = {name: counts.total(name) for name in PROBLEMS} | saboteur.problems | {"held": statistics.outstanding}
    quarters = [np.median(part, axis=0) for part in np.array_split(saboteur.memory, min(4, len(saboteur.memory)))]
    if len(saboteur.memory) >= 16:
        problems["memory grew"] = int((quarters[3] - quarters[1] > ALLOWED_GROWTH).any())
    return {
        "transport": transport,
        "connections": len(pools),
        "positions answered": counts.total("answered"),
        "faults": saboteur.faults,
        "requests cancelled": counts.total("cancelled"),
        "chunks run again": statistics.retried,
        "restarts": sum(worker.restarts for worker in statistics.workers if worker.queue == 0),
        "MiB by quarter, pool's process": [round(quarter[0] / 2**20) for quarter in quarters],
        "MiB by quarter, device process": [round(quarter[1] / 2**20) for quarter in quarters],
        "seconds": round(time.monotonic() - started),
        "problems": {name: count for name, count in problems.items() if count},
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--transport", nargs="+", choices=TRANSPORTS, default=TRANSPORTS)
    parser.add_argument("--device", default="pocl", help="by default, two PoCL devices")
    parser.add_argument("--positions", type=int, default=10**7, help="at least so many, over all the transports")
    parser.add_argument("--faults", type=int, default=1000, help="likewise")
    parser.add_argument("--seconds", type=float, default=3600, help="give up on a transport after this long")
    parser.add_argument("--connections", type=int, default=1, help="or the tasks that call an embedded pool")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--short", action="store_true", help="20,000 positions and 12 faults for each transport")
    arguments = parser.parse_args()
    if arguments.short:
        arguments.positions, arguments.faults = (x * len(arguments.transport) for x in (20_000, 12))
    if not 1 <= arguments.faults <= arguments.positions <= 10**8:  # each position's number is an int32
        parser.error("expected 1 fault or more, no more faults than positions, and at most 100,000,000 positions")
    os.environ["POCL_DEVICES"] = "pthread pthread"
    logging.getLogger("clpool").setLevel(logging.ERROR)
    processes.set_forkserver_preload(["clpool.bench.load", "clpool.network.builder", "http.client", "__main__"])
    failed = False
    for transport in arguments.transport:
        report = trio.run(run, transport, arguments)
        print(json.dumps(report), flush=True)
        failed |= bool(report["problems"])
    return failed


if __name__ == "__main__":
    sys.exit(main())
