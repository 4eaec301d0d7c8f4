"""One version of one named network in a pool, and its copy on each device."""

import contextlib
import itertools
import os
from dataclasses import dataclass
from typing import BinaryIO

from clpool.api.signature import Signature
from clpool.device.messages import Ready
from clpool.errors import Error
from clpool.ipc import system
from clpool.ipc.subprocess import unpack
from clpool.log import log
from clpool.network.masks import maskable_outputs
from clpool.network.network import Network
from clpool.pool.batches import ModelQueue
from clpool.pool.costs import Costs
from clpool.pool.precision import PrecisionPolicy
from clpool.pool.request import Flow

_LEAST_SHARED_BYTES = 1 << 20
_serials = itertools.count()


class Model(ModelQueue, Signature):
    """Its `version` is 0 until it has been loaded and checked, and begins to serve."""

    def __init__(self, name: str, network: Network, packed: BinaryIO, precision: PrecisionPolicy) -> None:
        ModelQueue.__init__(self)
        Signature.__init__(self, network.inputs, network.outputs)
        self.name = name
        self.network = network
        self.packed = packed
        """The host copy, from which a new device process loads it."""
        self.shares_weights = os.fstat(packed.fileno()).st_size >= _LEAST_SHARED_BYTES
        """Whether this process too reads them from there. A small network is not worth a mapping."""
        self.precision = precision
        self.maskable = maskable_outputs(network._graph)
        """The outputs in which an infinity may be meant."""
        self.kind = name, network._graph.flops
        """The same for versions that differ only in their weights."""
        self.serial = next(_serials)
        self.version = 0
        self.digest = ""
        """Of what it computes. It is there once it serves."""
        self.replaced = False
        """Whether a newer version has taken its place, or it has been removed."""
        self.users = 0
        """Requests and pins. A replaced version is unloaded when it has none."""
        self.warnings: set[str] = set()
        """Those that have been logged. A new version shares the set with the one that it replaces."""
        self.refusals: dict[object, Error] = {}
        """The devices that cannot run it, and why."""
        self.optional: set[object] = set()
        """The devices that it began to serve without. They may yet refuse it, and stay in service."""

    def share_weights(self) -> None:
        """Have the caller's Network read its weights from the packed copy, so that the host holds them once."""
        if self.shares_weights:
            with contextlib.suppress(OSError):  # there may be no room for another mapping
                self.network._graph = unpack(self.packed.fileno())._graph
                system.trim_heap()

    def warn_once(self, event: str, reason: str, **fields: object) -> None:
        """Log a warning, unless this network's name has had one with that reason."""
        if reason not in self.warnings:
            self.warnings.add(reason)
            log().warning(event, network=self.name, reason=reason, **fields)


@dataclass(eq=False)
class InstanceHandle:
    """A model that one device has loaded. `key` is how that device's process knows it."""

    key: int
    model: Model
    ready: Ready
    costs: Costs
    queues: int
    batches: int = 0
    """Those in flight."""
    unhealthy: bool = False
    """Whether its results can no longer be trusted."""
    demoted: bool = False
    """Whether it was loaded during a spell in fp32."""
    audited_flow: Flow | None = None
    """The connection whose position the device last took for an audit."""
