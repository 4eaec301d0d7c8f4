"""What the server's scenarios share: a `clpool serve` of their own on a Unix socket, and a verdict at the end."""

import argparse
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn, Self, cast

import clpool
from clpool.bench.load import Plan, Report
from clpool.bench.traffic import checked_plan
from clpool.network.accuracy import Precision


def parser(description: str | None, seconds: float) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(description=description)
    made.add_argument("network", nargs="?", default="builtin:chess-6x64", help="a file or a built-in name")
    made.add_argument("--device", default="auto")
    made.add_argument("--transport", choices=["shared", "socket"], default="shared", help="shared memory, or not")
    made.add_argument("--seconds", type=float, default=seconds, help="of the main phase (default: %(default)s)")
    return made


class Served:
    """`settings` are lines for the [server] table, and may go on to other tables."""

    def __init__(
        self, network: str, device: str, transport: str = "shared", settings: str = "", log_level: str = "warning"
    ) -> None:
        self.network = clpool.load(network)
        self._folder = tempfile.TemporaryDirectory()
        self._socket, config = Path(self._folder.name, "socket"), Path(self._folder.name, "server.toml")
        sharing = "" if transport == "shared" else "max_shared_bytes = 0\n"
        config.write_text(f'[server]\nlog_level = "{log_level}"\n{sharing}{settings}')
        self.address = f"unix:{self._socket}"
        self._command = [sys.executable, "-m", "clpool", "serve", network, "--listen", self.address]
        self._command += ["--device", device, "--config", str(config)]

    def start(self) -> None:
        """Returns once it serves."""
        self.process = subprocess.Popen(self._command)
        while self.process.poll() is None:
            try:
                with clpool.BlockingClient(self.address) as client:
                    client.wait_ready()
                    self.precision = cast(Precision, client.statistics().workers[0].networks["default"].precision)
                    self._idle = self.megabytes()
                    return
            except clpool.PoolClosed:
                time.sleep(0.05)
        sys.exit("the server did not start")

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.process.terminate()
        self.process.wait()
        self._folder.cleanup()

    def plan(self, rows: int, **fields: Any) -> Plan:
        """Every answer to it is checked."""
        return checked_plan(self.network, rows, self.precision, **fields)

    def megabytes(self, peak: bool = False) -> float:
        """What the server's own process holds now, or the most that it has held. Linux only."""
        field = "VmHWM" if peak else "VmRSS"
        (kilobytes,) = re.findall(rf"{field}:\s+(\d+)", Path(f"/proc/{self.process.pid}/status").read_text())
        return int(kilobytes) * 1024 / 1e6

    def memory_check(self) -> dict[str, bool]:
        """It is bounded by the defaults of max_held_bytes and max_shared_bytes."""
        peak, bound = self.megabytes(peak=True), self._idle + 2 * 2**30 / 1e6
        return {f"memory stayed within the server's limits: {peak:.0f} MB, from {self._idle:.0f} MB idle": peak < bound}


def describe(label: str, report: Report) -> None:
    ends = {end: getattr(report, end) for end in ("answered", "refused", "expired", "failed", "wrong", "unsent")}
    counts = ", ".join(f"{count:,} {end}" for end, count in ends.items() if count)
    latency = f"p50 {(report.p50 or 0) * 1e3:.1f} ms, p99 {(report.p99 or 0) * 1e3:.1f} ms"
    print(f"{label}: {report.positions_per_second:,.0f} positions/s, {latency}; {counts}", flush=True)
    if report.first_failure:
        print(f"  the first failure: {report.first_failure!r}")


def all_answered(*reports: Report) -> bool:
    return all(report.answered == report.requests > 0 for report in reports)


def conclude(checks: Mapping[str, bool]) -> NoReturn:
    for claim, holds in checks.items():
        print(f"{'ok    ' if holds else 'FAILED'} {claim}")
    sys.exit(not all(checks.values()))
