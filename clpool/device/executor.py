"""Runs a plan: the weights that a device's queues share, and each queue's own kernels and buffers."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, cast

import numpy as np
import pyopencl as cl
from pyopencl import invoker

from clpool.compiler.plan import Launch, Plan
from clpool.device.programs import Programs
from clpool.errors import DeviceError
from clpool.network.graph import Array

_MAX_BUFFER = (1 << 31) - 1  # kernels index with 32-bit integers
_NO_MEMORY = (cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE, cl.status_code.INVALID_BUFFER_SIZE)

# For each kernel object, pyopencl compiles a Python caller and keeps its text for good, searching all the earlier ones
# for a free name. So every swap would be slower than the last. The function is private, and a release may drop it.
with suppress(AttributeError):
    invoker._generate_enqueue_and_set_args_module = cache(invoker._generate_enqueue_and_set_args_module)


class OutOfMemory(DeviceError):
    """The device cannot hold a network's buffers for this `max_batch`."""


@contextmanager
def _allocating(device: cl.Device, what: str) -> Iterator[None]:
    try:
        yield
    except cl.Error as error:
        kind = OutOfMemory if isinstance(error, cl.MemoryError) or error.code in _NO_MEMORY else DeviceError
        raise kind(f"{device.name} could not set up {what}: {error}") from None


class Loaded:
    """A plan with its programs built and its weights on the device."""

    def __init__(self, context: cl.Context, programs: Programs, plan: Plan) -> None:
        self.context, self.plan = context, plan
        self.family = plan.target
        self.batch_limits = tuple(schedule.limit for schedule in plan.schedules)
        (device,) = context.devices
        largest, needed = max(plan.buffer_bytes), sum(plan.buffer_bytes) + plan.weight_bytes
        # Drivers allocate lazily, and a CPU runtime would take the whole machine down before it failed.
        if (
            largest > min(_MAX_BUFFER, device.max_mem_alloc_size)
            or 2 * needed > device.global_mem_size + plan.weight_bytes
        ):
            raise OutOfMemory(
                f"batches of {self.batch_limits[-1]} need {needed >> 20} MB, with one buffer of {largest >> 20} MB,"
                f" which is too much for {device.name}"
            )
        self.programs = {x.source: programs[x.source] for schedule in plan.schedules for x in schedule.launches}
        with _allocating(device, "the weights"):
            queue = cl.CommandQueue(context)
            self.weights = cl.Buffer(context, cl.mem_flags.READ_ONLY, max(plan.weight_bytes, 1))
            copies = [
                cl.enqueue_copy(queue, self.weights, array, dst_offset=offset, is_blocking=False)
                for offset, array in plan.weights
            ]
            for copy in copies:
                copy.wait()

    def executor(self, *, profiling: bool = False) -> "Executor":
        return Executor(self, profiling)

    def close(self) -> None:
        self.weights.release()


class _Bound:
    """A launch, with a kernel object whose arguments are set."""

    def __init__(self, launch: Launch, loaded: Loaded, buffers: Sequence[cl.Buffer]) -> None:
        self.launch = launch
        self.kernel = cl.Kernel(loaded.programs[launch.source], "run")
        self.local_size = (launch.threads,)
        self.global_size = (0,)
        self._arguments: list[cl.Buffer | np.uint32] = [
            loaded.weights,
            *map(np.uint32, launch.bases),
            *(buffers[i] for i in launch.buffers),
        ]
        if launch.persistent:
            flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
            self._arguments.append(cl.Buffer(loaded.context, flags, hostbuf=np.zeros(256, np.uint8)))
        for place, value in enumerate(self._arguments, 1):  # kept, since a kernel does not keep its arguments alive
            self.kernel.set_arg(place, value)

    def fit(self, rows: int, item_sizes: Sequence[int]) -> None:
        launch = self.launch
        self.kernel.set_arg(0, np.int32(rows))
        for place, number in enumerate(launch.typed_inputs, 1 + len(self._arguments)):
            self.kernel.set_arg(place, np.int32(item_sizes[number]))
        self.global_size = (launch.groups(rows) * launch.threads,)


class Executor:
    """One command queue. It allocates and builds nothing after it is made. For one thread at a time."""

    def __init__(self, loaded: Loaded, profiling: bool) -> None:
        (self._device,) = loaded.context.devices
        self._plan = loaded.plan
        with _allocating(self._device, "a queue's buffers"):
            properties = cast(Any, cl.command_queue_properties.PROFILING_ENABLE if profiling else 0)
            self._queue = cl.CommandQueue(loaded.context, properties=properties)
            self._buffers = [cl.Buffer(loaded.context, cl.mem_flags.READ_WRITE, n) for n in self._plan.buffer_bytes]
            self._schedules = [
                [_Bound(launch, loaded, self._buffers) for launch in schedule.launches]
                for schedule in self._plan.schedules
            ]
        self._fitted: list[tuple[int, list[int]] | None] = [None] * len(self._schedules)
        # A transfer's event blocks, with the GIL held, when it is dropped: each is kept until it has completed.
        self._events: list[cl.Event] = []

    def warm_up(self) -> None:
        """Make the driver allocate every buffer and prepare every kernel now."""
        with _allocating(self._device, "a queue's buffers"):
            for buffer in self._buffers:
                cl.enqueue_fill_buffer(self._queue, buffer, np.zeros(1, np.uint8), 0, buffer.size)
            for bound in {bound.launch.source: bound for schedule in self._schedules for bound in schedule}.values():
                bound.fit(1, [1] * len(self._buffers))
                cl.enqueue_nd_range_kernel(self._queue, bound.kernel, bound.global_size, bound.local_size)
            self._fitted = [None] * len(self._schedules)
            self._queue.finish()

    def start(self, inputs: Sequence[Array], outputs: Sequence[Array | None]) -> None:
        """Enqueue one batch. The arrays are in C order, and must be left alone until `wait` has returned."""
        queue, events = self._queue, self._events
        try:
            for buffer, array in zip(self._buffers, inputs, strict=False):
                events.append(cl.enqueue_copy(queue, buffer, array, is_blocking=False))
            for bound in self._fit(len(inputs[0]), [array.itemsize for array in inputs]):
                last = cl.enqueue_nd_range_kernel(queue, bound.kernel, bound.global_size, bound.local_size)
            events.append(last)
            for buffer, target in zip(self._buffers[len(inputs) :], outputs, strict=False):
                if target is not None:
                    events.append(cl.enqueue_copy(queue, target, buffer, is_blocking=False))
            queue.flush()
        except cl.Error as error:
            raise DeviceError(f"{self._device.name} refused a batch: {error}") from None

    def done(self) -> bool:
        return not self._events or self._events[-1].command_execution_status <= cl.command_execution_status.COMPLETE

    def wait(self) -> None:
        try:
            if self._events:
                self._events[-1].wait()
        except cl.Error as error:
            raise DeviceError(f"{self._device.name} failed in a batch: {error}") from None
        self._events.clear()

    def run_again(self, inputs: Sequence[Array]) -> list[tuple[Launch, cl.Event]]:
        """Enqueue the launches alone, on the inputs that `start` sent last. For timing."""
        bounds = self._fit(len(inputs[0]), [array.itemsize for array in inputs])
        events = [cl.enqueue_nd_range_kernel(self._queue, b.kernel, b.global_size, b.local_size) for b in bounds]
        self._events.append(events[-1])
        return [(bound.launch, event) for bound, event in zip(bounds, events, strict=True)]

    def close(self) -> None:
        for buffer in self._buffers:
            buffer.release()
        self._buffers = []

    def _fit(self, rows: int, item_sizes: list[int]) -> list[_Bound]:
        for number, schedule in enumerate(self._plan.schedules):
            if rows <= schedule.limit:
                if self._fitted[number] != (rows, item_sizes):
                    for bound in self._schedules[number]:
                        bound.fit(rows, item_sizes)
                    self._fitted[number] = rows, item_sizes
                return self._schedules[number]
        raise ValueError(f"{rows} positions are more than the max_batch of {self._plan.schedules[-1].limit}")
