"""A server starts on the Pythons and the machines that people really have."""

import os
import shutil
import subprocess
import sys
import tempfile

import pytest

import clpool
from clpool.device import disk
from tests.pool.helpers import assert_scaled, numbered, scaler

AS_BUILT_BY_CONDA = """
import fcntl, os
for module, prefixes in (os, ("memfd_create", "MFD_")), (fcntl, ("F_ADD_SEALS", "F_GET_SEALS", "F_SEAL_")):
    for name in dir(module):
        if name.startswith(prefixes):
            delattr(module, name)
os.__all__[:] = [name for name in os.__all__ if hasattr(os, name)]
"""
PROGRAM = """
import clpool
net = clpool.Builder(1, "x").dense([[3]]).output("y").build()
with clpool.start_server(net, devices="numpy") as server, clpool.BlockingClient(server.address) as client:
    print(client.forward([2.0])["y"].item(), "memfd:clpool" in open("/proc/self/maps").read())
"""


def test_memory_is_shared_on_a_python_without_memfd_create(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(AS_BUILT_BY_CONDA)
    environment = {**os.environ, "PYTHONPATH": str(tmp_path)}
    assert subprocess.check_output([sys.executable, "-c", PROGRAM], env=environment, timeout=120) == b"6.0 True\n"


APPLICATION = """#!{python}
import os, signal, sys
import clpool
sys.executable = __file__  # as in a frozen application, which takes no options of Python's
{first}
with clpool.BlockingPool(clpool.Builder(1, "x").dense([[3]]).output("y").build(), devices="numpy") as pool:
    os.kill(pool.statistics().workers[0].pid, signal.SIGKILL)
    print(pool.forward([2.0])["y"].item())
"""


@pytest.mark.parametrize(
    ("first", "expected"), [("clpool.freeze_support()", "6.0\n"), ("", "must call clpool.freeze_support()")]
)
def test_a_frozen_application_is_its_own_device_process(tmp_path, first, expected):
    (application := tmp_path / "application").write_text(APPLICATION.format(python=sys.executable, first=first))
    application.chmod(0o700)
    ran = subprocess.run([application], capture_output=True, text=True, timeout=120)
    assert expected in ran.stdout + ran.stderr


def test_a_temporary_folder_may_be_too_long_for_a_socket(tmp_path, monkeypatch):
    (folder := tmp_path / ("t" * 120)).mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    with clpool.start_server(scaler(), devices="numpy") as server, clpool.BlockingClient(server.address) as client:
        assert_scaled(client.forward(numbered(3)), numbered(3))
    assert not os.path.exists(os.path.dirname(server.address.removeprefix("unix:")))


def test_a_full_cache_disk_gives_way_to_the_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("CLPOOL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    assert disk.writable_folder() == tmp_path / "cache"
    full = shutil.disk_usage(tmp_path)._replace(free=0)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: full)
    assert disk.writable_folder() == tmp_path / f"clpool-cache-{os.geteuid()}"
