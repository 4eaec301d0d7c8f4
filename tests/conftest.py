import os
import re
import signal
import sys

import pytest
import structlog

SYSTEMS = {"linux": sys.platform == "linux", "posix": os.name == "posix", "windows": sys.platform == "win32"}
# The optional data are the trained networks, and the earlier releases in git's history.
ALLOWED_SKIP = re.compile(r"\bGPU\b|\$CLPOOL_TEST_(DATA|B10C384)\b|needs a git checkout")

# A shell starts a background job with Ctrl-C ignored, and the commands that the tests interrupt would inherit that.
if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def _unconfigured_structlog():
    """Even `capture_logs` leaves it configured, and the events of later tests would then go to standard output."""
    yield
    structlog.reset_defaults()


def pytest_collection_modifyitems(config, items):
    """A test for another system is left out, and not skipped, so that a skip always means that something is missing."""
    others = {system for system, is_this in SYSTEMS.items() if not is_this}
    left_out = dict.fromkeys(item for item in items if others & {mark.name for mark in item.iter_markers()})
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


def refuse_skip(report):
    """CI installs all that the tests need, so there a skip would hide a broken runtime, compiler or import."""
    if report.skipped and os.environ.get("CLPOOL_TEST_STRICT_SKIPS"):
        reason = report.longrepr[-1]
        if not ALLOWED_SKIP.search(reason):
            report.outcome, report.longrepr = (
                "failed",
                f"{reason}\nIn CI, a test may skip only for a GPU or data.",
            )
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return refuse_skip((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return refuse_skip((yield))
