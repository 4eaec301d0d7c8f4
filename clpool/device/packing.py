"""Fills a device buffer with a plan's constants.

A GPU is sent the plain weights, a chunk at a time, and packs them with kernels/pack.cl. A CPU's buffer is in
the host's memory anyway, and NumPy does the steps there in a fraction of the time that the kernel would take.
"""

import math
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from itertools import accumulate

import numpy as np
import pyopencl as cl

from clpool.compiler.function import kernel_text
from clpool.compiler.ops import HALF, round_up
from clpool.compiler.plan import WEIGHT_ALIGNMENT, Constant
from clpool.compiler.weights import Permute, Step, Transform, ZeroPad
from clpool.device.programs import Programs
from clpool.ipc import system
from clpool.network.arrays import in_memory_order
from clpool.network.graph import FLOAT, Array, Tensor, static_value

_MOST_THREADS = 4  # each holds a few copies of one layer's weights
_CHUNK_BYTES = 128 << 20
_CHUNKS_IN_MEMORY = 64  # a small card gets smaller ones
_LAUNCH_ITEMS = 1 << 19  # for each compute unit; the slowest GPUs do so many well within a display's time limit
_RECORD_WORDS = 9


def _threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(min(_MOST_THREADS, system.usable_cores()), "clpool-pack")


def pack_on_host(
    queue: cl.CommandQueue, buffer: cl.Buffer, constants: Sequence[Constant], tensors: Sequence[Tensor]
) -> None:
    def pack(constant: Constant) -> None:
        weights = constant.contents
        with np.errstate(all="ignore"):  # a weight too large for fp16 shows in the accuracy check
            array = np.ascontiguousarray(weights.pack(static_value(tensors[weights.source])), constant.dtype)
        cl.enqueue_copy(queue, buffer, array, dst_offset=constant.offset)

    with _threads() as threads:
        list(threads.map(pack, constants))


def pack_on_device(
    queue: cl.CommandQueue,
    buffer: cl.Buffer,
    constants: Sequence[Constant],
    tensors: Sequence[Tensor],
    programs: Programs,
) -> None:
    """It makes few launches, since on a GPU that is serving each waits for its turn behind whole batches."""
    by_source: dict[Tensor, list[Constant]] = defaultdict(list)
    for constant in constants:
        by_source[tensors[constant.contents.source]].append(constant)
    if not by_source:
        return
    context, device, sizes = queue.context, queue.device, list(map(_bytes, by_source))
    room = max(min(_CHUNK_BYTES, device.global_mem_size // _CHUNKS_IN_MEMORY, sum(sizes)), *sizes)
    most = _LAUNCH_ITEMS * device.max_compute_units
    kernel = cl.Kernel(programs[kernel_text("pack.cl")], "run")
    sources = cl.Buffer(context, cl.mem_flags.READ_ONLY, room)
    with _threads() as threads:
        for starts in _chunks(list(by_source), room):
            jobs, events = [], deque[cl.Event]()
            computed = {tensor: threads.submit(static_value, tensor) for tensor in starts if tensor.value is None}
            for tensor, start in starts.items():
                array, reorder = _contiguous(computed.pop(tensor).result() if tensor.value is None else tensor.value)
                events.append(cl.enqueue_copy(queue, sources, array, dst_offset=start, is_blocking=False))
                queue.flush()
                while events and events[0].command_execution_status == cl.command_execution_status.COMPLETE:
                    events.popleft()  # and with it the array
                jobs += [(constant, start, reorder) for constant in by_source[tensor]]
            words = np.array(_table(jobs), np.uint32)
            table = cl.Buffer(context, cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR, hostbuf=words)
            items = int(words[len(jobs)])
            for first in range(0, items, most):
                for place, argument in enumerate([np.uint32(first), table, sources, buffer]):
                    kernel.set_arg(place, argument)  # type: ignore[arg-type]
                size = round_up(min(most, items - first), 1024)  # from which any driver can make its groups
                events.append(cl.enqueue_nd_range_kernel(queue, kernel, (size,), None))
                queue.flush()
            cl.wait_for_events(list(events))


def _contiguous(values: Array) -> tuple[Array, Permute]:
    """Its elements as they lie in memory, and the step that puts them in its own order."""
    array, order = in_memory_order(values)
    return np.ascontiguousarray(array), Permute(array.shape, order)


def _bytes(tensor: Tensor) -> int:
    return round_up(tensor.size * tensor.dtype.itemsize, WEIGHT_ALIGNMENT)


def _chunks(tensors: Sequence[Tensor], room: int) -> Iterator[Mapping[Tensor, int]]:
    """As many at a time as there is room for, each with its offset."""
    starts, end = dict[Tensor, int](), 0
    for tensor in tensors:
        if end + _bytes(tensor) > room:
            yield starts
            starts, end = {}, 0
        starts[tensor], end = end, end + _bytes(tensor)
    yield starts


def _table(jobs: Sequence[tuple[Constant, int, Permute]]) -> list[int]:
    """Each job has its source's offset and first step. See kernels/pack.cl."""
    table = [len(jobs), *accumulate(constant.contents.size for constant, _, _ in jobs), *[0] * len(jobs)]
    for number, (constant, start, reorder) in enumerate(jobs):
        steps = reorder, *constant.contents.steps
        split = next((i for i, step in enumerate(steps) if isinstance(step, Transform)), -1)
        late, early = _axes(steps[split + 1 :]), _axes(steps[: max(split, 0)])
        taps, columns, matrix = 0, 0, []
        if isinstance(transform := steps[split], Transform):
            (taps, columns), matrix = (
                transform.shape,
                np.array(transform.matrix, FLOAT).view(np.uint32).ravel().tolist(),
            )
        table[1 + len(jobs) + number] = len(table)
        dtype, at = np.dtype(constant.dtype), len(table) + _RECORD_WORDS
        table += [start // WEIGHT_ALIGNMENT, constant.offset // WEIGHT_ALIGNMENT, dtype.itemsize, dtype == HALF]
        table += [at, taps, columns, at + len(late), at + len(late) + len(matrix), *late, *matrix, *early]
    return table


@lru_cache(256)  # a tower's layers are packed alike
def _axes(steps: tuple[Step, ...]) -> list[int]:
    words = []
    for step in reversed(steps):
        assert not isinstance(step, Transform)
        strides = [math.prod(step.shape[axis + 1 :]) for axis in range(len(step.shape))]
        if isinstance(step, ZeroPad):
            axes = list(zip(step.padded, step.shape, strides, strict=True))
        else:
            axes = [(step.shape[axis], step.shape[axis], strides[axis]) for axis in step.order]
        words += [*(word for axis in reversed(axes) if axis[0] > 1 for word in axis), 1, 0, 0]
    return [*words, 0]
