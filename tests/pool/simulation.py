"""The real scheduler among simulated devices and callers. `python -m tests.pool.simulation` prints its results."""

import heapq
import itertools
import math
import random
from typing import NamedTuple
from unittest import mock

from clpool.pool.batches import DeviceState, ModelQueue
from clpool.pool.costs import CONNECTIONS, Costs, HostCosts
from clpool.pool.request import Request
from clpool.pool.scheduler import Scheduler

MAX_BATCH = 256
WAKING = 2e-6  # seconds between one thread's waking and the next's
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
THREADED = {"chess 6x64": Device(120e-6, 1.2e-6), "chess 20x256": Device(450e-6, 6e-6), "Go": Device(900e-6, 21e-6)}
"""About as an H100 runs those networks."""


class Outcome(NamedTuple):
    rate: float
    rows: list[int]
    batches: list[int]


def request_for(queue, rows=1, priority=0, row_bytes=1, flow=None, now=0.0):
    request = Request(queue, rows, row_bytes, now)
    request.priority, request.flow = priority, flow
    return request


def end(scheduler, request):
    request.ended = True
    scheduler.withdraw(request)


def new_scheduler(devices, host, believed=None):
    scheduler, queue = Scheduler(1 << 16, 1 << 40, lambda: 0.0), ModelQueue()
    scheduler.host = host
    states = {DeviceState(queues=2, depth=4): device for device in devices}
    for state, device in zip(states, believed or devices, strict=True):
        scheduler.attach(queue, state, Costs({n: device.seconds(n) for n in (1, MAX_BATCH)}, MAX_BATCH), 0)
    return scheduler, queue, states


def answer(scheduler, batch):
    """Returns how many requests have ended."""
    for chunk in batch.chunks:
        scheduler.admission.answer(chunk.request, chunk.rows)
        chunk.request.left -= chunk.rows
        chunk.request.ended = not chunk.request.left
    return len({chunk.request for chunk in batch.chunks if chunk.request.ended})


def simulate(devices, callers, rows, believed=None, seconds=None, host=FREE_HOST):
    """Callers on the pool's own thread. Times vary by 5%. The scheduler starts out believing `believed`, if given."""
    rng, order = random.Random(0), itertools.count()
    scheduler, queue, states = new_scheduler(devices, host, believed)
    until = seconds or 60 * callers * rows / best_rate([min(devices)] * len(devices), callers * rows)
    free = dict.fromkeys(states, 0.0)
    done = {state: [] for state in states}
    events, now, first, answered, asking = [], 0.0, None, 0, callers

    def start(more_coming):
        nonlocal now
        for batch in scheduler.poll(now, more_coming):
            now += host.batch
            took = states[batch.device].seconds(batch.rows) * rng.uniform(0.95, 1.05)
            free[batch.device] = max(free[batch.device], now) + took
            heapq.heappush(events, (free[batch.device], next(order), batch, took))

    while now < until:
        for _ in range(asking):
            now += host.request
            scheduler.admission.submit(request_for(queue, rows))
            if queue.queued >= queue.full > queue.queued - rows or rows >= queue.full:
                start(more_coming=True)
        start(more_coming=False)
        ended, _, batch, took = heapq.heappop(events)
        now = max(now, ended + host.wake_up)
        scheduler.finish(batch, took, now)
        asking = answer(scheduler, batch)
        start(more_coming=True)
        if first is not None and batch.chunks:
            answered += batch.rows
            done[batch.device].append(batch.rows)
        elif first is None and now > until / 6:
            first = now
    return Outcome(answered / (now - first), [sum(rows) for rows in done.values()], [len(r) for r in done.values()])


def simulate_threads(device, callers, think=0.0, host=CONNECTIONS):
    """The rate of callers elsewhere, each with one position. They wake one by one, think, and then ask again."""
    rng, order = random.Random(0), itertools.count()
    scheduler, queue, _ = new_scheduler([device], host)
    events = [(rng.uniform(0, 1e-3), next(order), None, 0) for _ in range(callers)]
    heapq.heapify(events)
    now, free, answered, first = 0.0, 0.0, 0, None
    while answered < 100 * callers:
        now = max(now, min(events[0][0] if events else math.inf, scheduler.held_until))
        while events and events[0][0] <= now:
            _, _, batch, took = heapq.heappop(events)
            if batch is None:
                now += host.request
                scheduler.admission.submit(request_for(queue, now=now))
                continue
            now += host.batch / 2
            scheduler.finish(batch, took, now)
            for place in range(1, answer(scheduler, batch) + 1):
                back = now + place * WAKING + think * rng.uniform(0.5, 1.5)
                heapq.heappush(events, (back, next(order), None, 0))
            if (answered := answered + batch.rows) >= 20 * callers and first is None:
                first = now, answered
        for batch in scheduler.poll(now):
            now += host.batch / 2
            took = device.seconds(batch.rows) * rng.uniform(0.95, 1.05)
            free = max(free, now) + took
            heapq.heappush(events, (free + host.wake_up, next(order), batch, took))
    return (answered - first[1]) / (now - first[0])


def league_batches(networks, callers, host, think=0.0):
    """The rows of each batch on a GPU, once a league has settled. Each network's callers have one position each."""
    rng, order, device = random.Random(0), itertools.count(), THREADED["chess 20x256"]
    scheduler, state = Scheduler(1 << 16, 1 << 40, lambda: 0.0), DeviceState(queues=8, depth=16)
    scheduler.host, queues = host, [ModelQueue() for _ in range(networks)]
    costs = Costs({n: device.seconds(n) for n in (1, MAX_BATCH)}, MAX_BATCH, overlaps=True)
    for queue in queues:
        scheduler.attach(queue, state, costs, 0)
    events, now, sizes = [(rng.uniform(0, 5e-3), next(order), queue) for queue in queues * callers], 0.0, []
    heapq.heapify(events)
    while now < 0.5:
        now = max(now, min(events[0][0] if events else math.inf, scheduler.held_until))
        while events and events[0][0] <= now:
            if isinstance(event := heapq.heappop(events)[2], ModelQueue):
                scheduler.admission.submit(request_for(event, now=now))
                continue
            scheduler.finish(event, device.seconds(event.rows) / len(state.batches), now)
            for _ in range(answer(scheduler, event)):
                heapq.heappush(events, (now + think * rng.uniform(0.5, 1.5), next(order), event.queue))
        for batch in scheduler.poll(now):
            now += host.batch + batch.rows * host.request
            heapq.heappush(events, (now + device.seconds(batch.rows), next(order), batch))
            sizes += [batch.rows] * (now > 0.25)
    return sizes


def best_threads_rate(device, callers, think=0.0):
    """Of the best split into even groups, found by forcing each on the scheduler."""

    def rate(groups):
        with mock.patch("clpool.pool.costs._batch_size", lambda _, rows, *__: min(MAX_BATCH, math.ceil(rows / groups))):
            return simulate_threads(device, callers, think)

    return max(map(rate, range(1, 6)))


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
    print(f"\n{'device':14} {'threads':>7} {'think':>7} {'rate / best split':>18}")
    for (name, device), callers, think in itertools.product(
        THREADED.items(), (1, 4, 12, 64, 256, 600), (0, 1e-4, 2e-3)
    ):
        share = simulate_threads(device, callers, think) / best_threads_rate(device, callers, think)
        print(f"{name:14} {callers:7} {think:7} {share:18.3f}")
