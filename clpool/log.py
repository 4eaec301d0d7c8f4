"""Where the library's events go."""

import contextlib
import logging
from collections.abc import Callable
from typing import Any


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


def log() -> Any:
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
