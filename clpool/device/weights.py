"""A plan's weights on a device, in as many buffers as the device's largest allocation makes necessary."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

import pyopencl as cl

from clpool.compiler.ops import round_up
from clpool.compiler.plan import WEIGHT_ALIGNMENT, Constant, Launch, Plan
from clpool.device.packing import pack_on_device, pack_on_host
from clpool.device.programs import Programs
from clpool.errors import DeviceError


@dataclass
class WeightBuffer:
    size: int = 0
    constants: list[Constant] = field(default_factory=list)


class WeightLayout:
    """A launch reads all of its constants from one buffer, so a constant that launches share may be held twice."""

    def __init__(self, plan: Plan, most_bytes: int) -> None:
        self._moved: dict[tuple[tuple[int, ...], ...], tuple[int, tuple[int, ...]]] = {}
        if plan.weight_bytes <= most_bytes:
            self.buffers = [WeightBuffer(plan.weight_bytes, list(plan.constants))]
            return
        self.buffers = [WeightBuffer()]
        constants = {constant.offset: constant for constant in plan.constants}
        for launch in (launch for schedule in plan.schedules for launch in schedule.launches):
            if launch.constants and _key(launch) not in self._moved:
                self._add(launch, constants, most_bytes)

    def place(self, launch: Launch) -> tuple[int, tuple[int, ...]]:
        """The launch's buffer, and its bases there."""
        return self._moved.get(_key(launch), (0, launch.bases))

    def _add(self, launch: Launch, constants: dict[int, Constant], most_bytes: int) -> None:
        # The kernel finds each constant at a fixed distance from the base before it, so those move together.
        starts = [base * WEIGHT_ALIGNMENT for base in launch.bases]
        runs: dict[int, list[int]] = {start: [] for start in starts}
        for offset in launch.constants:
            runs[max(start for start in starts if start <= offset)].append(offset)
        sizes = {
            start: round_up(max((at + constants[at].bytes for at in run), default=start) - start, WEIGHT_ALIGNMENT)
            for start, run in runs.items()
        }
        if (needed := sum(sizes.values())) > most_bytes:
            raise DeviceError(
                f"the weights of {launch.label} take {needed:,} bytes,"
                f" and the device allows {most_bytes:,} in one buffer"
            )
        if self.buffers[-1].size + needed > most_bytes:
            self.buffers.append(WeightBuffer())
        buffer, moved = self.buffers[-1], {}
        for start, run in runs.items():
            moved[start] = buffer.size // WEIGHT_ALIGNMENT
            buffer.constants += [replace(constants[at], offset=buffer.size + at - start) for at in run]
            buffer.size += sizes[start]
        self._moved[_key(launch)] = len(self.buffers) - 1, tuple(moved[start] for start in starts)


class DeviceWeights:
    """A thread fills the buffers, so that kernels can be bound to them meanwhile."""

    def __init__(self, context: cl.Context, programs: Programs, plan: Plan) -> None:
        self._layout = WeightLayout(plan, context.devices[0].max_mem_alloc_size)
        self.buffers = [cl.Buffer(context, cl.mem_flags.READ_WRITE, max(x.size, 1)) for x in self._layout.buffers]
        thread = ThreadPoolExecutor(1)
        self.filled = thread.submit(self._fill, cl.CommandQueue(context), programs, plan)
        thread.shutdown(wait=False)

    def place(self, launch: Launch) -> tuple[cl.Buffer, tuple[int, ...]]:
        number, bases = self._layout.place(launch)
        return self.buffers[number], bases

    def settle(self) -> None:
        """Wait for the thread. If it failed, free the buffers, which would last as long as its traceback."""
        if self.filled.exception():
            while self.buffers:
                self.buffers.pop().release()

    def _fill(self, queue: cl.CommandQueue, programs: Programs, plan: Plan) -> None:
        for buffer, contents in zip(self.buffers, self._layout.buffers, strict=True):
            if queue.device.type & cl.device_type.CPU:
                pack_on_host(queue, buffer, contents.constants, plan.tensors)
            else:
                pack_on_device(queue, buffer, contents.constants, plan.tensors, programs)


def _key(launch: Launch) -> tuple[tuple[int, ...], ...]:
    return launch.bases, launch.constants
