"""A server's log. A thread writes it, so that a reader that has gone or stopped costs log lines and nothing else."""

import contextlib
import functools
import logging
import os
import queue
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

import structlog

from clpool.serve.settings import ServerSettings

T = TypeVar("T")

_MAX_QUEUED = 1000
_FLUSH_SECONDS = 2.0


class LogWriter(Generic[T]):
    """Entries that find the queue full, or for which `write` raises OSError, are dropped and counted."""

    def __init__(self, write: Callable[[T], object]) -> None:
        self._write = write
        self._queue: queue.SimpleQueue[T | threading.Event] = queue.SimpleQueue()
        self._dropped = 0
        threading.Thread(target=self._run, name="clpool-log", daemon=True).start()

    def put(self, entry: T) -> None:
        if self._queue.qsize() < _MAX_QUEUED:
            self._queue.put(entry)
        else:
            self._dropped += 1

    debug = info = warning = error = critical = put  # what structlog calls

    def flush(self) -> None:
        """Wait for the entries so far, but not for long."""
        self._queue.put(written := threading.Event())
        written.wait(_FLUSH_SECONDS)

    def _run(self) -> None:
        while True:
            if isinstance(entry := self._queue.get(), threading.Event):
                entry.set()
                continue
            try:
                self._write(entry)
            except OSError:
                self._dropped += 1
                continue
            if self._dropped and self._queue.empty():
                count, self._dropped = self._dropped, 0
                structlog.get_logger().warning("log_lines_dropped", count=count)


@contextlib.contextmanager
def log_to_standard_error(settings: ServerSettings) -> Iterator[None]:
    """Python's warnings go there too. Both renderers quote what they are given, so no name can forge a line."""
    # Where standard error was closed from the start, its descriptor may come to belong to a client.
    descriptor = sys.stderr.fileno() if sys.stderr else os.open(os.devnull, os.O_WRONLY)
    writer = LogWriter(functools.partial(_write_line, descriptor))
    renderer: structlog.typing.Processor = structlog.processors.JSONRenderer()
    if settings.log_format == "console":
        renderer = structlog.dev.ConsoleRenderer(
            colors=os.isatty(descriptor), repr_native_str=True, exception_formatter=structlog.dev.plain_traceback
        )
    structlog.configure(
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper("iso"),
            structlog.processors.format_exc_info,
            renderer,
        ],
        wrapper_class=structlog.make_filtering_bound_logger(logging.getLevelNamesMapping()[settings.log_level.upper()]),
        logger_factory=lambda *_: writer,
    )
    warnings.showwarning = lambda text, *_, **__: structlog.get_logger().warning("python_warning", text=str(text))
    try:
        yield
    finally:
        writer.flush()


def _write_line(descriptor: int, line: str) -> None:
    """Not through sys.stderr, whose lock a blocked thread would still hold when the interpreter exits."""
    data = f"{line}\n".encode(errors="backslashreplace")
    while data:
        data = data[os.write(descriptor, data) :]
