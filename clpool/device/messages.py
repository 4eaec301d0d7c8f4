"""What a pool and its device processes say to each other.

On the control channel each command has one reply, in order, and a Mismatch or an Upgraded may come at any
time. A process that meets any other trouble prints it and exits. Each queue has a socket of its own, for batches that
are answered in order, and one more socket carries lists of Attach and Detach.
"""

import marshal
import socket
import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from clpool.device.backend import Backend
from clpool.device.discovery import DeviceInfo
from clpool.network.accuracy import Precision

Opener = Callable[[DeviceInfo], tuple[Backend, type[Exception]]]

Runs = list[tuple[tuple[bytes, int, int, int], list[int]]]
"""Each has its regions' header and rows, the first row and how many to take from each, and their addresses."""

Work = tuple[int, int, float, bool, Runs]
"""Run a batch: the instance's key, the rows, how long to poll for the next, whether it is a short batch of a lone
caller, so that no other is expected before it ends, and its runs."""

_LENGTH = struct.Struct("<I")
_READ_BYTES = 1 << 16
_MARSHAL_VERSION = 2  # later ones look for repeated objects, which doubles the time


class Done(NamedTuple):
    """A batch has ended, and its results are in its callers' arenas."""

    seconds: float
    """Its share of the device's time."""
    audited: int
    """The row that was taken for an audit, or -1."""
    suspect: list[int]
    """The rows whose results cannot be trusted: see `arrays.suspect_rows`."""
    invalid: dict[int, str]
    """The rows that have a NaN in an input, with that input's name."""


def encode(message: tuple[Any, ...]) -> bytes:
    """A Work, or a Done as a plain tuple."""
    body = marshal.dumps(message, _MARSHAL_VERSION)
    return _LENGTH.pack(len(body)) + body


class MessageReader:
    """Takes what `encode` made from a socket."""

    def __init__(self) -> None:
        self._unread = b""

    def read(self, connection: socket.socket) -> list[Any]:
        """The messages that one read makes whole. Raises EOFError once the other end is gone."""
        if not (data := connection.recv(_READ_BYTES)):
            raise EOFError
        data, messages = self._unread + data, []
        while len(data) >= _LENGTH.size and len(data) >= (end := _LENGTH.size + _LENGTH.unpack_from(data)[0]):
            messages.append(marshal.loads(data[_LENGTH.size : end]))
            data = data[end:]
        self._unread = data
        return messages


@dataclass(frozen=True)
class Attach:
    """Map an arena. Except on Windows, it comes with its file."""

    number: int
    size: int
    name: str
    trusted: bool


@dataclass(frozen=True)
class Detach:
    number: int


BATCHES_PER_QUEUE = 2
"""One that runs, and one that waits in the socket, so that a queue never waits for the pool."""


@dataclass(frozen=True)
class Start:
    """Open a device. The reply is the number of queues, and of spare ones that many networks may bring into use."""

    device: DeviceInfo
    opener: Opener
    queues: int | Literal["auto"]
    audit_interval: float


@dataclass(frozen=True)
class Connect:
    """Comes with a socket for each queue, and then the one for arenas. The reply is None."""


@dataclass(frozen=True)
class Load:
    """Comes with the packed network. The reply is Ready or Refused."""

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
    queues: int = 1
    """In the reply to a Load: the network's batches may go to so many queues, from the first on."""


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


Cause = Literal["device", "kernels", "precision", "rounding"]
"""Why a served position was wrong.

device:    it fails its self-test, or has given two different answers for a position that rounding hardly affects.
kernels:   they always miscompute this position, though rounding hardly affects it.
precision: the position needs more digits or range than the kernels have, and the next precision up can do better.
rounding:  float32 does not determine the result, so the reference's answer is no more right than the device's.
"""


@dataclass(frozen=True)
class Mismatch:
    """A served position differed from the reference."""

    key: int
    reason: str
    cause: Cause
