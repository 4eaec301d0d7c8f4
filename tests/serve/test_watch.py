"""A watched model follows its external data, and waits for its writer."""

from unittest.mock import Mock

import numpy as np
import onnx

import clpool
from clpool.serve import watch
from clpool.serve.settings import NetworkFile
from tests.onnx_reader.models import Model
from tests.pool.helpers import assert_scaled, numbered, wait_until
from tests.serve.servers import ServerProcess, ServerThread
from tests.serve.test_commands import scaler_file


def test_a_file_is_not_read_while_its_writer_has_it_open(tmp_path, monkeypatch):
    (file := tmp_path / "net.onnx").write_bytes(scaler_file(2))
    served, looks = watch.signature(str(file)), Mock(wraps=watch.signature)
    monkeypatch.setattr(watch, "signature", looks)
    with ServerThread(clpool.load(file), watch_interval=0.01) as server, clpool.BlockingClient(server.address) as pool:
        service = server.server.service
        arguments = watch.watch, service, "default", NetworkFile(str(file)), served
        server.call(lambda: service.dispatcher.nursery.start_soon(*arguments))
        with file.open("wb", buffering=0) as writer:
            writer.write(scaler_file(0))  # what a half-filled file can look like: valid, and wrong
            before = looks.call_count
            wait_until(lambda: looks.call_count > before + 5)  # a swap would have ended by the fourth
            assert pool.forward(numbered(1)).version == 1
            writer.seek(0)
            writer.write(scaler_file(4))
        wait_until(lambda: pool.forward(numbered(1)).version == 2)
        assert_scaled(pool.forward(numbered(1)), numbered(1), 4)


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
