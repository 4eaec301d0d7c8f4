"""Whatever is done to a file, `load` gives a network that runs or a NetworkError, within caps on memory and time.

scripts/fuzz_readers.py is the long form.
"""

import sys
from functools import partial

import pytest

from tests.formats.fuzzing import KINDS, alter_bytes, capped_reader, fuzz
from tests.shared import network_path

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the caps need Linux")


@pytest.fixture(scope="module")
def read():
    with capped_reader() as reader:
        yield reader


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.long
def test_altered_files(read, kind, tmp_path):
    counts, failures = fuzz(read, KINDS[kind](tmp_path), tmp_path, range(1500 if kind == "onnx-nodes" else 80))
    assert failures == {}
    assert set(counts) == {"loaded", "refused"} or (kind, set(counts)) == ("gzip", {"refused"})


@pytest.mark.parametrize("name", ["connect4-resnet.onnx", "gomoku-classic.onnx"])
def test_altered_files_from_pytorch(read, name, tmp_path):
    counts, failures = fuzz(read, partial(alter_bytes, data=network_path(name).read_bytes()), tmp_path, range(50))
    assert (failures, set(counts)) == ({}, {"loaded", "refused"})
