"""What a client knows of a served network."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any

from clpool.api.record import Record
from clpool.api.signature import Signature
from clpool.errors import RequestError
from clpool.network.graph import TensorSpec
from clpool.protocol import payloads
from clpool.protocol.frames import Layout
from clpool.protocol.payloads import Parameters

_LEAST_TIMEOUT = 1e-3


@dataclass(frozen=True)
class ServedNetwork:
    """A Network without its weights."""

    inputs: Mapping[str, TensorSpec]
    outputs: Mapping[str, TensorSpec]
    description: str
    _metadata: dict[str, Any] = field(default_factory=dict, repr=False, compare=False)

    @property
    def metadata(self) -> Mapping[str, Any]:
        return MappingProxyType(self._metadata)


class RemoteModel(Signature):
    def __init__(self, layout: Layout) -> None:
        super().__init__(layout.inputs, layout.outputs)
        self.layout = layout
        self.lost: Layout | None = None
        """What was served in its place until the server restarted, if the restart has undone a swap."""

    def describe(self) -> ServedNetwork:
        layout = self.layout
        return ServedNetwork(dict(layout.inputs), dict(layout.outputs), layout.description, dict(layout.metadata))

    def succeed(self, before: "RemoteModel") -> None:
        """A restarted server reads its files again, and so loses what clients had sent to it."""
        old, new = before.lost or before.layout, self.layout
        if new.version == 1 and old.version > 1 and old.digest != new.digest:
            self.lost = old

    def loss(self) -> RequestError:
        assert self.lost is not None
        return RequestError(
            f"the server has restarted, and {self.layout.name!r} no longer has the weights of version"
            f" {self.lost.version} of {self.lost.name!r}; swap them in again, or open a new client"
        )


class WireRecord(Record):
    parameters = Parameters()
    _encoded = b""

    def encode(self, timeout: float) -> bytes:
        """With the seconds that the request has left, or 0 for no limit."""
        if timeout:  # rounded up by at most 3%, so that requests with about as long left have the same record
            fraction, exponent = math.frexp(max(timeout, _LEAST_TIMEOUT))
            timeout = math.ldexp(math.ceil(64 * fraction) / 64, exponent)
        if not self._encoded or timeout != self.parameters.timeout:
            self.parameters = self.parameters._replace(timeout=timeout)
            region = self.region
            self._encoded = payloads.encode_record(self.model.layout, region.rows, region.header, self.parameters)
        return self._encoded
