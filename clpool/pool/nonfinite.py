"""Decides who is to blame for a NaN or an infinity in a result, by asking the reference. It is rare, so it is plain."""

from typing import TYPE_CHECKING

import numpy as np
import trio

from clpool.errors import DeviceError, RequestError
from clpool.log import log
from clpool.network.arrays import all_finite
from clpool.network.graph import Array
from clpool.pool.instance import ModelInstance
from clpool.pool.request import Request
from clpool.pool.scheduler import Piece
from clpool.pool.supervisor import Supervisor

if TYPE_CHECKING:
    from clpool.pool.dispatcher import Dispatcher

_MAX_REFERENCE_ROWS = 4
_FREE_GLITCHES = 3
_ROWS_PER_GLITCH = 100_000  # a device that errs more often than this, after the free ones, is unhealthy
_MAX_RETRIES = 3


def _batched_results(request: Request) -> dict[str, Array]:
    assert request.results is not None
    return {name: array[None] if request.single else array for name, array in request.results.items()}


def bad_rows(request: Request, first: int, rows: int) -> list[int]:
    """Which of these rows of the request's results are not finite."""
    results = _batched_results(request).values()
    finite = np.all([np.isfinite(array[first : first + rows]).reshape(rows, -1).all(1) for array in results], axis=0)
    return [first + int(row) for row in np.flatnonzero(~finite)]


class Inquest:
    """If the reference is not finite either, the request fails. If it is, it answers a rare few rows itself; for
    more, the device drops to fp32 or is replaced, and the rows run again.
    """

    def __init__(self, dispatcher: "Dispatcher", nursery: trio.Nursery) -> None:
        self._dispatcher = dispatcher
        self._nursery = nursery
        self._one_at_a_time = trio.Lock()
        self._thread = trio.CapacityLimiter(1)

    def open(self, device: Supervisor, instance: ModelInstance, piece: Piece, bad: list[int]) -> None:
        self._nursery.start_soon(self._hold, device, instance, piece, bad)

    @trio.lowlevel.enable_ki_protection
    async def _hold(self, device: Supervisor, instance: ModelInstance, piece: Piece, bad: list[int]) -> None:
        dispatcher, request = self._dispatcher, piece[4]
        async with self._one_at_a_time:
            if not request.ended and not instance.unhealthy:
                if await self._settle(device, instance, piece, bad):
                    return
                device.mark_unhealthy(instance, "it gave NaN or infinite values where the reference does not")
                request.retries += 1
        if request.retries > _MAX_RETRIES:
            dispatcher.end(request, DeviceError("the devices keep giving NaN or infinite values for the request"))
        else:
            dispatcher.history.retried += 1
            dispatcher.scheduler.requeue(piece)
            dispatcher.wake()

    async def _settle(self, device: Supervisor, instance: ModelInstance, piece: Piece, bad: list[int]) -> bool:
        """Whether the reference has answered the piece or failed its request."""
        dispatcher = self._dispatcher
        _, _, _, rows, request = piece
        network, asked = instance.model.network, bad[:_MAX_REFERENCE_ROWS]
        inputs = {name: array[asked] for name, array in zip(network.inputs, request.inputs(), strict=True)}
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
        log().warning("non_finite_result", device=str(device.info), network=request.lane.name, rows=len(bad))
        for name, array in results.items():
            array[asked] = expected[name]
        dispatcher.answer(request, rows, dispatcher.clock())
        dispatcher.wake()
        return True
