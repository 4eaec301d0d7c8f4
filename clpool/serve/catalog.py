"""The networks that a server offers: the tensors that each id stands for, and how much of each fills the pool."""

import math
from typing import Any, NamedTuple, cast

import trio

from clpool.api.options import RequestOptions
from clpool.api.result import cancellation
from clpool.errors import RequestError
from clpool.network.graph import Array
from clpool.pool.core import Core
from clpool.pool.costs import Costs
from clpool.pool.model import Model
from clpool.pool.request import Request
from clpool.protocol.frames import Layout

_EFFICIENT = 0.95  # of the rate of full batches
_LEAST_SECONDS = 0.02  # of work in the pool, however fast the network: refilling takes the host time too
_PACE_SECONDS = 0.25


class Pace(NamedTuple):
    depth: float
    """Rows in the pool that keep all its devices busy with efficient batches. More would only lengthen its queue."""
    piece: int
    """The most rows of a request that enter the pool at once."""
    row_seconds: float
    expires: float


class Catalog:
    def __init__(self, core: Core) -> None:
        self.layouts: dict[int, Layout] = {}
        """All that were ever offered: a pinned version, or a client that has not yet heard of a swap, may use one."""
        self.max_rows = core.settings.max_outstanding
        self.max_bytes = core.settings.max_outstanding_bytes
        self._core = core
        self._registry = core.registry
        self._dispatcher = core.dispatcher
        self._layouts: dict[Model, Layout] = {}
        self._paces: dict[Model, Pace] = {}

    def current(self) -> list[Layout]:
        """Call it after every change to the pool's networks."""
        self._layouts = {model: layout for model, layout in self._layouts.items() if model in self._dispatcher.models}
        self._paces.clear()
        return [self.layout(model) for model in self._registry.current.values()]

    def layout(self, model: Model) -> Layout:
        if (layout := self._layouts.get(model)) is None:
            network = model.network
            layout = self._layouts[model] = Layout(model.name, network.inputs, network.outputs, network.description)
            self.layouts[layout.id] = layout
        return layout

    def find(self, name: str | None, version: int | None = None) -> Model:
        return self._registry.find(name, version)

    def match(self, layout: Layout, version: int | None) -> Model:
        model = self._registry.find(layout.name, version)
        if self.layout(model).id != layout.id:
            raise RequestError(f"network {layout.name!r} now has other inputs or outputs than the request was made for")
        return model

    def hold(self, model: Model) -> None:
        """Keep a version loaded until `release`."""
        model.users += 1

    def release(self, model: Model) -> None:
        self._dispatcher.release(model)

    def enter(self, model: Model, inputs: dict[str, Array], options: dict[str, Any], wait: bool) -> Request:
        """As `submit`, but without a ticket, or a copy of inputs that are ours anyway. It never blocks."""
        if model.replaced or len(self._registry.current) > 1:
            options = {**options, "network": model.name, "version": model.version}
        given = next(iter(inputs.values())) if len(inputs) == 1 else inputs  # a bare array is checked sooner
        return self._core.enter(given, cast(RequestOptions, options), None, leaving=False, wait=wait)

    def cancel(self, request: Request) -> None:
        self._dispatcher.end(request, cancellation())

    @property
    def usable(self) -> bool:
        return self._dispatcher.refusal is None

    def pace(self, model: Model) -> Pace:
        pace = self._paces.get(model)
        if pace is None or pace.expires < self._dispatcher.clock():
            depth = rate = 0.0
            for station, costs in model.costs.items():
                enough = max(2 * _efficient_batch(costs), costs.rows_within(_LEAST_SECONDS))
                depth += min(enough, max(2, station.queues) * costs.max_batch)
                rate += costs.max_batch / costs.seconds(costs.max_batch)
            depth = max(2, depth)  # no device has the network while all are restarting
            fits = min(self.max_rows, self.max_bytes // model.widest_row)
            piece = max(1, math.ceil(min(depth, fits) / 2))
            pace = self._paces[model] = Pace(depth, piece, 1 / (rate or 1e3), trio.current_time() + _PACE_SECONDS)
        return pace


def _efficient_batch(costs: Costs) -> int:
    best, rows = costs.max_batch / costs.seconds(costs.max_batch), 1
    while rows < costs.max_batch and rows / costs.seconds(rows) < _EFFICIENT * best:
        rows *= 2
    return min(rows, costs.max_batch)
