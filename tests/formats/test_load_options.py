"""What `clpool.load` takes: files in memory, and the choice of outputs and shapes."""

import gzip
import io
import json
import logging
import re

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from typer.main import get_command
from typer.testing import CliRunner

from clpool import BlockingClient
from clpool.cli.app import app
from clpool.errors import NetworkError
from clpool.formats import load, load_successor
from tests.formats.katago_file import KataGoFile
from tests.manual import code_blocks
from tests.onnx_reader.models import Model, assert_close, onnx_runtime, random_inputs
from tests.serve.servers import ServerProcess


def dense():
    m = Model()
    return m.proto(m.dense(m.input(3), 3, 2))


class Program:
    model_proto = dense()


@pytest.mark.parametrize(
    "wrap", [bytes, bytearray, memoryview, io.BytesIO, gzip.compress, onnx.load_from_string, lambda _: Program()]
)
def test_sources_in_memory(wrap):
    net = load(wrap(dense().SerializeToString()))
    inputs = random_inputs(net, 2)
    assert_close(net.reference(inputs), onnx_runtime(dense(), inputs))


def test_open_file_stays_open_and_leads_to_its_external_data(tmp_path):
    onnx.save(dense(), tmp_path / "net.onnx", save_as_external_data=True, location="net.data", size_threshold=0)
    with (tmp_path / "net.onnx").open("rb") as file:
        assert load(file).description == "net.onnx"
        assert not file.closed
    with (tmp_path / "net.onnx").open() as text, pytest.raises(NetworkError, match="binary mode"):
        load(text)


def test_missing_external_data_is_not_blamed_on_an_operator(tmp_path):
    onnx.save(dense(), tmp_path / "net.onnx", save_as_external_data=True, location="net.data", size_threshold=0)
    (tmp_path / "net.data").unlink()
    with pytest.raises(NetworkError, match=r"'net\.data' is missing; it belongs beside the model$"):
        load(tmp_path / "net.onnx")


@pytest.mark.parametrize("blobs", ["blobs", "elsewhere/blobs"])
def test_external_data_in_a_download_cache(tmp_path, blobs):
    """Each file of a snapshot is a link to a blob that is named by its hash."""
    snapshot = tmp_path / "snapshots" / "main"
    for folder in (snapshot, tmp_path / blobs):
        folder.mkdir(parents=True)
    onnx.save(dense(), snapshot / "net.onnx", save_as_external_data=True, location="net.data", size_threshold=0)
    for name, blob in (("net.onnx", "1f"), ("net.data", "2e")):
        (snapshot / name).symlink_to((snapshot / name).rename(tmp_path / blobs / blob))
    np.testing.assert_equal(dict(load(snapshot / "net.onnx").weights), dict(load(dense()).weights))


def agent():
    """As Unity ML-Agents exports one: a sampled action, a deterministic one, an empty one and a constant."""
    m = Model(9)
    logits = m.MatMul(m.input(4), m.random(4, 3), name="logits")
    none = m.MatMul(logits, np.empty((3, 0), np.float32), name="continuous")
    sampled = m.Cast(m.Multinomial(logits, name="draw"), to=TensorProto.INT64, name="action")
    return m.proto(sampled, m.ArgMax(logits, axis=1, name="best"), none, m.Identity([3.0], name="version"))


def test_sampled_and_empty_outputs_are_left_out_with_a_warning(caplog):
    with caplog.at_level(logging.WARNING, "clpool"):
        assert list(load(agent()).outputs) == ["best", "version"]
        assert list(load(agent(), outputs=["logits", "best"]).outputs) == ["logits", "best"]
    (record,) = caplog.records
    assert "'action': 'it is sampled at random'" in record.message


def test_sampled_output_that_is_asked_for_is_refused():
    with pytest.raises(NetworkError, match=r"(?s)Multinomial \(node 'draw'\).*sample in the caller"):
        load(agent(), outputs=["action", "best"])


def test_node_that_no_wanted_output_needs_refuses_nothing():
    m = Model()
    x = m.input(2, 2)
    proto = m.proto(m.Det(x), m.Softmax(x, axis=0), m.Relu(x, name="wanted"))
    assert list(load(proto, outputs="wanted").outputs) == ["wanted"]


def test_refusal_quotes_the_line_that_the_exporter_stored():
    m = Model()
    y = m.NonZero(m.input(2), name="legal")
    frames = [("/src/net.py", 31, "return x[x > 0]"), ("/env/site-packages/torch/_ops.py", 9, "return op()")]
    trace = "".join(f'  File "{file}", line {line}, in forward\n    {code}\n' for file, line, code in frames)
    m.nodes[0].metadata_props.add(key="pkg.torch.onnx.stack_trace", value=trace)
    with pytest.raises(NetworkError, match=r"(?s)/src/net\.py, line 31: return x\[x > 0\].*use torch\.where"):
        m.read(y)


def test_outputs_of_an_engines_file_keep_their_symmetries():
    data = KataGoFile().data
    whole, net = load(data, board=5), load(data, board=5, outputs=["value", "policy"])
    inputs = net.sample_inputs(2)
    assert list(net.outputs) == ["value", "policy"]
    assert list(net._symmetries.outputs) == ["policy"]
    np.testing.assert_array_equal(net.reference(inputs)["policy"], whole.reference(inputs)["policy"])


def free_board():
    m = Model()
    y = m.Mul(m.Conv(m.input(3, "H", "W"), m.random(2, 3, 3, 3), pads=[1] * 4), m.input(1, "H", "W"), name="y")
    return m.proto(y, m.Neg(y))


@pytest.mark.parametrize("options", [{"board": (5, 7)}, {"shapes": {"input0": (3, 5, 7)}}])
def test_free_axes_are_fixed_and_a_successor_keeps_the_options(options):
    net = load_successor(free_board().SerializeToString(), load(free_board(), outputs=["y"], **options))
    assert [spec.shape for spec in (*net.inputs.values(), *net.outputs.values())] == [(3, 5, 7), (1, 5, 7), (2, 5, 7)]
    inputs = random_inputs(net, 2)
    assert_close(net.reference(inputs), {"y": onnx_runtime(free_board(), inputs)["y"]})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "shapes={'input0'"),
        ({"shapes": {"x": (3, 5, 5)}}, r"shapes names \['x'\], but the network has \['input0', 'input1'\]"),
        ({"shapes": {"input0": (4, 5, 5)}}, r"a position of shape \[4, 5, 5\] does not fit"),
        ({"shapes": {"input0": (3, 0, 5)}}, "positive sizes"),
        ({"shapes": (3, 5, 5)}, "must map input names"),
        ({"board": 5, "outputs": ["policy"]}, r"outputs names \['policy'\]"),
        ({"board": 5, "outputs": []}, "one or more names"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(NetworkError, match=message):
        load(free_board(), **options)


@pytest.mark.parametrize(("result", "options"), [([1, 42], {}), (None, {"shapes": {"x": (6, 7)}})])
def test_model_with_no_batch_axis(result, options):
    m = Model()
    m.inputs.append(helper.make_tensor_value_info("x", TensorProto.FLOAT, [6, 7]))
    proto = m.proto(y := m.Softmax(m.Reshape("x", [1, 42])))
    proto.graph.output[0].CopyFrom(helper.make_tensor_value_info(y, TensorProto.FLOAT, result))
    boards = m.random(3, 6, 7)
    expected = np.concatenate([onnx_runtime(proto, {"x": board})[y] for board in boards])
    assert_close(load(proto, **options).reference(boards), {y: expected})


def test_metadata_of_an_onnx_file():
    proto = dense()
    helper.set_model_props(proto, {"game": "gomoku"})
    metadata = load(proto).metadata
    assert (metadata["game"], metadata["format"], metadata["opset"]) == ("gomoku", "onnx", 17)
    with pytest.raises(TypeError):
        metadata["game"] = "go"


@pytest.mark.parametrize(("version", "multiplier", "flag"), [(8, 30, False), (14, 150, False), (15, 150, True)])
def test_metadata_of_a_katago_file(version, multiplier, flag):
    metadata = load(KataGoFile(version).data).metadata
    assert (metadata["format"], metadata["name"], metadata["version"]) == ("katago", "test-net", version)
    assert (metadata["variance_time_multiplier"], metadata["shortterm_score_error_multiplier"]) == (40, multiplier)
    assert metadata["prefer_pass_alive_under_suicide_rules"] is flag


def test_commands_take_the_options(tmp_path):
    onnx.save(free_board(), tmp_path / "net.onnx")
    result = CliRunner().invoke(
        app, ["inspect", str(tmp_path / "net.onnx"), "--shapes", "input0=3,5,7", "--outputs", "y", "--json"]
    )
    facts = json.loads(result.stdout)
    assert (facts["outputs"], facts["metadata"]["opset"]) == ({"y": {"shape": [2, 5, 7], "dtype": "float32"}}, 17)
    result = CliRunner().invoke(app, ["inspect", str(tmp_path / "net.onnx"), "--shapes", "3,5,7"])
    assert (result.exit_code, "x=3,9,9" in result.stderr) == (2, True)


def test_every_command_with_a_board_also_takes_outputs_and_shapes():
    commands = {name: {p.name for p in command.params} for name, command in get_command(app).commands.items()}
    loading = {name for name, options in commands.items() if {"board", "outputs", "shapes"} <= options}
    assert loading == {"analyse", "bench", "check", "inspect", "load", "run", "serve", "tune"}


def test_server_takes_the_options_from_its_settings_and_its_command_line(tmp_path):
    onnx.save(free_board(), file := tmp_path / "net.onnx")
    (config := tmp_path / "server.toml").write_text(
        '[networks]\nby_shape = { file = "net.onnx", outputs = ["y"], shapes = { input0 = [3, 5, 7] } }\n'
        'by_board = { file = "net.onnx", outputs = ["y"], board = [5, 7] }\n'
    )
    arguments = f"named={file}", "--outputs=y", "--shapes=input0=3,5,7", "-d", "numpy", "--listen=tcp://127.0.0.1:0"
    with ServerProcess("--config", config, *arguments) as server, BlockingClient(server.address) as client:
        served = [{name: y.shape for name, y in net.outputs.items()} for net in client.networks.values()]
    assert served == [{"y": (2, 5, 7)}] * 3


def test_the_manuals_examples_print_what_they_say(capsys):
    program = "\n".join(code_blocks("networks.md"))
    exec(program, names := {})
    assert list(names["net"].inputs) == ["planes", "komi"]
    assert capsys.readouterr().out.splitlines() == re.findall(r"print.*# ([^:\n]*)", program)
