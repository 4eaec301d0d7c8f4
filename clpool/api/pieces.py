"""Divides a request that is larger than a session's limits into smaller ones, and joins their results."""

import functools
from collections.abc import Callable
from typing import Any, Generic

import numpy as np

from clpool.api.options import RequestOptions, options_for
from clpool.api.record import Outcome, R, Submission
from clpool.api.result import Result, counting_from, failure
from clpool.api.signature import Form


class Pieces(Generic[R]):
    """Each has at most `step` positions. The whole takes no room itself, and is given to `end` with its outcome."""

    def __init__(
        self,
        whole: Submission[R],
        step: int,
        describe: Callable[[Any, Form, RequestOptions], R],
        end: Callable[[Submission[R], Outcome], object],
    ) -> None:
        self.version: int | None = None
        """Of the network, for them all. None leaves until it is known."""
        self._whole = whole
        self._step = step
        self._describe = describe
        self._end = end
        self._rows = self._left = whole.record.region.rows
        self._first = 0
        self._next: Submission[R] | None = None
        self._running: dict[int, Submission[R]] = {}
        self._result = Result()

    def peek(self) -> Submission[R] | None:
        """The next piece."""
        if self._next is None and self.version is not None:
            whole, first, rows = self._whole, self._first, min(self._step, self._rows - self._first)
            region = whole.record.region
            options = options_for(slice(first, first + rows), self._rows, whole.record.options)
            options["version"] = self.version
            record = self._describe(whole.record.model, Form(rows, False, region.header[: len(region.inputs)]), options)
            record.counted = first + rows == self._rows
            inputs = zip(whole.data or (), region.inputs, strict=True)
            data = [part[first * x.row_bytes : (first + rows) * x.row_bytes] for part, x in inputs]
            self._next = Submission(record, data)
            self._next.deadline, self._next.timeout = whole.deadline, whole.timeout
            self._next.on_end = functools.partial(self._collect, first, rows)
        return self._next

    def take(self) -> bool:
        """The next piece is about to be sent. Returns whether it is the last."""
        assert self._next is not None
        self._running[self._first], self._next = self._next, None
        self._first += self._step
        return self._first >= self._rows

    def abandon(self) -> list[Submission[R]]:
        """The whole has ended. Returns the pieces that have not."""
        running, self._running, self._result = self._running, {}, Result()
        return list(running.values())

    def _collect(self, first: int, rows: int, outcome: Outcome) -> None:
        if self._running.pop(first, None) is None:
            return
        if not isinstance(outcome, Result):
            self._end(self._whole, counting_from(first, outcome))
            return
        try:
            for name, array in outcome.items():
                if name not in self._result:  # all at once, so that a result too large fails before it uses any memory
                    self._result[name] = np.empty((self._rows, *array.shape[1:]), array.dtype)
                self._result[name][first : first + rows] = array
        except MemoryError as error:
            self._end(self._whole, failure(error, self._rows))
            return
        self._result.version = outcome.version
        self._left -= rows
        if not self._left:
            self._end(self._whole, self._result)
