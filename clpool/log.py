"""Where the library's events go."""

import logging
from typing import Any


def log() -> Any:
    """The host's structlog if it has configured one. Otherwise the standard logger "clpool", which shows warnings on
    standard error: structlog's own default would write everything to standard output.
    """
    import structlog  # slow to import, and first needed while the device processes start

    if structlog.is_configured():
        return structlog.get_logger("clpool")
    return structlog.wrap_logger(
        logging.getLogger("clpool"),
        wrapper_class=structlog.stdlib.BoundLogger,
        processors=[
            structlog.stdlib.filter_by_level,
            structlog.processors.format_exc_info,
            structlog.processors.KeyValueRenderer(key_order=["event"]),
        ],
    )
