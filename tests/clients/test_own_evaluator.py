"""An engine that starts its own server through clpool.h, and gives it networks."""

import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import clpool
from tests.cli.command import COMMAND
from tests.clients.test_c_client import FOLDER, build
from tests.formats.katago_file import KataGoFile
from tests.pool.helpers import wait_until


def test_the_example_loads_a_file_with_options_and_describes_it(tmp_path):
    program, path = build("cc", FOLDER / "private_server.c", tmp_path), tmp_path / 'a "net".bin'
    path.write_bytes(KataGoFile(15).data)
    command = [program, path, "policy_optimistic", '{"board": [2, 3], "outputs": ["policy_optimistic"]}', *COMMAND]
    said = dict(line.split(": ", 1) for line in subprocess.check_output(command, text=True, timeout=200).splitlines())
    net = clpool.load(path, board=(2, 3), outputs="policy_optimistic")
    (expected,) = net.reference({name: np.zeros(spec.shape) for name, spec in net.inputs.items()}).values()
    assert list(map(float, said["policy_optimistic"].split())) == pytest.approx(expected, rel=1e-2, abs=1e-2)
    assert (said["format"], len(said["digest"])) == ("katago", 64)


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    folder, output = tmp_path_factory.mktemp("engine"), '"a\\b"\t\x01\xe9'
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, ["n", 112, "h", "w"]) for name in ("x", output))
    graph = helper.make_graph([helper.make_node("Relu", ["x"], [output])], "relu", [x], [y])
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), folder / "relu.onnx")
    return [build("cc", Path(__file__).with_name("own_evaluator.c"), folder), folder / "relu.onnx", *COMMAND]


@pytest.mark.parametrize("killed", [False, True])
def test_the_server_ends_with_the_engine(engine, killed):
    with subprocess.Popen(engine, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        socket = Path(process.stdout.readline().strip().removeprefix("unix:"))
        assert socket.is_socket()
        if killed:
            process.kill()
    assert process.returncode == (-9 if killed else 0)
    if killed:
        wait_until(lambda: not socket.parent.exists())
    assert not socket.parent.exists()
