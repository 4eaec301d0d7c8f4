"""Evaluates a request as several smaller ones, where it is too large to send, hash or transform at once."""

from collections import deque
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import TypeVar

import numpy as np
import trio

from clpool.api.lifecycle import Lifecycle
from clpool.api.request import M, Request
from clpool.api.result import Result, cancellation, failure
from clpool.errors import RequestError

T = TypeVar("T")

_IN_FLIGHT = 2


def start_in_pieces(
    lifecycle: Lifecycle[M],
    whole: Request[M],
    step: int,
    start_piece: Callable[[Request[M], slice, T], object],
    context: AbstractAsyncContextManager[T],
) -> None:
    """`start_piece(piece, its rows of the whole, what context gave)` completes a piece's record and starts it.

    `whole` takes no room itself, and reads its inputs in place until it ends.
    """
    scope = trio.CancelScope()
    running: deque[tuple[int, Request[M], trio.Event]] = deque()

    def start(first: int, value: T) -> None:
        rows = min(step, whole.rows - first)
        sizes = [len(data) // whole.rows for data in whole.data]
        data = [data[first * size : (first + rows) * size] for data, size in zip(whole.data, sizes, strict=True)]
        piece = Request(whole.model, data, rows, whole.row_bytes, False, whole.header, lifecycle.clock())
        piece.priority, piece.deadline, piece.flow = whole.priority, whole.deadline, whole.flow
        ended = trio.Event()
        piece.on_end = lambda _: ended.set()
        start_piece(piece, slice(first, first + rows), value)
        running.append((first, piece, ended))

    async def collect(joined: Result) -> None:
        first, piece, ended = running[0]
        await ended.wait()
        running.popleft()
        if isinstance(outcome := piece.take_outcome(), Result):
            for name, array in outcome.items():
                if not first:  # all at once, so that a result too large for memory fails before it has used any
                    joined[name] = np.empty((whole.rows, *array.shape[1:]), array.dtype)
                joined[name][first : first + len(array)] = array
            joined.version = outcome.version
            return
        if first and type(outcome) is RequestError:
            raise RequestError(f"{outcome}, counting from position {first}")
        raise outcome

    async def run() -> None:
        joined = Result()
        with scope:
            try:
                async with context as value:
                    for first in range(0, whole.rows, step):
                        if len(running) == _IN_FLIGHT:
                            await collect(joined)
                        await trio.lowlevel.checkpoint_if_cancelled()
                        start(first, value)
                    while running:
                        await collect(joined)
                lifecycle.end(whole, joined)
            except Exception as error:
                lifecycle.end(whole, failure(error, whole.rows))

    def stop() -> None:
        scope.cancel()
        for _, piece, _ in running:
            lifecycle.end(piece, cancellation())

    whole.counted, whole.on_release = False, stop
    lifecycle.track(whole)
    lifecycle.nursery.start_soon(run)
