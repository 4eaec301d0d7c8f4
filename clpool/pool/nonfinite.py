"""Decides who is to blame for a NaN or an infinity in a result, by asking the reference. It is rare, so it is plain."""

from collections.abc import Callable
from typing import Protocol

import numpy as np
import trio

from clpool.api.request import Request
from clpool.api.result import Result
from clpool.errors import DeviceError, Error, RequestError
from clpool.log import log
from clpool.network.arrays import all_finite
from clpool.network.graph import Array
from clpool.pool.batches import Chunk
from clpool.pool.history import History
from clpool.pool.instance import ModelInstance
from clpool.pool.model import Model
from clpool.pool.scheduler import Scheduler
from clpool.pool.supervisor import Supervisor

_MAX_REFERENCE_ROWS = 4
_FREE_GLITCHES = 3
_ROWS_PER_GLITCH = 100_000  # a device that errs more often than this, after the free ones, is unhealthy
_MAX_RETRIES = 3


class Owner(Protocol):
    scheduler: Scheduler
    history: History
    clock: Callable[[], float]

    def answer(self, model: Model, chunks: list[Chunk], now: float) -> int: ...
    def end(self, request: Request[Model], outcome: Result | Error) -> None: ...
    def wake(self) -> None: ...


def _batched_results(request: Request[Model]) -> dict[str, Array]:
    assert request.results is not None
    return {name: array[None] if request.single else array for name, array in request.results.items()}


def bad_rows(chunk: Chunk) -> list[int]:
    """Which rows of the request's results, among those of the chunk, are not finite."""
    request, first, rows = chunk.request, chunk.first, chunk.rows
    results = _batched_results(request).values()
    finite = np.all([np.isfinite(array[first : first + rows]).reshape(rows, -1).all(1) for array in results], axis=0)
    return [first + int(row) for row in np.flatnonzero(~finite)]


class NonFiniteHandler:
    """If the reference is not finite either, the request fails. If it is, it answers a rare few rows itself; for
    more, the device drops to fp32 or is replaced, and the rows run again.
    """

    def __init__(self, dispatcher: Owner, nursery: trio.Nursery) -> None:
        self._dispatcher = dispatcher
        self._nursery = nursery
        self._one_at_a_time = trio.Lock()
        self._thread = trio.CapacityLimiter(1)

    def open(self, device: Supervisor, instance: ModelInstance, chunk: Chunk, bad: list[int]) -> None:
        self._nursery.start_soon(self._hold, device, instance, chunk, bad)

    @trio.lowlevel.enable_ki_protection
    async def _hold(self, device: Supervisor, instance: ModelInstance, chunk: Chunk, bad: list[int]) -> None:
        dispatcher, request = self._dispatcher, chunk.request
        async with self._one_at_a_time:
            if not request.ended and not instance.unhealthy:
                if await self._settle(device, instance, chunk, bad):
                    return
                device.mark_unhealthy(instance, "it gave NaN or infinite values where the reference does not")
                request.retries += 1
        if request.retries > _MAX_RETRIES:
            dispatcher.end(request, DeviceError("the devices keep giving NaN or infinite values for the request"))
        else:
            dispatcher.history.retried += 1
            dispatcher.scheduler.requeue(chunk)
            dispatcher.wake()

    async def _settle(self, device: Supervisor, instance: ModelInstance, chunk: Chunk, bad: list[int]) -> bool:
        """Whether the reference has answered the chunk or failed its request."""
        dispatcher = self._dispatcher
        request = chunk.request
        network, asked = instance.model.network, bad[:_MAX_REFERENCE_ROWS]
        inputs = {
            name: array[asked]
            for name, array in zip(network.inputs, request.model.arrays(request.data, request.header), strict=True)
        }
        expected = await trio.to_thread.run_sync(
            network.reference, inputs, abandon_on_cancel=True, limiter=self._thread
        )
        if request.ended:
            return True
        results = _batched_results(request)
        for name in results:
            for row, values in zip(asked, expected[name], strict=True):
                if not all_finite(np.asarray(values)):
                    why = f"output {name!r}: the network gives NaN or infinite values for position {row}"
                    dispatcher.end(request, RequestError(why))
                    return True
        instance.glitches += 1
        if asked != bad or instance.glitches > _FREE_GLITCHES + instance.rows_served // _ROWS_PER_GLITCH:
            return False
        log().warning("non_finite_result", device=str(device.info), network=request.model.name, rows=len(bad))
        for name, array in results.items():
            array[asked] = expected[name]
        dispatcher.answer(request.model, [chunk], dispatcher.clock())
        dispatcher.wake()
        return True
