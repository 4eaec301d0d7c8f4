"""Runs a failing command in the test's own process, which saves most of a second."""

import contextlib
import io
import logging
import sys
import warnings
from unittest import mock

import pytest

from clpool.cli.app import execute


def error_of(*arguments, status=1):
    """Its standard error."""
    with (
        mock.patch.object(sys, "argv", ["clpool", *map(str, arguments)]),
        contextlib.redirect_stderr(io.StringIO()) as errors,
        warnings.catch_warnings(),  # the command replaces warnings.showwarning
        mock.patch.object(logging.getLogger("clpool"), "filters", []),  # `bench` adds one
        pytest.raises(SystemExit) as ended,
    ):
        sys.exit(execute())
    assert ended.value.code == status, errors.getvalue()
    return errors.getvalue()
