"""What an engine in another language needs in order to own its evaluator."""

import json
import os
import subprocess

import numpy as np
import pytest

import clpool
from clpool.protocol import frames
from tests.cli.command import COMMAND
from tests.pool.helpers import wait_until
from tests.pool.test_adding import free_board
from tests.serve.servers import RawClient, ServerThread

MODEL = free_board(2).SerializeToString()


def call(client, data=b"", **keys):
    client.socket.sendall(frames.encode_call(1, json.dumps(keys).encode(), [data]))
    while (frame := client.receive())[0] == frames.Kind.GREETING:
        pass
    if frame[0] == frames.Kind.ERROR:
        raise frames.decode_error(frame[2])
    return json.loads(frame[2])


def test_engines_share_a_temporary_network_until_the_last_has_gone():
    with ServerThread({}, allow_swap=True, max_batch=8) as server, RawClient(server.address) as first:
        told = call(first, MODEL, call="add", board=[3, 5], outputs=["y"], temporary=True)
        assert told == call(first, call="describe")
        assert told["network"] == told["digest"]
        assert told["outputs"] == [{"name": "y", "type": 0, "shape": [2, 3, 5]}]
        assert (told["version"], told["precision"], told["device"], told["max_batch"]) == (1, "fp32", "NumPy", 8)
        assert 1 <= told["batch_size"] <= 8
        with RawClient(server.address) as second:
            assert call(second, MODEL, call="add", board=[3, 5], outputs=["y"], temporary=True)["id"] == told["id"]
            call(second, MODEL, call="add", network="lasting", board=3)
            call(first, MODEL, call="add", network="lasting", board=3, temporary=True)
            call(first, MODEL, call="add", network="own", board=4, temporary=True)
            first.socket.close()
            wait_until(lambda: "own" not in server.statistics().versions)
            assert server.statistics().versions == {told["digest"]: 1, "lasting": 1}
            with pytest.raises(clpool.RequestError, match="only a private server"):
                call(second, call="add", path=__file__)
        wait_until(lambda: server.statistics().versions == {"lasting": 1})


def test_a_private_server_tells_its_address_and_ends_with_its_input(tmp_path):
    (path := tmp_path / "net.onnx").write_bytes(MODEL)
    command, environment = [*COMMAND, "serve", "--private", "-d", "numpy"], {**os.environ, "CLPOOL_TOKEN": "other"}
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(command, env=environment, text=True, **pipes) as server:
        (address,) = server.stdout.read().splitlines()
        with RawClient(address) as raw, clpool.BlockingClient(address) as client:
            assert call(raw, call="add", network="net", path=str(path), board=3)["version"] == 1
            wait_until(lambda: client.networks)
            assert (client.forward(np.ones((2, 3, 3)))["y"] == 2).all()
            server.stdin.close()
            assert (server.wait(60), server.stderr.read()) == (0, "")
    assert not os.path.exists(os.path.dirname(address.removeprefix("unix:")))
