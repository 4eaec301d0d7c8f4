"""Lays a plan's weights out over as many buffers as the device's largest allocation makes necessary."""

from dataclasses import dataclass, field

from clpool.compiler.ops import round_up
from clpool.compiler.plan import WEIGHT_ALIGNMENT, Launch, Plan
from clpool.errors import DeviceError
from clpool.network.graph import Array


@dataclass
class WeightBuffer:
    size: int = 0
    arrays: list[tuple[int, Array]] = field(default_factory=list)
    """Each with its offset in bytes."""


class WeightLayout:
    """A launch reads all of its constants from one buffer, so a constant that launches share may be held twice."""

    def __init__(self, plan: Plan, most_bytes: int) -> None:
        self._moved: dict[tuple[tuple[int, ...], ...], tuple[int, tuple[int, ...]]] = {}
        if plan.weight_bytes <= most_bytes:
            self.buffers = [WeightBuffer(plan.weight_bytes, list(plan.weights))]
            return
        self.buffers = [WeightBuffer()]
        arrays = dict(plan.weights)
        for launch in (launch for schedule in plan.schedules for launch in schedule.launches):
            if launch.constants and _key(launch) not in self._moved:
                self._add(launch, arrays, most_bytes)

    def place(self, launch: Launch) -> tuple[int, tuple[int, ...]]:
        """The launch's buffer, and its bases there."""
        return self._moved.get(_key(launch), (0, launch.bases))

    def _add(self, launch: Launch, arrays: dict[int, Array], most_bytes: int) -> None:
        # The kernel finds each constant at a fixed distance from the base before it, so those move together.
        starts = [base * WEIGHT_ALIGNMENT for base in launch.bases]
        runs: dict[int, list[int]] = {start: [] for start in starts}
        for offset in launch.constants:
            runs[max(start for start in starts if start <= offset)].append(offset)
        sizes = {
            start: round_up(max((at + arrays[at].nbytes for at in run), default=start) - start, WEIGHT_ALIGNMENT)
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
            buffer.arrays += [(buffer.size + at - start, arrays[at]) for at in run]
            buffer.size += sizes[start]
        self._moved[_key(launch)] = len(self.buffers) - 1, tuple(moved[start] for start in starts)


def _key(launch: Launch) -> tuple[tuple[int, ...], ...]:
    return launch.bases, launch.constants
