"""Where the library's events go."""

import contextlib
import contextvars
import logging
import sys
import threading
from collections.abc import Callable
from typing import Any

_HANDLER_SECONDS = 1.0

in_background = contextvars.ContextVar("in_background", default=False)
"""True for a pool or a client that runs on a thread of its own, and so for its tasks and their worker threads."""


class _Guarded:
    """A host's structlog raises when its file is closed or its disk is full. That must not end a pool."""

    def __init__(self, logger: Any) -> None:
        self._logger = logger

    def __getattr__(self, level: str) -> Callable[..., None]:
        method = getattr(self._logger, level)

        def emit(event: str, **fields: object) -> None:
            with contextlib.suppress(Exception):
                method(event, **fields)

        return emit


class _Detached:
    """Runs each event's handlers on a new thread, and waits for them only for a while.

    A handler may call the pool. Or its lock may be held by a thread that is calling the pool, from that very handler
    or from a signal handler. The pool must go on answering, or neither would ever return.
    """

    def __getattr__(self, level: str) -> Callable[..., None]:
        def emit(event: str, **fields: object) -> None:
            method = level
            if level == "exception":
                method, fields["exc_info"] = "error", sys.exception()

            def handle() -> None:
                getattr(_Guarded(_logger()), method)(event, **fields)

            try:
                (thread := threading.Thread(target=handle, name="clpool-log", daemon=True)).start()
            except RuntimeError:  # the system has no thread to spare
                handle()
            else:
                thread.join(_HANDLER_SECONDS)

        return emit


def log() -> Any:
    return _Detached() if in_background.get() else _logger()


def _logger() -> Any:
    """The host's structlog if it has configured one. Otherwise the standard logger "clpool", which shows warnings on
    standard error: structlog's own default would write everything to standard output.
    """
    import structlog  # slow to import, and first needed while the device processes start

    if structlog.is_configured():
        return _Guarded(structlog.get_logger("clpool"))
    return structlog.wrap_logger(
        logging.getLogger("clpool"),
        wrapper_class=structlog.stdlib.BoundLogger,
        processors=[
            structlog.stdlib.filter_by_level,
            structlog.processors.format_exc_info,
            structlog.processors.KeyValueRenderer(key_order=["event"]),
        ],
    )
