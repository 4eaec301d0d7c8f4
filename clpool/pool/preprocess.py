"""Serves the requests that need a symmetry or the cache. It reads their rows, and makes requests of its own for them.

A large one is taken a piece at a time, since hashing or turning all of it at once would hold up every other caller.
"""

import functools
from collections.abc import Callable

import numpy as np

from clpool.api.record import Outcome
from clpool.api.result import Result, cancellation, counting_from, failure
from clpool.api.signature import as_bytes
from clpool.errors import DeviceError, Error, RequestError
from clpool.network.graph import Array
from clpool.pool.batches import Chunk
from clpool.pool.cache import Cache, position_keys
from clpool.pool.gateway import Gateway
from clpool.pool.lifecycle import Lifecycle
from clpool.pool.model import Model
from clpool.pool.request import Request
from clpool.pool.symmetry import SymmetryTransform

_PIECES_IN_FLIGHT = 2


class Preprocessor:
    def __init__(self, lifecycle: Lifecycle, gateway: Gateway, cache: Cache | None, rng: np.random.Generator) -> None:
        self.lifecycle = lifecycle
        self.gateway = gateway
        self.cache = cache
        self.rng = rng

    def __call__(self, request: Request[Model]) -> None:
        _Job(self, request).start_pieces()


class _Job:
    """One request. It takes no room itself."""

    def __init__(self, owner: Preprocessor, request: Request[Model]) -> None:
        self._owner = owner
        self._request = request
        record = request.record
        copies = record.rows // record.region.rows
        self._step = max(1, int(min(request.model.target.chunk / copies, request.rows)))
        self._next = 0
        self._running: dict[int, Callable[[], object]] = {}
        """By its first row, what cancels each piece."""
        request.on_failure = self._stop

    def start_pieces(self) -> None:
        request = self._request
        for _ in range(_PIECES_IN_FLIGHT - len(self._running)):
            if self._next < request.rows and not request.ended:
                first, self._next = self._next, self._next + self._step
                self._start(first, min(self._step, request.rows - first))

    async def _start_pieces_later(self) -> None:
        self.start_pieces()

    def _start(self, first: int, rows: int) -> None:
        try:
            self._evaluate(first, rows)
        except Exception as error:
            self._ended(first, rows, None, failure(error, rows))

    def _evaluate(self, first: int, rows: int) -> None:
        owner, request, record = self._owner, self._request, self._request.record
        model, run, transform = request.model, request.run(first, rows), None
        inputs = [run.read(field) for field in record.region.inputs]  # a client can rewrite the originals at any time
        if not request.arena.trusted:
            model.check_values(inputs)
        own = np.arange(first, first + rows) % record.region.rows  # each row's place in its region
        if record.symmetry is not None:
            symmetry = record.symmetry if isinstance(record.symmetry, str) else record.symmetry[own]
            transform = SymmetryTransform(model.network, symmetry, rows, owner.rng)
            inputs = transform.apply(inputs)
        piece = record.with_rows(len(inputs[0]))
        piece.callers = min(request.callers, rows)
        ended = functools.partial(self._ended, first, rows, transform)
        if owner.cache is None or not record.cached:
            piece.timeout = request.deadline - owner.lifecycle.clock()
            address = owner.gateway.submit(piece, as_bytes(inputs), ended)
            self._running[first] = lambda: owner.gateway.cancel(address, cancellation())
            return
        names = None if record.keys is None else [record.keys[row] for row in own]
        lookup = owner.cache.look_up(piece, inputs, position_keys(piece, inputs, names, transform), ended)
        self._running[first] = functools.partial(owner.cache.leave, lookup)
        lookup.answer_if_whole()

    def _ended(self, first: int, rows: int, transform: SymmetryTransform | None, outcome: Outcome) -> None:
        request, lifecycle = self._request, self._owner.lifecycle
        self._running.pop(first, None)
        if request.ended:
            return
        if isinstance(outcome, Result):
            try:
                self._write(first, rows, outcome if transform is None else transform.invert(outcome))
            except Exception as error:
                outcome = failure(error, rows)
        if isinstance(outcome, Error):
            self._failed(first, rows, outcome)
        else:
            lifecycle.complete(request.model, [Chunk(request, first, rows, 0)])
        if request.ended:
            request.on_failure = None
        elif self._next < request.rows:
            lifecycle.nursery.start_soon(self._start_pieces_later)
            lifecycle.poller.interrupt()

    def _write(self, first: int, rows: int, outputs: dict[str, Array]) -> None:
        run = self._request.run(first, rows)
        for name, data in zip(outputs, as_bytes(outputs.values()), strict=True):
            run.scatter(run.region.outputs[name], data, 0)

    def _failed(self, first: int, rows: int, error: Error) -> None:
        request, lifecycle = self._request, self._owner.lifecycle
        if len(request.addresses) == 1 or not isinstance(error, RequestError | DeviceError):
            lifecycle.end(request, counting_from(first, error))
        elif rows > 1:  # the fault may lie with any one of its callers
            for row in range(first, first + rows):
                if not request.ended:
                    self._start(row, 1)
        else:
            lifecycle.fail(request.caller, request.addresses[first], error)
            if not request.ended:
                lifecycle.complete(request.model, [Chunk(request, first, 1, 0)])

    def _stop(self) -> None:
        while self._running:
            self._running.popitem()[1]()
