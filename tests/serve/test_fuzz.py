"""The short form of scripts/fuzz_server.py."""

import sys

import pytest


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux, for shared memory and the cap on the server's memory")
def test_altered_requests_on_every_transport_harm_nobody_else():
    from tests.serve.fuzz import fuzz

    answers, _ = fuzz(range(12))
    assert answers > 0
