"""A program that was built against the real ONNX Runtime, run on clpool's library from a bundle.

CI's `onnxruntime` and `wine` jobs build the program, and put it in $CLPOOL_TEST_ENGINE beside the real library. Under
Wine a compiler would take minutes, so $CLPOOL_TEST_LIBRARY is a build of clpool's.
"""

import ctypes
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import pytest

import clpool
from tests.serve.servers import ServerThread
from tests.waiting import wait_until

ROOT = Path(__file__).resolve().parents[2]
EXE = ".exe" * (sys.platform == "win32")

pytestmark = pytest.mark.skipif("CLPOOL_TEST_ENGINE" not in os.environ, reason="needs the built engine")


def write_model(path, name, dtype):
    model = onnx.parser.parse_model(f"""
        <ir_version: 9, opset_import: ["": 17], producer_name: "tests", model_version: 7, doc_string: "tiny",
         metadata_props: ["komi": "7.5"]>
        go ({name}[batch, 4, 5, 5] planes, {name}[batch, 3] globals)
        => ({name}[batch, 25] policy, {name}[batch, 1] value) {{
            map = Conv<pads = [1, 1, 1, 1]>(planes, filters)
            points = Flatten(map)
            bias = MatMul(globals, weights)
            policy = Add(points, bias)
            value = Tanh(bias)
        }}""")
    for name, shape in {"filters": (1, 4, 3, 3), "weights": (3, 1)}.items():
        weights = np.random.default_rng(0).normal(0, 0.3, shape).astype(dtype)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, name))
    onnx.save(model, path)


def run(folder, *command, status=0, **environment):
    """With no Python to be found."""
    kept = {key: value for key, value in os.environ.items() if not key.startswith(("PYTHON", "WINEPATH"))}
    kept |= {"PATH": str(folder / "tools"), **environment}
    done = subprocess.run(
        [folder / f"{command[0]}{EXE}", *command[1:]],
        cwd=folder.parent,
        env=kept,
        input="quit",
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        timeout=600,
    )
    assert done.returncode == status, done.stderr
    return done


def play(folder, **options):
    return run(folder, "ort_engine", "float32.onnx", "float16.onnx", **options)


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    """Its folder, with the bundle unpacked in it, and what it prints on the real library."""
    work = tmp_path_factory.mktemp("engine")
    folder = Path(shutil.copytree(os.environ["CLPOOL_TEST_ENGINE"], work / "an engine", symlinks=True))
    write_model(work / "float32.onnx", "float", np.float32)
    write_model(work / "float16.onnx", "float16", np.float16)
    options = []
    if library := os.environ.get("CLPOOL_TEST_LIBRARY"):  # under Wine, where trio also needs its patch
        options = [f"--library={library}", f"--runtime-hook={ROOT / 'scripts' / 'platforms' / 'wine_site.py'}"]
    subprocess.run([sys.executable, ROOT / "scripts" / "bundle", work / "dist", *options], check=True)
    (archive,) = (work / "dist").iterdir()
    shutil.unpack_archive(archive, folder)
    for runtime in folder.glob("ucrtbase.dll"):  # Wine's own lacks functions that NumPy calls
        shutil.copy(runtime, folder / "clpool")
    (folder / "tools").mkdir()
    if linker := sys.platform != "win32" and shutil.which("ld"):  # PoCL runs it
        (folder / "tools" / "ld").symlink_to(linker)
    if sys.platform == "win32":  # or the real library would make Wine start its desktop, which keeps our pipes open
        ctypes.windll.user32.GetDesktopWindow()
    return folder, play(folder).stdout


@pytest.fixture
def installed(engine):
    folder, expected = engine
    assert "Kept the real one" in run(folder, "clpool/clpool", "onnxruntime", folder).stdout
    yield folder, expected
    (folder / "clpool.toml").unlink(missing_ok=True)
    run(folder, "clpool/clpool", "onnxruntime", folder, "--undo")
    again = play(folder)
    assert (again.stdout, "clpool" in again.stderr) == (expected, False)


def assert_same(printed, expected):
    for line, wanted in zip(printed.splitlines(), expected.splitlines(), strict=True):
        (label, numbers), (wanted_label, wanted_numbers) = line.split(":", 1), wanted.split(":", 1)
        if label == wanted_label and label in ("policy", "value", "float16") and "'" not in wanted:
            found, real = (np.array(text.split(), float) for text in (numbers, wanted_numbers))
            np.testing.assert_allclose(found, real, atol=1e-2 if label == "float16" else 1e-4)
        else:
            assert line == wanted


def test_a_bundle_serves_the_engine_with_the_settings_beside_it(installed):
    folder, expected = installed
    (folder / "clpool.toml").write_text('[pool]\ndevices = "cpu"\n')
    done = play(folder)
    assert_same(done.stdout, expected)
    (line,) = done.stderr.splitlines()
    assert line.startswith("clpool: running on ")
    assert line.endswith(" in fp32")
    assert "numpy" not in line.lower()

    (folder / "clpool.toml").write_text("[pool]\nprecission = 1\n")
    assert "precission" in play(folder, status=1).stderr


def test_the_engine_can_use_a_shared_server(installed):
    folder, expected = installed
    with ServerThread({}, allow_swap=True) as server:
        assert_same(play(folder, CLPOOL_ADDRESS=server.address).stdout, expected)
        assert server.statistics().requests == 9
    with ServerThread("builtin:go3-1x4") as server:
        assert "--allow-swap" in play(folder, status=1, CLPOOL_ADDRESS=server.address).stderr


def test_a_bundles_server_outlives_a_device_process_and_ends_with_its_parent(engine):
    net, pipe = clpool.load("builtin:go3-1x4"), subprocess.PIPE
    command = [engine[0] / "clpool" / f"clpool{EXE}", "serve", "--private", "builtin:go3-1x4", "--device", "numpy"]
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, encoding="utf-8") as server:
        with clpool.BlockingClient(server.stdout.readline().strip()) as client:
            first, positions = client.statistics().workers[0].pid, net.sample_inputs(2)
            os.kill(first, getattr(signal, "SIGKILL", signal.SIGTERM))
            wait_until(lambda: client.statistics().workers[0].pid != first)
            found = client.forward(positions)["policy"]
        np.testing.assert_allclose(found, net.reference(positions)["policy"], atol=1e-4)
        server.stdin.close()
        assert server.wait(120) == 0
