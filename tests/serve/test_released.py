"""Every release's clients, settings and tunings work today, and today's clients use the last release's server."""

import io
import os
import shutil
import subprocess
import sys
import zipfile

import numpy as np
import pytest

import clpool
from clpool.device.tuning import database
from clpool.serve.settings import read_configuration
from tests.clients.test_c_client import FOLDER, build
from tests.serve.servers import ServerThread

RELEASES = ["db6d17d", "3231499"]
NET = "builtin:go3-0x2"
CLIENT = f"""
import sys, clpool, numpy as np
net, x = clpool.load("{NET}"), np.ones((3, 18, 3, 3), np.uint8)
with clpool.BlockingClient(sys.argv[1]) as client:
    getattr(client, "wait_ready", list)()
    with client.pin() as version:
        assert client.swap({{"value.dense.bias": [-0.5]}}) == version + 1
        old, new = client.forward(x, version=version), client.submit(x).result()
    np.testing.assert_allclose(old["value"], net.reference(x)["value"], atol=1e-5)
    assert (new["value"] < old["value"]).all()
    client.swap(net)
    np.testing.assert_allclose(client.forward(x)["policy"], net.reference(x)["policy"], atol=1e-5)
    assert client.statistics().rows == 9
"""


@pytest.fixture(scope="module")
def released(request, tmp_path_factory):
    folder, command = tmp_path_factory.mktemp("released"), ["git", "archive", "--format=zip", request.param]
    if (
        not shutil.which("git")
        or (done := subprocess.run(command, cwd=FOLDER.parents[1], capture_output=True)).returncode
    ):
        pytest.skip(f"needs a git checkout with the commit {request.param}")
    with zipfile.ZipFile(io.BytesIO(done.stdout)) as archive:
        archive.extractall(folder)
    for data in ("kernels", "config"):
        (folder / data).rename(folder / "clpool" / data)
    return folder


def assert_the_c_example_runs(source, address, tmp_path):
    said = subprocess.check_output([build("cc", source, tmp_path), address], text=True)
    planes = (np.arange(2 * 18 * 9) % 3 == 0).reshape(2, 18, 3, 3)
    (line,) = [line for line in said.splitlines() if line.startswith("request 1 row 0 value")]
    assert float(line.split()[-1]) == pytest.approx(clpool.load(NET).reference(planes)["value"][0, 0], abs=1e-4)


@pytest.mark.parametrize("released", RELEASES, indirect=True)
def test_released_clients_use_todays_server(released, tmp_path):
    with ServerThread(clpool.load(NET), allow_swap=True) as server:
        subprocess.run([sys.executable, "-c", CLIENT, server.address], env=uses(released), cwd=released, check=True)
        assert_the_c_example_runs(released / "clients" / "c" / "example.c", server.address, tmp_path)


@pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="the released server needs a Python with os.memfd_create")
@pytest.mark.parametrize("released", RELEASES[-1:], indirect=True)
def test_todays_clients_use_a_released_server(released, tmp_path, monkeypatch):
    monkeypatch.chdir(released)  # a socket's path must be short
    command = [sys.executable, "-m", "clpool", "serve", NET, "--device", "numpy", "--allow-swap", "--listen", "unix:s"]
    with subprocess.Popen(command, env=uses(released), stderr=subprocess.PIPE, text=True) as server:
        try:
            assert any("listening" in line for line in server.stderr)
            monkeypatch.setattr(sys, "argv", ["", "unix:s"])
            exec(CLIENT, {})
            assert_the_c_example_runs(FOLDER / "example.c", "unix:s", tmp_path)
        finally:
            server.kill()


@pytest.mark.parametrize("released", RELEASES, indirect=True)
def test_a_releases_settings_files_open(released):
    config = released / "clpool" / "config"
    with clpool.BlockingPool(NET, config=config / "default.toml", devices="numpy") as pool:
        assert pool.max_outstanding == 8192
    _, server, _ = read_configuration(config / "server.toml", {}, {"allow_swap": True}, {})
    assert server.max_request_bytes == 32 << 20  # the file's, and not today's default


@pytest.mark.parametrize(
    ("released", "module"), [("db6d17d", "tunings"), ("3231499", "tuning.database")], indirect=["released"]
)
def test_a_releases_tunings_open(released, module, tmp_path, monkeypatch):
    monkeypatch.setenv("CLPOOL_CACHE", str(tmp_path))
    key, choices = ("a device", "cpu", "fp32", "its kernels", "a network"), {"a layer": "a tile"}
    program = f"from clpool.device.{module} import Key, store; store(Key{key}, {choices})"
    subprocess.run([sys.executable, "-c", program], env=uses(released), cwd=released, check=True)
    assert database.stored(database.Key(*key)) == choices


def uses(folder):
    return {**os.environ, "PYTHONPATH": str(folder)}
