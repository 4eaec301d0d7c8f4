import signal

import pytest
import structlog

# A shell starts a background job with Ctrl-C ignored, and the commands that the tests interrupt would inherit that.
if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def _unconfigured_structlog():
    """Even `capture_logs` leaves it configured, and the events of later tests would then go to standard output."""
    yield
    structlog.reset_defaults()
