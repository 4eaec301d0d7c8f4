"""What each kind of caller gets of a device, in positions a second. It needs a C compiler.

    python scripts/bench/callers.py [--seconds 1] [--baseline FOLDER] [NETWORK...]

Each rate is also given as a share of the ready-batched rate: the best that a trio pool gives in the same run when as
many positions are kept in flight as one to four requests. Inputs are random. C threads check every answer against the
reference, and Python callers their last.
"""

import argparse
import json
import multiprocessing
import multiprocessing.pool
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import results
import trio

import clpool

NETWORKS = ["builtin:chess-6x64", "builtin:chess-20x256", "builtin:go-20x256"]
PROCESSES = 12
TASKS = [(1, 1), (1024, 1), (3, 256)]
POSITIONS = 8  # as in threads.c
WARM_UP_SECONDS = 0.2
TOLERANCE = 0.02
CACHE_BYTES = 256 << 20
HERE = Path(__file__).resolve().parent


class Load(NamedTuple):
    """A request, the first number of the last output for each of its positions, and how long to keep sending it."""

    planes: np.ndarray
    expected: np.ndarray
    seconds: float

    def of(self, rows: int) -> "Load":
        chosen = np.arange(rows) % len(self.planes)
        return Load(self.planes[chosen], self.expected[chosen], self.seconds)

    def check(self, result: clpool.Result) -> None:
        np.testing.assert_allclose(telltale(result), self.expected, atol=TOLERANCE)


def telltale(outputs: dict[str, np.ndarray]) -> np.ndarray:
    last = list(outputs.values())[-1]
    return last.reshape(len(last), -1)[:, 0]


def random_load(net: clpool.Network, seconds: float) -> Load:
    (spec,) = net.inputs.values()
    planes = (np.random.default_rng().random((POSITIONS, *spec.shape)) < 0.3).astype(np.uint8)
    return Load(planes, telltale(net.reference(planes)), seconds)


async def tasks(pool: clpool.Pool, load: Load, count: int, **options: float) -> float:
    start = time.monotonic() + WARM_UP_SECONDS
    end, answers, last = start + load.seconds, 0, None

    async def call() -> None:
        nonlocal answers, last
        while True:
            last = await pool.forward(load.planes, **options)
            if (now := time.monotonic()) > end:
                return
            answers += now > start

    async with trio.open_nursery() as nursery:
        for _ in range(count):
            nursery.start_soon(call)
    load.check(last)
    return answers * len(load.planes) / load.seconds


def call(pool: clpool.BlockingPool | clpool.BlockingClient, load: Load, start: float) -> float:
    answers = 0
    while True:
        result = pool.forward(load.planes)
        if (now := time.monotonic()) > start + load.seconds:
            load.check(result)
            return answers * len(load.planes) / load.seconds
        answers += now > start


def threads(pool: clpool.BlockingPool, load: Load, count: int) -> float:
    with ThreadPoolExecutor(count) as executor:
        start = time.monotonic() + WARM_UP_SECONDS
        return sum(executor.map(lambda _: call(pool, load, start), range(count)))


def processes(workers: multiprocessing.pool.Pool, client: clpool.BlockingClient, load: Load) -> float:
    return sum(workers.starmap(call, [(client, load, time.monotonic() + 2 * WARM_UP_SECONDS)] * PROCESSES, 1))


def write_positions(folder: Path, load: Load) -> Path:
    file = folder / "positions"
    file.write_bytes(b"".join(x.tobytes() + y.tobytes() for x, y in zip(load.planes, load.expected, strict=True)))
    return file


def c_threads(program: Path, address: str, load: Load, count: int, *options: str) -> float:
    file = write_positions(program.parent, load)
    return float(subprocess.check_output([program, address, str(count), "1", str(load.seconds), file, *options]))


def build(folder: str) -> Path:
    """With the header of the clpool that was imported: inside an installed package, and beside a checkout's."""
    program, package = Path(folder, "threads"), Path(clpool.__file__).parent
    headers = [f"-I{root / 'clients' / 'c'}" for root in (package, package.parent)]
    subprocess.run(["cc", "-O2", "-pthread", *headers, HERE / "threads.c", "-o", program], check=True)
    return program


def measure(
    net: clpool.Network, load: Load, program: Path, workers: multiprocessing.pool.Pool
) -> Iterator[tuple[str, float, float]]:
    """For each kind of caller: its name, its rate, and the ready-batched rate."""
    batched: dict[int, float] = {}

    async def under_trio() -> list[tuple[str, float, float]]:
        async with clpool.open_pool(net) as pool:
            await pool.wait_ready()
            for rows in (1, PROCESSES, 64, 256, 768, 1024):
                brief = load._replace(seconds=load.seconds / 3)
                splits = [count for count in (1, 2, 3, 4) if count <= rows]
                batched[rows] = max([await tasks(pool, brief.of(rows // count), count) for count in splits])
            floats = load._replace(planes=load.planes.astype(np.float32))
            return [
                *[(f"{n} trio tasks x {m}", await tasks(pool, load.of(m), n), batched[n * m]) for n, m in TASKS],
                ("1024 trio tasks x 1, with a timeout", await tasks(pool, load.of(1), 1024, timeout=60), batched[1024]),
                ("3 trio tasks x 256, float32", await tasks(pool, floats.of(256), 3), batched[768]),
            ]

    yield from trio.run(under_trio)
    with clpool.BlockingPool(net) as pool:
        pool.wait_ready()
        for count, rows in ((1, 1), (64, 1), (3, 256)):
            yield f"{count} Python threads x {rows}", threads(pool, load.of(rows), count), batched[count * rows]
    with clpool.start_server(net) as server, clpool.BlockingClient(server.address) as client:
        client.wait_ready()
        for count in (1, 64, 256):
            yield f"{count} C threads x 1, served", c_threads(program, server.address, load, count), batched[count]
        for rows in (1, 64):
            rate = processes(workers, client, load.of(rows))
            yield f"{PROCESSES} Python processes x {rows}, served", rate, batched[PROCESSES * rows]
    if net.outputs["policy"].size == net.inputs["planes"].shape[-1] ** 2 + 1:
        symmetric = net.with_symmetries(net.inputs["planes"].shape[-2:], ["planes", "policy"])
        with clpool.start_server(symmetric, cache_bytes=CACHE_BYTES) as server:
            with clpool.BlockingClient(server.address) as client:
                client.wait_ready()
            for count in (64, 256):
                rate = c_threads(program, server.address, load, count, '{"symmetry": "random"}')
                yield f"{count} C threads x 1, cache and symmetries", rate, batched[count]


def baseline_rates(checkout: Path, name: str, seconds: float) -> dict[str, float]:
    """For each kind of caller, what it gets from another version of clpool and of its C client."""
    path = os.pathsep.join(filter(None, [str(checkout.resolve()), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, __file__, name, "--seconds", str(seconds), "--side"]
    return json.loads(subprocess.check_output(command, env={**os.environ, "PYTHONPATH": path}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("networks", nargs="*", default=NETWORKS, help="built-in networks")
    parser.add_argument("--seconds", type=float, default=1.0, help="of each measurement")
    parser.add_argument("--baseline", type=Path, help="a checkout of another version, which runs before each network")
    parser.add_argument("--side", action="store_true", help=argparse.SUPPRESS)
    results.add_option(parser)
    args, records = parser.parse_args(), []
    if args.baseline and not (args.baseline / "clpool" / "__init__.py").exists():
        parser.error(f"{args.baseline} holds no clpool package")
    with tempfile.TemporaryDirectory() as folder, multiprocessing.get_context("spawn").Pool(PROCESSES) as workers:
        program = build(folder)
        for name in args.networks:
            net = clpool.load(name)
            rates = measure(net, random_load(net, args.seconds), program, workers)
            if args.side:
                print(json.dumps({label: rate for label, rate, _ in rates}))
                continue
            print(name)
            old = baseline_rates(args.baseline, name, args.seconds) if args.baseline else {}
            for label, rate, batched in rates:
                record = {"network": name, "callers": label, "rate": rate, "batched": batched}
                line = f"  {label:42} {rate:10,.0f}  {rate / batched:5.0%} of {batched:<10,.0f}"
                if old:
                    record["baseline"] = old[label]
                    line += f"  x{rate / old[label]:.2f} of the baseline's {old[label]:,.0f}"
                print(line, flush=True)
                records.append(record)
                results.save(args.json, records)


if __name__ == "__main__":
    main()
