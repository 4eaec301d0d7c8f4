"""Each command that needs no server, once."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

from clpool.cli.app import app
from tests.cli.command import COMMAND, clpool_json
from tests.runtimes import assert_close

NET = "builtin:go3-1x4"
ON_THE_DEVICE = ["-d", 0, "--precision", "fp32"]


@pytest.mark.parametrize("command", [command.callback.__name__ for command in app.registered_commands])
def test_help(command):
    done = CliRunner().invoke(app, [command, "--help"], catch_exceptions=False)
    assert (done.exit_code, done.output.split()[0]) == (0, "Usage:")


def test_devices():
    assert any(device["working"] for device in clpool_json("devices"))


def test_check():
    (verdict,) = clpool_json("check", NET, *ON_THE_DEVICE)
    assert verdict["ok"]


def test_run_with_any_characters_in_names(tmp_path):
    helper, folder = onnx.helper, tmp_path / "秀策 é"
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["N", 3]) for name in ("x", "値"))
    graph = helper.make_graph([helper.make_node("Neg", ["x"], ["値"])], "g", [x], [y])
    folder.mkdir()
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), folder / "net.onnx")
    np.save(folder / "in.npy", inputs := np.arange(6.0).reshape(2, 3))

    def run(*arguments):
        legacy = os.environ | {"PYTHONIOENCODING": "cp1252"}  # what a pipe has on a western Windows
        return subprocess.check_output([*COMMAND, *arguments], cwd=folder, env=legacy).decode()

    assert "値" in run("inspect", "net.onnx")
    assert "値" in json.loads(run("run", "net.onnx", "in.npy", "-o", "out.npz", "-d", "0", "--json"))["outputs"]
    with np.load(folder / "out.npz") as outputs:
        assert_close(outputs, {"値": -inputs})


def test_bench_and_its_plot(tmp_path):
    sizes = ["--batch", 2, "--concurrency", 2, "--max-batch", 4, "--seconds", 0.1]
    assert clpool_json("bench", NET, *ON_THE_DEVICE, *sizes, "--plot", tmp_path / "out.png")["results"]
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")


def test_tune(tmp_path, monkeypatch):
    monkeypatch.setenv("CLPOOL_CACHE", str(tmp_path))
    (report,) = clpool_json("tune", NET, *ON_THE_DEVICE, "--seconds", 3, "--max-batch", 1)
    assert len(json.loads(Path(report["file"]).read_bytes())["choices"]) == report["choices"]


def test_analyse(tmp_path):
    (tmp_path / "game.pgn").write_bytes(b"\xef\xbb\xbf1. e4 e5 *\r\n")
    arguments = ["analyse", "builtin:chess-0x2", "game.pgn", "--json", "-d", "numpy"]
    lines = subprocess.check_output([*COMMAND, *arguments], cwd=tmp_path).splitlines()
    assert [json.loads(line)["move"] for line in lines] == ["e2e4", "e7e5", None]
