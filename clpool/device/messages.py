"""What a pool and its device processes say to each other.

On the control channel each command has one reply, in order, and a Mismatch or an Upgraded may come at any
time. A process that meets any other trouble prints it and exits. Each queue has a socket of its own, for fixed-size
notices answered in order.
"""

import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from clpool.device.backend import Backend
from clpool.device.discovery import DeviceInfo
from clpool.network.accuracy import Precision

Opener = Callable[[DeviceInfo], tuple[Backend, type[Exception]]]

RUN = struct.Struct("<IHHIf?")
"""Run a batch: the instance's key, the input slot, the output slot, the rows, how long to poll for the next, and
whether it is a short batch of a lone caller, so that no other is expected before it ends."""

DONE = struct.Struct("<d?i")
"""A batch has ended: its share of the device's time in seconds, False if an output has a NaN or an infinity that
cannot be a mask (see `arrays.suspect_rows`), and the row that was taken for an audit, or -1."""

BATCHES_PER_QUEUE = 2
"""One that runs, and one that waits in the socket, so that a queue never waits for the pool."""


@dataclass(frozen=True)
class Start:
    """Open a device. The reply is the number of queues."""

    device: DeviceInfo
    opener: Opener
    queues: int | Literal["auto"]
    audit_interval: float


@dataclass(frozen=True)
class Connect:
    """Comes with a socket for each queue. The reply is None."""


@dataclass(frozen=True)
class Load:
    """Comes with the packed network and an empty file for its slots. The reply is Ready or Refused."""

    key: int
    precision: Precision | Literal["auto"]
    max_batch: int | Literal["auto"]
    kernels: str
    skip: int = 0
    """How many of the best kernel variants to pass over, for a network that keeps taking the process down."""


@dataclass(frozen=True)
class Unload:
    """Sent only when none of its batches is in flight. The reply is None."""

    key: int


@dataclass(frozen=True)
class SelfTest:
    """Run again, on every queue, the samples that this network passed at load. The reply is SelfTested."""

    key: int


@dataclass(frozen=True)
class SelfTested:
    problem: str | None
    """What the device now gets wrong. With None it is sound, and a bad result was its input's doing."""


@dataclass(frozen=True)
class Ready:
    precision: Precision
    family: str
    max_batch: int
    timings: dict[int, float]
    """Seconds for a batch of so many rows, at a few sizes."""
    compromises: list[str]
    """Where the device gave less than was asked or hoped for, and why."""
    building: bool = False
    """Whether faster kernels are still being built. If so, an Upgraded follows, unless the key is unloaded first."""


@dataclass(frozen=True)
class Upgraded:
    """The background build has ended. If it failed, `ready` says why among its compromises."""

    key: int
    ready: Ready
    """With the same `max_batch` as before, and the timings of the kernels now in use."""


@dataclass(frozen=True)
class Refused:
    reason: str
    bad_network: bool
    """Whether any device would refuse it."""


@dataclass(frozen=True)
class Mismatch:
    """A served position differed from the reference."""

    key: int
    reason: str
    device_fault: bool = True
    """Whether the device then failed its self-test too. If not, the position is too hard for this precision."""
