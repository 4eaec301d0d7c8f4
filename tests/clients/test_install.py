"""Putting the ONNX Runtime library in a folder, and taking it out. tests/platforms runs an engine on it."""

import os
import sys

import pytest

from clpool import RequestError
from clpool.onnxruntime import install
from tests.cli.command import clpool
from tests.cli.in_process import error_of

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's names")


@pytest.fixture(autouse=True)
def _no_compiling(monkeypatch):
    monkeypatch.setattr(install, "library", lambda: b"... clpool in place of ONNX Runtime ...")


def contents(folder):
    return {path.name: os.readlink(path) if path.is_symlink() else path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def engine(tmp_path):
    (tmp_path / "libonnxruntime.so.1.17.1").write_bytes(b"real")
    (tmp_path / "libonnxruntime.so").symlink_to("libonnxruntime.so.1.17.1")
    (tmp_path / "libonnxruntime_providers_shared.so").write_bytes(b"provider")
    return tmp_path


def test_undo_leaves_the_folder_as_it_was_even_after_an_update(engine):
    before = contents(engine)
    assert install.install(engine) == install.install(engine) != []
    for name in ("libonnxruntime.so", "libonnxruntime.so.1", "libonnxruntime.so.1.17.1"):
        assert (engine / name).read_bytes() == install.library()
    assert "Put back" in clpool("onnxruntime", engine, "--undo").stdout
    assert contents(engine) == before
    assert "is not in" in error_of("onnxruntime", engine, "--undo")


def test_no_real_library_is_lost_when_the_engine_was_updated_over_ours(engine):
    install.install(engine)
    (engine / "libonnxruntime.so.1.17.1").unlink()
    (engine / "libonnxruntime.so.1.17.1").write_bytes(b"newer")
    with pytest.raises(RequestError, match="both real"):
        install.install(engine)
    install.undo(engine)
    assert {b"real", b"newer"} <= set(contents(engine).values())


def test_a_failure_changes_nothing(engine):
    before = contents(engine)
    assert "did not compile" in clpool("onnxruntime", engine, status=1, CC=f"'{sys.executable}' -c exit(1)").stderr
    assert "the C compiler 'absent'" in clpool("onnxruntime", engine, status=1, CC="absent").stderr
    assert "not a folder" in error_of("onnxruntime", engine / "absent")
    assert contents(engine) == before
