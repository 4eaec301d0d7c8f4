"""The Open Inference Protocol, through NVIDIA's own client and through plain HTTP."""

import contextlib
import http.client
import json
import socket
import ssl
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tritonclient.http as triton
import trustme
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from tests.pool.helpers import frozen, numbered, scaler, wait_until
from tests.serve.servers import ServerThread

INFER = "/v2/models/double/infer"


def serving(**options):
    return ServerThread({"double": scaler(2), "triple": scaler(3)}, listen=[], http="127.0.0.1:0", **options)


@pytest.fixture(scope="module")
def server():
    with serving(max_request_bytes=1 << 20) as running:
        yield running


def host(server):
    return server.address.split("//")[1]


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(host(server)) as opened:
        yield opened


def ask(server, path, body=None, headers=(), tls=None):
    connection = (
        http.client.HTTPSConnection(host(server), context=tls) if tls else http.client.HTTPConnection(host(server))
    )
    with contextlib.closing(connection):
        body = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, body, dict(headers))
        response = connection.getresponse()
        text = response.read().decode()
        return response.status, json.loads(text) if text.startswith("{") else text


def request(**changes):
    return {"inputs": [{"name": "x", "shape": [1, 4], "datatype": "FP32", "data": [1, 2, 3, 4], **changes}]}


def tensor(array, binary=True):
    return triton.InferInput("x", array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(array, binary)


def test_health_and_metadata(client):
    assert (client.is_server_live(), client.is_server_ready()) == (True, True)
    ready = [client.is_model_ready(*model) for model in [("double",), ("double", "1"), ("double", "2"), ("none",)]]
    assert ready == [True, True, False, False]
    assert client.get_server_metadata()["extensions"] == ["binary_tensor_data"]
    metadata = client.get_model_metadata("triple")
    assert metadata["inputs"] == [{"name": "x", "datatype": "FP32", "shape": [-1, 4]}]
    assert (metadata["versions"], metadata["outputs"][1]["shape"]) == (["1"], [-1])


@pytest.mark.parametrize(
    ("dtype", "binary"), [("f4", True), ("f4", False), ("f2", True), ("u1", True), ("i8", False), ("?", True)]
)
def test_inference_in_each_type_and_encoding(client, dtype, binary):
    x = numbered(0, 5).astype(dtype)
    outputs = [triton.InferRequestedOutput("total", not binary), triton.InferRequestedOutput("y", binary)]
    for wanted in (None, outputs):
        result = client.infer("triple", [tensor(x, binary)], "1", wanted, request_id="mine")
        np.testing.assert_array_equal(result.as_numpy("y"), 3 * x.astype("f4"))
        np.testing.assert_array_equal(result.as_numpy("total"), 12 * x[:, 0].astype("f4"))
        assert (result.get_response()["id"], result.get_response()["model_version"]) == ("mine", "1")


def test_errors_and_timeouts_reach_tritonclient(server, client):
    with pytest.raises(InferenceServerException, match=r"\[400\].*expected shape"):
        client.infer("double", [tensor(np.ones((1, 5), "f4"))])
    with pytest.raises(InferenceServerException, match=r"\[404\].*'none'"):
        client.infer("none", [tensor(numbered(0, 1))])
    with pytest.raises(InferenceServerException, match=r"\[413\].*1,048,576"):
        client.infer("double", [tensor(numbered(0, 1_000_000))])
    with frozen(server), pytest.raises(InferenceServerException, match=r"\[504\]"):
        client.infer("double", [tensor(numbered(0, 1))], timeout=10_000)
    result = client.infer("double", [tensor(numbered(1))], outputs=[triton.InferRequestedOutput("y")])
    assert (result.as_numpy("y").tolist(), result.as_numpy("total")) == ([2] * 4, None)


@pytest.mark.parametrize(
    ("body", "headers", "status", "message"),
    [
        (request(data=[[1, 2, 3, 4]]), {}, 200, "[2.0, 4.0, 6.0, 8.0]"),
        (json.dumps(request()).encode("utf-8-sig"), {}, 200, "[2.0, 4.0, 6.0, 8.0]"),
        (request(data=[1, 2, 3]), {}, 400, "expected 4 elements"),
        (request(data=[1, [2], 3, 4]), {}, 400, "input 'x'"),
        (request(data=list("abcd")), {}, 400, "float, integer or bool"),
        (request(data=[1e300] * 4), {}, 400, "finite"),
        (request(datatype="BYTES"), {}, 400, "expected a datatype"),
        (request(data=None, parameters={"binary_data_size": 16}), {}, 400, "expected 4 elements"),
        (request() | {"outputs": [{"name": "z"}]}, {}, 400, "expected some of the outputs"),
        (request() | {"parameters": {"symmetry": 1}}, {}, 400, "no symmetries"),
        ("{", {}, 400, "cannot read the request"),
        (request(), {"Inference-Header-Content-Length": "9999"}, 400, "but the body has"),
        (request(), {"Inference-Header-Content-Length": "-1"}, 400, "number of bytes"),
        (request(), {"Content-Encoding": "gzip"}, 415, "compressed"),
        ([b" " * (1 << 19)] * 8, {}, 413, "past the limit"),
        (request(), {"Host": "rebound.example"}, 403, "localhost"),
        (request(), {"Origin": "null"}, 403, "web pages"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_plain_requests(server, body, headers, status, message):
    answer = ask(server, INFER, body, headers)
    assert answer[0] == status
    assert message in str(answer[1].get("error", answer[1]))


def test_overload_gets_429_and_shows_in_the_metrics():
    with serving(max_http_requests=2) as server, ThreadPoolExecutor(2) as threads:
        with frozen(server):
            held = [threads.submit(ask, server, INFER, request()) for _ in range(2)]
            wait_until(lambda: server.statistics().outstanding == 2)
            assert ask(server, INFER, request())[0] == 429
        assert [future.result()[0] for future in held] == [200, 200]
        assert ask(server, "/v2/models/nonsense/infer", request())[0] == 404
        status, text = ask(server, "/metrics")
        wait_until(lambda: server.server.service.memory.held == 0)
    samples = {(s.name, *s.labels.values()): s.value for f in text_string_to_metric_families(text) for s in f.samples}
    assert (status, "nonsense" in text) == (200, False)
    assert samples["clpool_requests_total", "double", "ok"] == samples["clpool_request_seconds_count", "double"] == 2
    assert samples["clpool_http_overloads_total",] == samples["clpool_network_version", "triple"] == 1


def test_a_client_that_leaves_frees_its_connection_and_its_request(server):
    assert ask(server, "/v2")[0] == 200
    with frozen(server), contextlib.closing(http.client.HTTPConnection(host(server))) as leaving:
        leaving.request("POST", INFER, json.dumps(request()))
        wait_until(lambda: server.statistics().outstanding)
        leaving.close()
        wait_until(lambda: server.statistics().outstanding == server.statistics().connections == 0)


def test_a_token_and_tls_guard_every_route(tmp_path, monkeypatch):
    authority, tls = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(tls)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "server.pem")
    monkeypatch.setenv("CLPOOL_TOKEN", "sesame")
    with serving(tls_certificate=str(tmp_path / "server.pem")) as server:
        for path, body in [("/v2", None), ("/v2/health/live", None), ("/metrics", None), (INFER, request())]:
            given = [{}, {"Authorization": "Bearer sésame"}, {"Authorization": "Bearer sesame"}]
            assert [ask(server, path, body, headers, tls)[0] for headers in given] == [401, 401, 200]


def test_a_surplus_connection_gets_503():
    with serving(max_connections=1, greeting_timeout=60) as server, socket.create_connection(host(server).split(":")):
        wait_until(lambda: server.statistics().connections == 1)
        assert ask(server, "/v2")[0] == 503


def test_stalled_connections_are_dropped():
    body = json.dumps(request(shape=[400_000, 4], data=None, parameters={"binary_data_size": 6_400_000})).encode()
    head = f"POST {INFER} HTTP/1.1\r\nHost: localhost\r\nInference-Header-Content-Length: {len(body)}\r\n"
    whole = f"{head}Content-Length: {len(body) + 6_400_000}\r\n\r\n".encode() + body + b"\x3f" * 6_400_000
    with serving(greeting_timeout=1, stall_timeout=1) as server, contextlib.ExitStack() as stack:

        def sending(data):
            connection = stack.enter_context(socket.create_connection(host(server).split(":"), timeout=60))
            connection.sendall(data)
            return connection

        silent, halfway, _deaf = sending(b""), sending(whole[:1000]), sending(whole)
        assert (silent.recv(1), halfway.recv(12)) == (b"", b"HTTP/1.1 408")
        wait_until(lambda: server.statistics().connections == 0)
        assert ask(server, INFER, request())[0] == 200


def test_a_drain_answers_the_request_in_progress():
    with serving() as server, ThreadPoolExecutor(1) as threads, triton.InferenceServerClient(host(server)) as idle:
        assert idle.is_server_live()
        with frozen(server):
            held = threads.submit(ask, server, INFER, request())
            wait_until(lambda: server.statistics().outstanding)
            server.drain()
            wait_until(lambda: server.statistics().connections == 1)
        assert held.result()[0] == 200
        server.join()
