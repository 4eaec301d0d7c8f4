"""A watched model follows its external data."""

import numpy as np
import onnx

import clpool
from tests.onnx_reader.models import Model
from tests.serve.servers import ServerProcess


def test_external_data_of_any_name_is_watched(tmp_path):
    def save(factor, data):
        m = Model()
        model = m.proto(m.Mul(m.input(4), np.full(4, factor, np.float32), name="y"))
        onnx.save(model, tmp_path / "net.onnx", save_as_external_data=True, location=data, size_threshold=0)

    def assert_serves(version, factor):
        assert server.expect("network_serving")["version"] == version
        assert client.forward(np.ones(4))["y"].tolist() == [factor] * 4

    save(2, "first.bin")
    (config := tmp_path / "server.toml").write_text(
        '[networks]\nlatest = "net.onnx"\n[pool]\ndevices = "numpy"\n'
        '[server]\nlisten = ["tcp://127.0.0.1:0"]\nwatch = true\nwatch_interval = 0.03\n'
    )
    with ServerProcess("--config", config) as server, clpool.BlockingClient(server.address) as client:
        np.full(4, 3, np.float32).tofile(tmp_path / "first.bin")
        assert_serves(2, 3)
        save(4, "second.bin")
        assert_serves(3, 4)
        np.full(4, 5, np.float32).tofile(tmp_path / "second.bin")
        assert_serves(4, 5)
