"""Measures how the request path scales over several device processes, whose kernels are replaced by a wait.

    python scripts/bench/devices.py [--devices 8] [--clients 4] [--threads 24] [--rows 64] [--seconds 2]

The devices are real device processes whose kernels are replaced by a wait. In a second run, one of them is killed.
The clients check every answer, and fail on any error.
"""

import argparse
import os
import signal
import tempfile
from pathlib import Path

import callers
import results
import trio
import waiting_device

from clpool.pool.opening import open_session
from clpool.pool.settings import read_settings
from clpool.serve.listeners import open_listeners
from clpool.serve.server import Server
from clpool.serve.settings import server_settings


async def measure(args: argparse.Namespace, folder: str) -> None:
    net, program, address = waiting_device.chess_sized(), callers.build(folder), f"unix:{folder}/s"
    positions = callers.write_positions(Path(folder), callers.random_load(net, args.seconds))
    command = [program, address, str(args.threads), str(args.rows), str(args.seconds), positions]
    targets = [(waiting_device.info(index), waiting_device.open_device) for index in range(args.devices)]
    settings = server_settings(listen=[address])

    async def run_clients() -> float:
        rates = []

        async def client() -> None:
            rates.append(float((await trio.run_process(command, capture_stdout=True)).stdout))

        async with trio.open_nursery() as clients:
            for _ in range(args.clients):
                clients.start_soon(client)
        return sum(rates)

    async def kill_one() -> None:
        await trio.sleep(args.seconds / 2)
        os.kill(pool.statistics().workers[0].pid, signal.SIGKILL)

    with open_listeners(settings) as listeners:
        async with open_session(net, read_settings({}), targets) as pool, trio.open_nursery() as nursery:
            nursery.start_soon(Server(pool, settings, listeners).run)
            rate, most = await run_clients(), args.devices * waiting_device.RATE
            print(f"{rate:12,.0f} positions a second, {rate / most:.0%} of the sum", flush=True)
            record = {"devices": args.devices, "each": waiting_device.RATE, "rows": args.rows, "rate": rate}
            nursery.start_soon(kill_one)
            rate, after = await run_clients(), pool.statistics()
            print(
                f"{rate:12,.0f} with one device killed; {after.retried} requests ran again, and {after.failed} failed"
            )
            results.save(args.json, [record | {"failed_after_a_kill": after.failed}])
            nursery.cancel_scope.cancel()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--devices", type=int, default=8)
    parser.add_argument("--clients", type=int, default=4, help="processes")
    parser.add_argument("--threads", type=int, default=24, help="in each client")
    parser.add_argument("--rows", type=int, default=64, help="in each request")
    parser.add_argument("--seconds", type=float, default=2.0)
    results.add_option(parser)
    with tempfile.TemporaryDirectory() as folder:
        trio.run(measure, parser.parse_args(), folder)


if __name__ == "__main__":
    main()
