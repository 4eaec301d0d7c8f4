"""Puts a pool or a server under load, from this process or from several, and counts how every request ends."""

import contextlib
import functools
import itertools
import threading
import time
from array import array
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, cast

import numpy as np
import trio

from clpool.api.blocking import Blocking
from clpool.api.ticket import Ticket
from clpool.client.blocking import BlockingClient
from clpool.client.client import Client, connect
from clpool.client.connect import ClientOptions
from clpool.errors import DeadlineExceeded, Error, PoolFull, first_error
from clpool.ipc.subprocess import Child, ControlChannel
from clpool.network.accuracy import error as difference
from clpool.network.graph import Array
from clpool.network.ties import nearest_allowed
from clpool.pool.pool import Pool
from clpool.transport.addresses import allow_files

Arrays = Mapping[str, Array]
Target = Pool | Client | Blocking

KNEE = 0.9
"""Of the highest rate in a sweep."""

_GAIN = 1.05  # a sweep ends after two steps that gain less than this
_SENDS_A_TURN = 64
_START_SECONDS = 0.1
_PATIENCE_SECONDS = 600.0  # for a client process to connect, or to see its last requests end


@dataclass(frozen=True)
class Plan:
    """With a `rate`, requests are sent on a fixed schedule. Otherwise `concurrency` of them are kept in flight."""

    requests: Sequence[Arrays]
    """Sent in turn."""
    seconds: float
    concurrency: int = 1
    rate: float | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    expected: Sequence[Arrays] | None = None
    """An answer for each of `requests`."""
    tolerance: float = 0.0
    """Of the largest difference, over max(1, max|expected|)."""
    allowance: Mapping[str, float] = field(default_factory=dict)
    """For each output, how far the ties of a network that rounds may move an element."""
    phase: float = 0.0
    """The part of one interval by which the schedule is put off, so that processes take turns."""
    threads: bool = False
    """Whether each request in flight comes from a thread that waits for it, as in a search engine."""


@dataclass
class Tally:
    ends: Counter[str] = field(default_factory=Counter)
    latencies: "array[float]" = field(default_factory=lambda: array("f"))
    seconds: float = 0.0
    first_failure: str | None = None


@dataclass(frozen=True)
class Report:
    """Counts are of requests. Rates count only right answers. Latencies, in seconds, are None without any."""

    concurrency: int | None
    rate: float | None
    rows: int
    seconds: float
    requests: int
    answered: int
    refused: int
    expired: int
    failed: int
    wrong: int
    unsent: int
    """Due under a fixed rate, but the load generator could not keep up."""
    requests_per_second: float
    positions_per_second: float
    p50: float | None
    p90: float | None
    p99: float | None
    max: float | None
    first_failure: str | None


def summarize(plan: Plan, tallies: Sequence[Tally]) -> Report:
    ends = sum((tally.ends for tally in tallies), Counter[str]())
    latencies = np.concatenate([tally.latencies for tally in tallies])
    p50, p90, p99, most = np.percentile(latencies, [50, 90, 99, 100]).tolist() if len(latencies) else [None] * 4
    rows, seconds = len(next(iter(plan.requests[0].values()))), max(tally.seconds for tally in tallies)
    return Report(
        concurrency=None if plan.rate else plan.concurrency,
        rate=plan.rate,
        rows=rows,
        seconds=seconds,
        requests=ends.total(),
        **{end: ends[end] for end in ("answered", "refused", "expired", "failed", "wrong", "unsent")},
        requests_per_second=ends["answered"] / seconds,
        positions_per_second=ends["answered"] * rows / seconds,
        p50=p50,
        p90=p90,
        p99=p99,
        max=most,
        first_failure=next((tally.first_failure for tally in tallies if tally.first_failure), None),
    )


class _Run:
    def __init__(self, pools: Sequence[Target], plan: Plan) -> None:
        self.tally = Tally()
        self._tally_lock = threading.Lock()
        self._pools, self._plan = pools, plan
        self._turns = itertools.cycle(range(len(plan.requests)))
        self._started = time.monotonic()

    async def run(self) -> Tally:
        plan = self._plan
        if plan.rate:
            await self._keep_schedule(cast(Sequence[Pool | Client], self._pools), plan.rate)
        else:
            in_thread = functools.partial(trio.to_thread.run_sync, limiter=trio.CapacityLimiter(plan.concurrency))
            async with trio.open_nursery() as nursery:
                for pool in itertools.islice(itertools.cycle(self._pools), plan.concurrency):
                    if isinstance(pool, Blocking):
                        nursery.start_soon(in_thread, self._call_blocking, pool)
                    else:
                        nursery.start_soon(self._call, pool)
        self.tally.seconds = max(plan.seconds, time.monotonic() - self._started)
        return self.tally

    def _sending_times(self) -> Iterator[float]:
        """Each caller asks at least once, even where starting them all has used up the time."""
        yield time.monotonic()
        while (now := time.monotonic()) < self._started + self._plan.seconds:
            yield now

    async def _call(self, pool: Pool | Client) -> None:
        plan = self._plan
        for sent in self._sending_times():
            turn = next(self._turns)
            try:
                self._answered(turn, sent, await pool.forward(plan.requests[turn], **plan.options))
            except Error as error:
                self._failed(error)
                await trio.lowlevel.checkpoint()

    def _call_blocking(self, pool: Blocking) -> None:
        plan = self._plan
        for sent in self._sending_times():
            trio.from_thread.check_cancelled()
            turn = next(self._turns)
            try:
                self._answered(turn, sent, pool.forward(plan.requests[turn], **plan.options))
            except Error as error:
                self._failed(error)

    async def _keep_schedule(self, pools: Sequence[Pool | Client], rate: float) -> None:
        """Latency counts from when a request was due, so a generator that is held up hides nothing."""
        plan, total = self._plan, round(rate * self._plan.seconds)
        for number in range(total):
            due, now = self._started + (number + plan.phase) / rate, time.monotonic()
            if now > self._started + plan.seconds + 1:
                self.tally.ends["unsent"] = total - number
                break
            if due > now or number % _SENDS_A_TURN == 0:
                await trio.sleep(max(0, due - now))
            turn = next(self._turns)
            try:
                pool = pools[number % len(pools)]
                pool.submit_nowait(plan.requests[turn], functools.partial(self._ended, turn, due), **plan.options)
            except Error as error:
                self._failed(error)
        for pool in pools:
            await pool.join()

    def _ended(self, turn: int, due: float, ticket: Ticket) -> None:
        try:
            self._answered(turn, due, ticket.result_nowait())
        except Error as error:
            self._failed(error)

    def _answered(self, turn: int, since: float, result: Arrays) -> None:
        latency, plan = time.monotonic() - since, self._plan
        for name, expected in plan.expected[turn].items() if plan.expected else ():
            nearest = nearest_allowed(plan.allowance.get(name, 0), result[name], expected)
            if (found := difference(result[name], nearest, "fp32")) > plan.tolerance:
                self._count("wrong", f"output {name!r} is {found:.2g} from the reference")
                return
        self._count("answered")
        self.tally.latencies.append(latency)

    def _failed(self, error: Error) -> None:
        if isinstance(error, PoolFull):
            self._count("refused")
        elif isinstance(error, DeadlineExceeded):
            self._count("expired")
        else:
            self._count("failed", str(error))

    def _count(self, end: str, failure: str | None = None) -> None:
        with self._tally_lock:
            self.tally.ends[end] += 1
            self.tally.first_failure = self.tally.first_failure or failure


async def load_pool(pool: Target, plan: Plan) -> Report:
    return await load_pools([pool], plan)


async def load_pools(pools: Sequence[Target], plan: Plan) -> Report:
    """The plan's callers, or its requests, are dealt out among them."""
    return summarize(plan, [await _Run(pools, plan).run()])


@dataclass(frozen=True)
class Clients:
    """`connections` is the total, over all `processes`."""

    address: str
    options: ClientOptions = field(default_factory=ClientOptions, repr=False)
    processes: int = 1
    connections: int = 1

    async def load(self, plan: Plan) -> Report:
        if self.processes == 1:
            async with self._opened(plan) as pools:
                return await load_pools(pools, plan)
        count = self.processes if plan.rate else min(self.processes, plan.concurrency)
        with contextlib.ExitStack() as stack:
            children = [stack.enter_context(Child(f"{__name__}:_generate")) for _ in range(count)]
            for place, child in enumerate(children):
                connections = max(1, _share(self.connections, place, count))
                own = replace(plan, concurrency=_share(plan.concurrency, place, count), phase=place / count)
                child.send((replace(self, connections=connections), replace(own, rate=plan.rate and plan.rate / count)))
            await _hear(children, _PATIENCE_SECONDS)
            start = time.monotonic() + _START_SECONDS  # one clock serves all the processes of a machine
            for child in children:
                child.send(start)
            return summarize(plan, await _hear(children, plan.seconds + _PATIENCE_SECONDS))

    @contextlib.asynccontextmanager
    async def _opened(self, plan: Plan) -> AsyncIterator[Sequence[Target]]:
        if not plan.threads:
            async with self.connected() as pools:
                yield pools
            return
        allow_files(self.connections)
        with contextlib.ExitStack() as stack:
            yield [stack.enter_context(BlockingClient(self.address, **self.options)) for _ in range(self.connections)]

    @contextlib.asynccontextmanager
    async def connected(self) -> AsyncIterator[list[Client]]:
        """Each is held by a task of its own: a thousand nested blocks would pass Python's limit on recursion."""
        allow_files(self.connections)
        finished, pools = trio.Event(), list[Client]()

        async def hold(task_status: trio.TaskStatus[None]) -> None:
            async with connect(self.address, **self.options) as pool:
                pools.append(pool)
                task_status.started()
                await finished.wait()

        async with trio.open_nursery() as nursery:
            for _ in range(self.connections):
                await nursery.start(hold)
            yield pools
            finished.set()


def _share(total: int, place: int, count: int) -> int:
    return len(range(place, total, count))


async def _hear(children: Sequence[Child], seconds: float) -> list[Any]:
    messages = []
    for child in children:
        with trio.move_on_after(seconds):
            await trio.lowlevel.wait_readable(child.channel.socket)
        if isinstance(message := child.receive(10), Error):
            raise message
        messages.append(message)
    return messages


def _generate(channel: ControlChannel) -> None:
    """A client process."""
    clients, plan = channel.receive()

    async def main() -> None:
        async with clients._opened(plan) as pools:
            channel.send("connected")
            await trio.sleep(max(0, channel.receive() - time.monotonic()))
            channel.send(await _Run(pools, plan).run())

    try:
        trio.run(main)
    except* Error as errors:
        channel.send(first_error(errors))


async def sweep(load: Callable[[Plan], Awaitable[Report]], plan: Plan, most: int) -> list[Report]:
    """Doubles the concurrency from 1, until the rate stops rising."""
    reports: list[Report] = []
    for power in range(most.bit_length()):
        reports.append(await load(replace(plan, concurrency=1 << power)))
        rates = [report.requests_per_second for report in reports]
        if len(rates) > 2 and max(rates[-2:]) <= _GAIN * max(rates[:-2]):
            break
    return reports


def knee(reports: Sequence[Report]) -> Report:
    """The least load that comes near the highest rate. Beyond it, more load mostly adds latency."""
    best = max(report.requests_per_second for report in reports)
    return next(report for report in reports if report.requests_per_second >= KNEE * best)
