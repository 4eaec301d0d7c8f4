"""A device that computes with NumPy in a real device process, and fails when a test tells it to."""

import functools
import math
import os
import resource
import time
import traceback

import numpy as np

import clpool
from clpool.device.backend import NumpyExecutor, NumpyLoaded, NumpyRuntime, NumpyVariant
from clpool.device.queues import Queue
from clpool.network.marks import _MARK
from clpool.pool.settings import read_settings
from tests.pool.helpers import assert_scaled, numbered, run_pool, wait_until

FOREVER = 10**6
TIMEOUT = 1000.0
POISON = -666.0
"""A served batch that holds this value crashes the process."""
PAST_FP16 = 1e6
"""A position that holds this much gets NaN in fp16..."""
PAST_FP32 = 1e30
"""...and with this much in fp32 too, although the reference is finite."""
INEXACT = 777.5
"""A position that holds this value gets a wrong number in fp16."""
MISCOMPUTED = 888.5
"""A position that holds this value gets a wrong number in fp32, on a device that is armed for "flaw"."""


class Faults:
    """The test's side. Faults are files in a folder, so they outlast the processes that they end."""

    spare_queues = 0

    def __init__(self, folder, name="faulty", type="cpu", fp16=False, max_rows=None, two_variants=False):
        self.folder = folder / name
        self.folder.mkdir()
        self.info = clpool.DeviceInfo(index=0, name=name, type=type, compute_units=2 if type == "gpu" else 1)
        self.fp16, self.max_rows, self.two_variants = fp16, max_rows, two_variants

    def loads(self):
        """The precision and the kernel variant of each load so far."""
        return [tuple(line.split()) for line in (self.folder / "loads").read_text().splitlines()]

    def arm(self, stage, action, times=1):
        """Stages: start, load, check (at load or in a self-test), batch, and run, which is both of those.

        With 16 or 32 after it, a stage is for that precision alone. "load-fused" is for the best kernel variant.
        """
        staged = self.folder / "staged"
        staged.write_text(f"{action} {times}")
        staged.replace(self.folder / stage)

    def armed(self, stage):
        return (self.folder / stage).exists()

    def disarm(self, stage):
        (self.folder / stage).unlink()

    def trip(self, stage, outputs=()):
        try:
            action, times = (self.folder / stage).read_text().split()
        except FileNotFoundError:
            return
        if action == "wait":
            wait_until(lambda: not self.armed(stage))
        elif int(times) == 1:
            self.disarm(stage)
        elif int(times) != FOREVER:
            self.arm(stage, action, int(times) - 1)
        if action == "crash":
            os.abort()
        if action == "hang":
            time.sleep(3600)
        if action == "error":
            raise clpool.DeviceError("the driver says OUT_OF_RESOURCES")
        for output in outputs:
            if output is not None and action == "nan":
                output[...] = np.nan
            elif output is not None and action == "wrong":
                output += 10 + np.abs(output)


def open_faulty(networks, *devices, opener=run_pool, **options):
    """No timeout passes unless the test moves the clock, and there are no audits unless it asks for them."""
    timeouts = dict.fromkeys(["start_timeout", "build_timeout", "batch_timeout", "quarantine_time"], TIMEOUT)
    settings = read_settings({"restart_delay": 0.0, "audit_interval": math.inf} | timeouts | options)
    return opener(networks, settings, [(faults.info, functools.partial(_open, faults)) for faults in devices])


def worker(pool, index=0):
    return pool.statistics().workers[index]


def precision(pool):
    """None while the network is not loaded."""
    return getattr(worker(pool).networks.get("default"), "precision", None)


async def assert_serves(pool, requests=20, factor=2):
    tickets = [pool.submit_nowait(numbered(10 * n, 3)) for n in range(requests)]
    for n, ticket in enumerate(tickets):
        assert_scaled(await ticket.result(), numbered(10 * n, 3), factor)
    assert pool.outstanding == 0


def _open(faults, _):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faults.trip("start")
    return _Runtime(faults), MemoryError


class _Runtime(NumpyRuntime):
    def __init__(self, faults):
        self.faults = faults
        self.prefers_fp16 = faults.fp16
        self.spare_queues = faults.spare_queues

    def variants(self, graph, precision, kernels, headroom):
        names = [] if headroom else ["fused", "simple"] if self.faults.two_variants else ["simple"]
        return [NumpyVariant(precision, functools.partial(self._load, graph, precision, name), name) for name in names]

    def _load(self, graph, precision, variant, max_batch):
        with (self.faults.folder / "loads").open("a") as loads:
            print(precision, variant, file=loads)
        for stage in "load", f"load{precision[2:]}", f"load-{variant}":
            self.faults.trip(stage)
        if self.faults.max_rows is not None and max_batch > self.faults.max_rows:
            raise MemoryError("no room")
        return _Loaded(clpool.Network(graph, "faulty"), max_batch, self.faults, precision)


class _Loaded(NumpyLoaded):
    family = "faulty"

    def __init__(self, network, max_batch, faults, precision):
        super().__init__(network, max_batch)
        self.faults, self.precision = faults, precision

    def executor(self, queue=None):
        return _Executor(self)


class _Executor(NumpyExecutor):
    def __init__(self, loaded):
        super().__init__(loaded.network)
        self.loaded = loaded

    def start(self, inputs, outputs):
        super().start(inputs, outputs)
        precision, x = self.loaded.precision, inputs[0].reshape(len(inputs[0]), -1)
        if (x == POISON).any():
            os.abort()
        for output in outputs:
            if output is not None:
                overflows = np.abs(x).max(1) >= (PAST_FP16 if precision == "fp16" else PAST_FP32)
                output[overflows] = _mark(output)
                if precision == "fp16":
                    output[(x == INEXACT).any(1)] *= 2
                elif self.loaded.faults.armed("flaw"):
                    output[(x == MISCOMPUTED).any(1)] += 1000
        for stage in "batch" if _serving() else "check", "run":
            self.loaded.faults.trip(stage, outputs)
            self.loaded.faults.trip(stage + precision[2:], outputs)


def _mark(output):
    """What a device writes for a position that has overflowed."""
    if output.dtype.kind == "f":
        return np.nan
    return np.resize(_MARK, output[0].nbytes).view(output.dtype).reshape(output.shape[1:])


def _serving():
    return any(frame.f_code is Queue.start.__code__ for frame, _ in traceback.walk_stack(None))
