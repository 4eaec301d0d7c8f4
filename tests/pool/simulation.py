"""The real scheduler among simulated devices and callers. `python -m tests.pool.simulation` prints its results."""

import heapq
import itertools
import random
from typing import NamedTuple

from clpool.pool.costs import Costs, HostCosts
from clpool.pool.scheduler import DeviceState, Job, ModelQueue, Scheduler

MAX_BATCH = 256
FREE_HOST = HostCosts(0, 0, 0, 0)


class Device(NamedTuple):
    """A batch takes `fixed` seconds, and `per_row` more for each row."""

    fixed: float
    per_row: float

    def seconds(self, rows):
        return self.fixed + self.per_row * rows

    def slowed(self, factor):
        return Device(self.fixed * factor, self.per_row * factor)


DEVICES = {
    "launch-bound": Device(500e-6, 1e-6),
    "balanced": Device(500e-6, 26e-6),
    "compute-bound": Device(100e-6, 200e-6),
}
LOADS = [(1, 1), (8, 1), (64, 1), (256, 1), (1024, 1), (1, 256), (4, 256), (16, 32), (64, 64)]
"""Callers, and the rows in each one's requests. A caller asks again as soon as it is answered."""


class Outcome(NamedTuple):
    rate: float
    rows: list[int]
    batches: list[int]


def simulate(devices, callers, rows, believed=None, seconds=None, host=FREE_HOST):
    """Times vary by 5%. The scheduler starts out believing in `believed`, or else in the truth."""
    rng, order = random.Random(0), itertools.count()
    scheduler, lane = Scheduler(1 << 16, 1 << 40, host), ModelQueue()
    stations = {DeviceState(queues=2, depth=4): device for device in devices}
    for station, device in zip(stations, believed or devices, strict=True):
        scheduler.attach(lane, station, Costs({n: device.seconds(n) for n in (1, MAX_BATCH)}, MAX_BATCH), 0)
    end = seconds or 60 * callers * rows / best_rate([min(devices)] * len(devices), callers * rows)
    free = dict.fromkeys(stations, 0.0)
    done = {station: [] for station in stations}
    events, now, first, answered, asking = [], 0.0, None, 0, callers

    def start(more_coming):
        nonlocal now
        for batch in scheduler.poll(now, more_coming):
            now += host.batch
            took = stations[batch.station].seconds(batch.rows) * rng.uniform(0.95, 1.05)
            free[batch.station] = max(free[batch.station], now) + took
            heapq.heappush(events, (free[batch.station], next(order), batch, took))

    while now < end:
        for _ in range(asking):
            now += host.request
            scheduler.submit(Job(lane, rows, 1, 0))
            if lane.queued >= lane.full > lane.queued - rows or rows >= lane.full:
                start(more_coming=True)
        start(more_coming=False)
        ended, _, batch, took = heapq.heappop(events)
        now = max(now, ended + host.wake_up)
        scheduler.finish(batch, took, now)
        asking = 0
        for _, _, _, count, job in batch.pieces:
            scheduler.answer(job, count)
            if not job.left:
                scheduler.end(job)
                asking += 1
        start(more_coming=True)
        if first is not None and batch.pieces:
            answered += batch.rows
            done[batch.station].append(batch.rows)
        elif first is None and now > end / 6:
            first = now
    return Outcome(answered / (now - first), [sum(rows) for rows in done.values()], [len(r) for r in done.values()])


def best_rate(devices, positions):
    """Of equal devices with so many positions among them: all always busy, each on its even part or a full batch."""
    used = min(len(devices), positions)
    each = min(MAX_BATCH, positions / used)
    return used * each / devices[0].seconds(each)


def share_of_best(device, callers, rows):
    return simulate([device] * 8, callers, rows).rate / best_rate([device] * 8, callers * rows)


def gain_from_slower(device, factor, callers, rows, host=FREE_HOST):
    seconds = 300 * callers * rows / best_rate([device], callers * rows)
    both = simulate([device, device.slowed(factor)], callers, rows, seconds=seconds, host=host)
    return both.rate / simulate([device], callers, rows, seconds=seconds, host=host).rate


if __name__ == "__main__":
    print(f"{'device':14} {'callers':>7} {'rows':>5} {'8 equal / best':>15} {'+ 10x slower':>13} {'+ 100x slower':>14}")
    for (name, device), load in itertools.product(DEVICES.items(), LOADS):
        gains = [gain_from_slower(device, factor, *load) for factor in (10, 100)]
        print(
            f"{name:14} {load[0]:7} {load[1]:5} {share_of_best(device, *load):15.3f} {gains[0]:13.3f} {gains[1]:14.3f}"
        )
