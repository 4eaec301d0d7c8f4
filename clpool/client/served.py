"""What a client knows of a served network."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any

from clpool.api.request import Destination
from clpool.api.signature import Signature
from clpool.errors import RequestError
from clpool.network.graph import TensorSpec
from clpool.protocol import infer
from clpool.protocol.frames import Layout
from clpool.protocol.infer import Head, Parameters

_MAX_REMEMBERED = 1024
_MAX_REMEMBERED_BYTES = 64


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


class Served(Destination, Signature):
    def __init__(self, layout: Layout) -> None:
        Destination.__init__(self)
        Signature.__init__(self, layout.inputs, layout.outputs)
        self.layout = layout
        self.lost: Layout | None = None
        """What was served in its place until the server restarted, if the restart has undone a swap."""
        self._heads: dict[tuple[int, bytes, Parameters], Head] = {}

    def describe(self) -> ServedNetwork:
        layout = self.layout
        return ServedNetwork(dict(layout.inputs), dict(layout.outputs), layout.description, dict(layout.metadata))

    def succeed(self, before: "Served") -> None:
        """A restarted server reads its files again, and so loses what clients had sent to it."""
        old, new = before.lost or before.layout, self.layout
        if new.version == 1 and old.version > 1 and old.digest not in ("", new.digest):
            self.lost = old

    def loss(self) -> RequestError:
        assert self.lost is not None
        return RequestError(
            f"the server has restarted, and {self.layout.name!r} no longer has the weights of version"
            f" {self.lost.version} of {self.lost.name!r}; swap them in again, or open a new client"
        )

    def head(self, rows: int, header: bytes, parameters: Parameters) -> Head:
        if (head := self._heads.get((rows, header, parameters))) is None:
            head = infer.make_head(self.layout, rows, header, parameters)
            if len(self._heads) >= _MAX_REMEMBERED:
                self._heads.clear()
            if len(parameters.options) <= _MAX_REMEMBERED_BYTES:
                self._heads[rows, header, parameters] = head
        return head
