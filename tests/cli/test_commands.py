import io
import os
import pty
import signal
import subprocess
import sys
import zipfile

import numpy as np
import onnx
import pytest

from clpool import Builder, RequestError, load
from clpool.cli import paths
from tests.cli.command import COMMAND, NET, clpool, clpool_json
from tests.cli.in_process import error_of
from tests.runtimes import assert_close


@pytest.fixture
def no_runtime(tmp_path):
    return {"OCL_ICD_VENDORS": str(tmp_path), "OCL_ICD_FILENAMES": ""}


def write_pointwise(path, source, result, operators=("Relu",)):
    spec = [onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["N", 3]) for name in (source, result)]
    names = [source, *(f"t{number}" for number in range(len(operators) - 1)), result]
    nodes = [onnx.helper.make_node(operator, [names[i]], [names[i + 1]]) for i, operator in enumerate(operators)]
    graph = onnx.helper.make_graph(nodes, "g", spec[:1], spec[1:])
    onnx.save(onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 17)]), path)
    return path


def test_devices_tells_people_and_scripts_the_same():
    found, text = clpool_json("devices"), clpool("devices").stdout
    assert any(device["working"] and device["unused"] is None for device in found)
    for device in found:
        assert not any(key.startswith("_") for key in device)
        for key in ("name", "vendor", "device_version", "driver_version", "opencl_c_version", "unused"):
            assert (device[key] or "") in text


@pytest.mark.parametrize("command", [["devices"], ["check", NET]])
def test_with_no_runtime_it_says_what_to_install(command, no_runtime):
    assert "pocl-opencl-icd" in clpool(*command, status=1, **no_runtime).stderr


def test_running_on_numpy_unasked_is_never_quiet(no_runtime):
    done = clpool("bench", NET, "--batch", 1, "--concurrency", 1, "--seconds", 0.01, **no_runtime)
    assert done.stderr.count("warning: clpool is running on NumPy") == 1


def test_inspect():
    net, facts = load(NET), clpool_json("inspect", NET)
    assert facts["inputs"] == {"planes": {"shape": [112, 8, 8], "dtype": "float32"}}
    assert list(facts["outputs"]) == ["policy", "value"]
    assert facts["weights"] == sum(array.size for array in net.weights.values())
    assert (facts["flops"], facts["operators"]["conv"]) == (net._graph.flops, 5)


def test_inspect_keeps_small_work_and_long_metadata_readable(tmp_path):
    Builder(3).dense(np.ones((2, 3))).output("y").build().save(tmp_path / "small.clpool")
    assert "12 FLOP a position" in clpool("inspect", tmp_path / "small.clpool").stdout

    model = onnx.load(path := write_pointwise(tmp_path / "net.onnx", "x", "y"))
    onnx.helper.set_model_props(model, {"record": "a" * 5000, "note": "b" * 120})
    onnx.save(model, path)
    text = clpool("inspect", path).stdout
    assert all(piece in text for piece in ("a... (5,000 characters)", "b" * 120))
    assert max(map(len, text.splitlines())) < 160
    assert clpool_json("inspect", path)["metadata"]["record"] == "a" * 5000


def test_names_are_never_markup_or_escapes(tmp_path):
    path = write_pointwise(tmp_path / "[bold]:smile:.onnx", "[/red]", "\x1b[2Jy")
    text = clpool("inspect", path).stdout
    assert all(piece in text for piece in ("[bold]:smile:.onnx", "[/red]", "\\x1b[2Jy"))
    assert "error: [/x]\\x1b: cannot read" in error_of("inspect", "[/x]\x1b")


def test_run_writes_the_outputs_of_every_position(tmp_path):
    net = load(NET)
    inputs = {"planes": net.sample_inputs(1030)["planes"].astype(np.uint8)}
    np.savez(tmp_path / "in.npz", **inputs)
    summary = clpool_json("run", NET, tmp_path / "in.npz", "-o", tmp_path / "out", "--precision", "fp32")
    assert summary["positions"] == 1030
    assert summary["outputs"]["policy"] == {"shape": [1030, 1858], "dtype": "float32"}
    with np.load(tmp_path / "out") as outputs:
        assert_close(outputs, net.reference(inputs))


def test_run_takes_one_bare_position_and_any_output_name(tmp_path):
    np.save(tmp_path / "in.npy", [-1.0, 2, 3])
    path = write_pointwise(tmp_path / "relu.onnx", "x", "file")
    (target := tmp_path / ("long" * 60)).touch(0o600)
    clpool("run", path, tmp_path / "in.npy", "-o", target, "-d", "numpy")
    with np.load(target) as outputs:
        assert outputs["file"].tolist() == [0, 2, 3]
    assert target.stat().st_mode & 0o777 == 0o600


def test_run_writes_into_a_pipe_and_leaves_it_a_pipe(tmp_path):
    np.save(tmp_path / "in.npy", [-1.0, 2, 3])
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        clpool("run", write_pointwise(tmp_path / "relu.onnx", "x", "y"), tmp_path / "in.npy", "-o", pipe, "-d", "numpy")
        assert np.load(io.BytesIO(reader.read()))["y"].tolist() == [0, 2, 3]
    assert pipe.is_fifo()


def test_an_output_that_cannot_be_written_is_found_before_the_work(tmp_path, monkeypatch):
    def refuse(**_):
        raise PermissionError(13, "Permission denied")

    (tmp_path / "link").symlink_to("nowhere/out")
    (tmp_path / "kept").touch()
    monkeypatch.setattr(paths.tempfile, "TemporaryFile", refuse)  # root may write anywhere
    monkeypatch.setattr(paths.os, "access", lambda *_: False)
    for name, cause in {"": "a folder", "link": "no folder", "kept": "read-only", "new": "Permission denied"}.items():
        with pytest.raises(RequestError, match=f"cannot write .*{name}: .*{cause}"):
            paths.check_writable(tmp_path / name)


@pytest.mark.parametrize(
    ("source", "target", "message"),
    [
        ("missing.npz", "out.npz", "No such file"),
        ("out.npz", "other.npz", "neither an .npz nor an .npy"),
        ("cut.npz", "out.npz", "cannot read the inputs"),
        ("header.npz", "out.npz", "cannot read the inputs"),
        ("objects.npz", "out.npz", "Object arrays cannot be loaded"),
        ("shape.npz", "out.npz", "expected shape [112, 8, 8] or [N, 112, 8, 8], got [2, 2]"),
        ("name.npz", "out.npz", "expected the inputs ['planes'], got ['x']"),
        ("good.npz", "good.npz", "would replace"),
        ("good.npz", "nowhere/out.npz", "there is no folder"),
    ],
)
def test_a_failed_run_names_the_cause_and_changes_no_file(tmp_path, source, target, message):
    np.savez(tmp_path / "good.npz", planes=np.zeros((112, 8, 8)))
    np.savez(tmp_path / "objects.npz", planes=np.array([None]))
    np.savez(tmp_path / "shape.npz", planes=np.zeros((2, 2)))
    np.savez(tmp_path / "name.npz", x=np.zeros(1))
    (tmp_path / "cut.npz").write_bytes((tmp_path / "good.npz").read_bytes()[:999])
    with zipfile.ZipFile(tmp_path / "header.npz", "w") as archive:
        archive.writestr("planes.npy", np.lib.format.magic(1, 0) + b"\x02\x00{\n")
    (tmp_path / "out.npz").write_text("precious")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert message in error_of("run", NET, tmp_path / source, "-o", tmp_path / target)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.long
def test_check_covers_every_working_device():
    verdicts = clpool_json("check", NET)
    assert [v["device_index"] for v in verdicts] == [d["index"] for d in clpool_json("devices") if d["working"]]
    assert all(v["ok"] and 0 < v["error"] <= v["tolerance"] for v in verdicts)


def test_check_takes_the_devices_that_a_settings_file_names(tmp_path):
    (tmp_path / "settings.toml").write_text('[pool]\ndevices = "numpy"')
    (verdict,) = clpool_json("check", NET, "--positions", 2, "--config", tmp_path / "settings.toml")
    assert (verdict["device"], verdict["device_index"], verdict["kernels"]) == ("NumPy", -1, "numpy")


@pytest.mark.parametrize("command", ["check", "bench", "tune"])
def test_a_device_is_not_blamed_where_the_reference_is_not_finite(command, tmp_path):
    path = write_pointwise(tmp_path / "log.onnx", "x", "y", ["Log"] * 3)
    assert "the reference's own output 'y' is not finite" in error_of(command, path)


def test_check_fails_where_a_device_cannot_run_the_network():
    (verdict,) = clpool_json("check", NET, "-d", "cpu", "--kernels", "nvidia", status=1)
    assert not verdict["ok"]
    assert "nvidia" in verdict["problem"].lower()


def test_bench_sweeps_and_plots(tmp_path):
    report = clpool_json("bench", NET, "--batch", "8,1", "--seconds", 0.05, "--plot", tmp_path / "chart.svg")
    assert [(point["batch"], point["concurrency"]) for point in report["results"]] == [(1, 1), (8, 1), (1, 4), (8, 4)]
    for point in report["results"]:
        assert 0 < point["p50"] <= point["p99"]
        assert point["tflops"] == pytest.approx(point["positions_per_second"] * load(NET)._graph.flops / 1e12)
    assert "positions a second" in (tmp_path / "chart.svg").read_text()


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["--batch", "1,,2"], 2, "--batch"),
        (["--seconds", "nan"], 2, "above 0"),
        (["--plot", "chart.txt"], 1, ".png"),
        (["--device", "[abacus]"], 1, "no device matches '[abacus]'"),
        (["--config", "missing.toml"], 1, "missing.toml: cannot read"),
    ],
)
def test_bad_options_are_named(arguments, status, message):
    assert message in error_of("bench", NET, *arguments, status=status)


def test_ctrl_c_during_the_imports_shows_no_traceback():
    script = """
import signal, sys
sys.addaudithook(lambda event, args: event == "import" and args[0] == "typer" and signal.raise_signal(signal.SIGINT))
from clpool.cli import main
main()
"""
    done = subprocess.run([sys.executable, "-P", "-c", script], capture_output=True, timeout=60)
    assert (done.returncode, done.stderr) == (130, b"")


def test_ctrl_c_on_a_terminal_ends_it_without_a_traceback():
    ours, theirs = pty.openpty()
    command = [*COMMAND, "bench", NET, "-d", "numpy", "--seconds", "60"]
    with subprocess.Popen(command, stderr=theirs, env={**os.environ, "TERM": "xterm"}) as process:
        shown = b""
        while b"in flight" not in shown:
            shown += os.read(ours, 4096)
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 130
    os.write(theirs, b"END")
    while b"END" not in shown:
        shown += os.read(ours, 4096)
    os.close(ours)
    os.close(theirs)
    assert b"Traceback" not in shown
