"""Runs a plan: a network's weights and its kernels for each queue, on buffers that a queue's networks share."""

import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cache
from itertools import pairwise
from typing import Any, cast

import numpy as np
import pyopencl as cl
from pyopencl import invoker

# The public `enqueue_copy` ends in these, after as much Python as the call itself takes.
from pyopencl._cl import (
    _enqueue_read_buffer,
    _enqueue_read_buffer_rect,
    _enqueue_write_buffer,
    _enqueue_write_buffer_rect,
)

from clpool.compiler.plan import Launch, Plan
from clpool.device.programs import Programs
from clpool.device.sharing import SharedBuffers
from clpool.device.weights import DeviceWeights
from clpool.errors import DeviceError
from clpool.network.graph import Array

Rows = Array | list[Array]
_Transfers = tuple[Callable[..., cl.Event], Callable[..., cl.Event]]

_WRITE: _Transfers = _enqueue_write_buffer, _enqueue_write_buffer_rect
_READ: _Transfers = _enqueue_read_buffer, _enqueue_read_buffer_rect
_CROWD = 3  # batches at once; two persistent kernels fit on a device side by side
_MAX_BUFFER = (1 << 31) - 1  # kernels index with 32-bit integers
_NO_MEMORY_AT_LAUNCH = (cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE, cl.status_code.OUT_OF_HOST_MEMORY)
# From a launch, OUT_OF_RESOURCES means too many registers or too much local memory, which no smaller batch cures.
_NO_MEMORY = (*_NO_MEMORY_AT_LAUNCH, cl.status_code.OUT_OF_RESOURCES, cl.status_code.INVALID_BUFFER_SIZE)

# For each kernel object, pyopencl compiles a Python caller and keeps its text for good, searching all the earlier ones
# for a free name. So every swap would be slower than the last. The function is private, and a release may drop it.
with suppress(AttributeError):
    invoker._generate_enqueue_and_set_args_module = cache(invoker._generate_enqueue_and_set_args_module)


class OutOfMemory(DeviceError):
    """The device cannot hold a network's buffers for this `max_batch`."""


class WorkGroupTooLarge(DeviceError):
    """A built kernel allows fewer work-items in a group than it was planned for."""

    def __init__(self, launch: Launch, allowed: int) -> None:
        super().__init__(f"{launch.label} needs {launch.threads} work-items in a group, and may have {allowed}")
        self.allowed = allowed


@contextmanager
def _setting_up(device: cl.Device, what: str, no_memory: Sequence[int] = _NO_MEMORY) -> Iterator[None]:
    try:
        yield
    except cl.Error as error:
        kind = OutOfMemory if error.code in no_memory else DeviceError
        raise kind(f"{device.name} could not set up {what}: {error}") from None


def check_memory(device: cl.Device, plan: Plan) -> None:
    """Drivers allocate lazily, and a CPU runtime would take the whole machine down before it failed."""
    largest, needed = max(plan.buffer_bytes), sum(plan.buffer_bytes) + plan.weight_bytes
    if largest > min(_MAX_BUFFER, device.max_mem_alloc_size) or 2 * needed > device.global_mem_size + plan.weight_bytes:
        raise OutOfMemory(
            f"batches of {plan.schedules[-1].limit} need {needed >> 20} MB, with one buffer of {largest >> 20} MB,"
            f" which is too much for {device.name}"
        )


def _check_limits(device: cl.Device, program: cl.Program, launch: Launch) -> None:
    # NVIDIA reports 256 work-items for every kernel, and less local memory than there is. It refuses at the build.
    if "cl_nv_device_attribute_query" in device.extensions:
        return
    kernel, info = cl.Kernel(program, "run"), cl.kernel_work_group_info
    if (allowed := kernel.get_work_group_info(info.WORK_GROUP_SIZE, device)) < launch.threads:
        raise WorkGroupTooLarge(launch, allowed)
    if (used := kernel.get_work_group_info(info.LOCAL_MEM_SIZE, device)) > device.local_mem_size:
        raise DeviceError(f"{launch.label} needs {used} bytes of local memory, and there are {device.local_mem_size}")


def _transfer(functions: _Transfers, queue: cl.CommandQueue, buffer: cl.Buffer, first: int, part: Array) -> cl.Event:
    """Between an array and a buffer's rows from `first` on. The array is contiguous, or a view of a StridedRun."""
    whole, rectangle = functions
    size = part.nbytes // len(part)
    if part.flags.c_contiguous:
        return whole(queue, buffer, part, first * size, None, False)
    origins, pitches = [(0, first, 0), (0, 0, 0)], [(size,), part.strides[:1]]
    return rectangle(queue, buffer, part.base, *origins, (size, len(part), 1), *pitches, None, False)


class DeviceQueue:
    """A command queue, and the activation buffers of the networks that run on it."""

    def __init__(self, context: cl.Context, running: set["DeviceQueue"], *, profiling: bool = False) -> None:
        self.running = running
        """Those of the device's queues that have a batch."""
        properties = cast(Any, cl.command_queue_properties.PROFILING_ENABLE if profiling else 0)
        self.commands = cl.CommandQueue(context, properties=properties)
        self.buffers = SharedBuffers[cl.Buffer]()


class Loaded:
    """A plan with its programs built and its weights on the device. `queues` are the device's, by their numbers.

    With `limits`, it has only the schedules for those. `weights` are those of an earlier one for the same plan.
    """

    transfers = True

    def __init__(
        self,
        context: cl.Context,
        programs: Programs,
        plan: Plan,
        queues: Callable[[int], DeviceQueue] | None = None,
        limits: Collection[int] | None = None,
        weights: DeviceWeights | None = None,
    ) -> None:
        schedules = tuple(schedule for schedule in plan.schedules if limits is None or schedule.limit in limits)
        self.context, self.plan = context, replace(plan, schedules=schedules)
        self._queues = queues
        self.launched = programs.launched
        self.family = plan.target
        self.queue_bytes = sum(plan.buffer_bytes)
        self.batch_limits = tuple(schedule.limit for schedule in plan.schedules)
        self.batch_sizes = [sizes for sizes in plan.batch_sizes() if limits is None or sizes[-1] in limits]
        self.rows_at_once = self.batch_limits[-1]
        (device,) = context.devices
        self.on_cpu = bool(device.type & cl.device_type.CPU)
        check_memory(device, plan)
        launches = {launch.source: launch for schedule in schedules for launch in schedule.launches}
        self.programs = {source: programs[source] for source in launches}
        with _setting_up(device, "a kernel", ()):
            for source, launch in launches.items():
                _check_limits(device, self.programs[source], launch)
        with _setting_up(device, "the weights"):
            self._setup = cl.CommandQueue(context)
            self.weights: DeviceWeights | None = weights or DeviceWeights(context, programs, plan)

    @property
    def is_warm(self) -> bool:
        return not self.on_cpu and self.programs.keys() <= self.launched.keys()

    def executor(self, queue: int | None = None, *, profiling: bool = False) -> "Executor":
        """It is made while the weights are still on their way, and returned once they have arrived."""
        (device,) = self.context.devices
        assert self.weights
        with ExitStack() as undo:
            with _setting_up(device, "a queue's buffers"):
                if queue is None or self._queues is None:
                    executor = Executor(self, DeviceQueue(self.context, set(), profiling=profiling))
                else:
                    executor = Executor(self, self._queues(queue))
            undo.callback(executor.close)
            with _setting_up(device, "the weights"):
                self.weights.filled.result()
            undo.pop_all()
        return executor

    def allocate(self, size: int) -> cl.Buffer:
        buffer = cl.Buffer(self.context, cl.mem_flags.READ_WRITE, size)
        self.touch([buffer])
        return buffer

    def touch(self, buffers: Sequence[cl.Buffer]) -> None:
        """Write zeros, since drivers allocate on first use.

        A CPU's memory comes a page at a time. On a GPU that is serving, a fill would wait behind whole batches.
        """
        queue, zero = self._setup, np.zeros(1, np.uint8)
        if self.on_cpu:
            events = [cl.enqueue_fill_buffer(queue, buffer, zero, 0, buffer.size) for buffer in buffers]
        else:
            events = [cl.enqueue_copy(queue, buffer, zero, is_blocking=False) for buffer in buffers]
        if events:
            cl.wait_for_events(events)

    def close(self) -> None:
        """The weights are freed with the last of those that share them."""
        if self.weights:
            self.weights.settle()
        self.weights = None


class _Bound:
    """A launch, with a kernel object whose arguments are set."""

    def __init__(self, launch: Launch, loaded: Loaded, buffers: Sequence[cl.Buffer]) -> None:
        self.launch = launch
        self.kernel = cl.Kernel(loaded.programs[launch.source], "run")
        self.local_size = (launch.threads,)
        self.global_size = (0,)
        self._crowded_sizes: dict[tuple[int, int], tuple[int]] = {}
        assert loaded.weights
        weights, bases = loaded.weights.place(launch)
        # Kept, since a kernel does not keep its arguments alive.
        self._arguments: list[cl.Buffer | int] = [weights, *bases, *(buffers[i] for i in launch.buffers)]
        self.counters = None
        if launch.counter_bytes:
            flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
            self.counters = cl.Buffer(loaded.context, flags, hostbuf=np.zeros(launch.counter_bytes, np.uint8))
            self._arguments.append(self.counters)
        for place, value in enumerate(self._arguments, 1):
            if isinstance(value, int):
                self.set_integer(place, value)
            else:
                self.kernel.set_arg(place, value)

    def set_integer(self, place: int, value: int) -> None:
        """`set_arg` takes a hundred times as long, since it finds a value's type by raising C++ exceptions."""
        self.kernel._set_arg_buf(place, value.to_bytes(4, sys.byteorder))  # type: ignore[attr-defined]

    def fit(self, rows: int, item_sizes: Sequence[int]) -> None:
        launch = self.launch
        self.set_integer(0, rows)
        for place, number in enumerate(launch.typed_inputs, 1 + len(self._arguments)):
            self.set_integer(place, item_sizes[number])
        self.global_size = (launch.groups(rows) * launch.threads,)

    def size_among(self, rows: int, batches: int) -> tuple[int]:
        """The global size for one of so many batches on the device."""
        if (size := self._crowded_sizes.get((rows, batches))) is None:
            size = self._crowded_sizes[rows, batches] = (self.launch.groups_among(rows, batches) * self.launch.threads,)
        return size


class Executor:
    """One network on one queue. It allocates and builds nothing after it is made.

    Of the executors on a queue, only one at a time may have a batch.
    """

    def __init__(self, loaded: Loaded, queue: DeviceQueue) -> None:
        (self._device,) = loaded.context.devices
        self._loaded, self._plan = loaded, loaded.plan
        self._device_queue, self._queue, self._shared = queue, queue.commands, queue.buffers
        with ExitStack() as undo:
            self._buffers = self._shared.take(self._plan.buffer_bytes, loaded.allocate)
            undo.callback(self._shared.give_back, self._buffers)
            self._schedules = [
                [_Bound(launch, loaded, self._buffers) for launch in schedule.launches]
                for schedule in self._plan.schedules
            ]
            loaded.touch([bound.counters for bounds in self._schedules for bound in bounds if bound.counters])
            undo.pop_all()
        self._fitted: list[tuple[int, list[int]] | None] = [None] * len(self._schedules)
        persistent = [all(launch.max_groups for launch in x.launches) for x in self._plan.schedules]
        self._may_widen = {number for number, pair in enumerate(pairwise(persistent)) if all(pair)}
        # A transfer's event blocks, with the GIL held, when it is dropped: each is kept until it has completed.
        # So is every launch's, since a queue may go on after a command has failed.
        self._events: list[cl.Event] = []
        self._launches: list[cl.Event] = []

    def warm_up(self) -> None:
        """Make the driver prepare every kernel that the device has not launched yet, for all executors."""
        queue, launched = self._queue, self._loaded.launched
        if not (new := self._first_launches()):
            return
        with _setting_up(self._device, "a kernel", _NO_MEMORY_AT_LAUNCH):
            events = []
            for bound, rows in new:
                bound.fit(rows, [1] * len(self._buffers))
                if bound.launch.skips_empty:
                    bound.set_integer(0, 0)
                events.append(cl.enqueue_nd_range_kernel(queue, bound.kernel, bound.global_size, bound.local_size))
                queue.flush()
            self._fitted = [None] * len(self._schedules)
            cl.wait_for_events(events)
        launched.update({bound.launch.source: bound.launch.groups(rows) for bound, rows in new})

    def _first_launches(self) -> list[tuple[_Bound, int]]:
        """For each program that needs one, a launch and its rows.

        On a CPU it is the widest. PoCL 4 and 5 abort if a kernel gets a wider grid than ever before while it is running
        on another queue.
        """
        launches = [
            (bound, schedule.limit if self._loaded.on_cpu else 1)
            for schedule, bounds in zip(self._plan.schedules, self._schedules, strict=True)
            for bound in bounds
        ]
        widest: dict[str, tuple[_Bound, int]] = {}
        groups = dict(self._loaded.launched)
        for bound, rows in launches:
            if (count := bound.launch.groups(rows)) > groups.get(source := bound.launch.source, 0):
                widest[source], groups[source] = (bound, rows), count
        return list(widest.values())

    def start(self, inputs: Sequence[Rows], outputs: Sequence[Rows | None]) -> None:
        """Enqueue one batch. The arrays are in C order, and must be left alone until `wait` has returned.

        Where the whole batch may go at once, a tensor may be a list of arrays, which have its rows in order.
        """
        most = self._loaded.rows_at_once
        try:
            if most == self._loaded.batch_limits[-1]:
                return self._enqueue(inputs, outputs, slow=False)
            for first in range(0, len(inputs[0]), most):
                part = slice(first, first + most)
                self._enqueue([x[part] for x in inputs], [None if y is None else y[part] for y in outputs], slow=True)
        except cl.Error as error:
            raise DeviceError(f"{self._device.name} refused a batch: {error}") from None

    def _enqueue(self, inputs: Sequence[Rows], outputs: Sequence[Rows | None], *, slow: bool) -> None:
        """On a `slow` device each launch is flushed, so that the system's watchdog times it alone."""
        queue, events, item_sizes = self._queue, self._events, []
        for buffer, tensor in zip(self._buffers, inputs, strict=False):
            rows = 0
            for part in tensor if isinstance(tensor, list) else [tensor]:
                events.append(_transfer(_WRITE, queue, buffer, rows, part))
                rows += len(part)
            item_sizes.append(part.itemsize)
        (running := self._device_queue.running).add(self._device_queue)
        first_launch, batches = len(events), len(running)
        for bound in self._fit(rows, item_sizes, batches):
            size = (
                bound.size_among(rows, batches) if batches >= _CROWD and bound.launch.max_groups else bound.global_size
            )
            events.append(cl.enqueue_nd_range_kernel(queue, bound.kernel, size, bound.local_size))
            if slow:
                queue.flush()
        launches = events[first_launch:]
        for buffer, target in zip(self._buffers[len(inputs) :], outputs, strict=False):
            rows = 0
            for part in target if isinstance(target, list) else [] if target is None else [target]:
                events.append(_transfer(_READ, queue, buffer, rows, part))
                rows += len(part)
        queue.flush()
        self._launches = launches  # the last batch's are released now, while the device works, and not in `wait`

    def done(self) -> bool:
        return not self._events or self._events[-1].command_execution_status <= cl.command_execution_status.COMPLETE

    def wait(self) -> None:
        self._device_queue.running.discard(self._device_queue)
        try:
            if self._events:
                cl.wait_for_events(self._events)  # which fails if any of them did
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
        self._shared.give_back(self._buffers)
        self._buffers, self._schedules, self._launches = [], [], []

    def _fit(self, rows: int, item_sizes: list[int], running: int = 1) -> list[_Bound]:
        """`running` counts the device's batches, with this one.

        A persistent kernel's tiles are small enough for two of its batches to fill the device. Among more batches,
        a later schedule's larger tiles fill it too, and read the weights less often.
        """
        together = rows * (running // 2)
        for number, schedule in enumerate(self._plan.schedules):
            if rows <= schedule.limit and (together <= schedule.limit or number not in self._may_widen):
                if self._fitted[number] != (rows, item_sizes):
                    for bound in self._schedules[number]:
                        bound.fit(rows, item_sizes)
                    self._fitted[number] = rows, item_sizes
                return self._schedules[number]
        raise ValueError(f"{rows} positions are more than the max_batch of {self._plan.schedules[-1].limit}")
