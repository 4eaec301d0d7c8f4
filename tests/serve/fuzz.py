"""Sends altered requests to a server of its own, over each transport, while a bystander checks its answers.

Each round follows from its seed. A round fails if a request is not answered exactly once, if an unaltered one is
answered wrongly, or if the server takes a minute over anything.
"""

import contextlib
import http.client
import json
import random
import resource
import socket
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from clpool.protocol.doorbell import DECLINED, REQUEST

import clpool
from clpool.protocol import frames
from clpool.protocol.frames import HEADER, Kind
from tests.pool.helpers import wait_until
from tests.serve.servers import RawClient, ServerProcess, outcome

NETWORK = "builtin:go3-1x4"  # it has symmetries
SETTINGS = """
[pool]
devices = "numpy"
cache_bytes = 100_000
[server]
listen = ["unix:s"]
http = "127.0.0.1:0"
max_request_bytes = 1_048_576
"""
MORE_ADDRESS_SPACE = 256 << 20
MORE_MEMORY = 64 << 20

_REGION = 1 << 13
_REQUESTS = 24
_WORDS = [0, 1, 2, 63, 64, 255, 1 << 16, 1 << 20, (1 << 31) - 1, 1 << 31, (1 << 32) - 1, 0x7FC00000, 0x7F7FFFFF]
_VALUES = [
    None,
    True,
    -1,
    0,
    3,
    9,
    2**63,
    10**30,
    0.5,
    1e300,
    "",
    "all",
    "random",
    "default",
    "\ud800",
    [],
    [1],
    [1, 2],
]
_VALUES += [[[1]], [None], {}, {"hex": "0"}, {"hex": "00"}, [{"hex": 1}], ["shared_memory"], [0] * 40]
_CALLS = ["negotiate", "share_memory", "statistics", "wait_ready", "clear_cache", "pin", "unpin", "swap", "remove"]


def altered(rng, data):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 5])):
        at = rng.randrange(1 + min(len(data), rng.choice([48, len(data)])))  # heads matter most
        match rng.randrange(6):
            case 0 | 1:
                data[at : at + 1] = rng.randbytes(1)
            case 2 | 3:
                data[at & ~3 : (at & ~3) + 4] = rng.choice(_WORDS).to_bytes(4, "little")
            case 4:
                del data[at : at + rng.choice([1, 8, len(data)])]
            case 5:
                data[at:at] = rng.choice([b"[", b"]", b",", b"[],", b"null,", b"-", b"e999", rng.randbytes(8)])
    return bytes(data)


def odd_fields(rng, *names):
    return {name: rng.choice(_VALUES) for name in names if rng.random() < 0.4}


class Fuzzer:
    def __init__(self, server):
        self.server = server
        network = clpool.load(NETWORK)
        self.inputs = network.sample_inputs(64)["planes"].astype(np.float32)
        self.expected = network.reference(self.inputs)

    def check(self, result, position):
        assert not isinstance(result, clpool.Error), result
        for name, expected in self.expected.items():
            np.testing.assert_allclose(result[name], expected[position : position + 1], atol=1e-4)

    def payload(self, rng, client):
        """An INFER's, and the position that it asks for if it is unaltered."""
        position, kind = rng.randrange(60), rng.randrange(4)
        if kind == 0:
            return client.infer(0, self.inputs[position : position + 1])[HEADER.size :], position
        options = json.dumps(odd_fields(rng, "symmetry", "seed", "key")).encode() if kind > 1 else b""
        head = client.head(rows := rng.randrange(3), options=options, timeout=rng.choice([0, 0, 1e-9, np.inf]))
        payload = head.encoded + self.inputs[position : position + rows].tobytes()
        return payload if kind == 2 else altered(rng, payload), None

    def frames(self, rng, client):
        """With sound headers. Also gives what each id should be answered with, as `payload` does."""
        stream, wanted = b"", {}
        for number in range(1, _REQUESTS + 1):
            if rng.random() < 0.2:
                call = {"call": rng.choice(_CALLS), **odd_fields(rng, "network", "version", "features")}
                payload = frames.encode_call(0, json.dumps(call).encode())[HEADER.size :]
                stream += frames.frame(Kind.CALL, number, rng.choice([payload, altered(rng, payload)]))
                wanted[number] = None
            else:
                payload, wanted[number] = self.payload(rng, client)
                stream += frames.frame(Kind.INFER, number, payload)
            if rng.random() < 0.2:
                stream += frames.frame(Kind.CANCEL, cancelled := rng.randint(1, number))
                wanted[cancelled] = None
        return stream, wanted

    def socket(self, rng):
        with RawClient(self.server.address) as client:
            stream, wanted = self.frames(rng, client)
            _send_in_pieces(rng, client.socket, stream)
            while wanted:
                kind, number, payload = client.receive()
                if kind != Kind.GREETING and (position := wanted.pop(number)) is not None:
                    self.check(outcome(client, kind, payload), position)
            with contextlib.suppress(ConnectionError):  # and now the headers too
                _send_in_pieces(rng, client.socket, altered(rng, self.frames(rng, client)[0]))
                client.socket.shutdown(socket.SHUT_WR)
                while client.receive() is not None:
                    pass

    def shared_memory(self, rng):
        with RawClient(self.server.address) as client:
            segment, notices, wanted = client.share_memory(), b"", {}
            for offset in range(0, _REQUESTS * _REGION, _REGION):
                payload, wanted[offset] = self.payload(rng, client)
                notices += segment.place(offset, frames.frame(Kind.INFER, 0, payload or b"\0"))
                if rng.random() < 0.2:
                    notices += REQUEST.pack(cancelled := rng.choice(list(wanted)), 0)
                    wanted[cancelled] = None
            spoiled = [offset for offset, position in wanted.items() if position is None]
            with _scribbling(random.Random(rng.random()), segment.memory, spoiled):
                _send_in_pieces(rng, segment.bell, notices)
                while wanted:
                    notice = segment.notice()
                    if (position := wanted.pop(notice & ~DECLINED)) is not None:
                        self.check(outcome(client, *segment.reply(notice)), position)
                with contextlib.suppress(ConnectionError):
                    _send_in_pieces(rng, segment.bell, altered(rng, notices) + rng.randbytes(rng.choice([0, 64])))
                    segment.bell.shutdown(socket.SHUT_WR)
                    while segment.notice() is not None:
                        pass

    def http(self, rng):
        host = self.server.addresses[1].split("//")[1]
        with contextlib.closing(http.client.HTTPConnection(host, timeout=60)) as client:
            for _ in range(_REQUESTS // 4):
                x, binary = self.inputs[: rng.randrange(3)].astype(int), rng.random() < 0.3
                tensor = {"name": "planes", "shape": x.shape, "datatype": "INT64"}
                tensor |= {"parameters": {"binary_data_size": x.nbytes}} if binary else {"data": x.tolist()}
                request = {"inputs": [tensor], "parameters": {}}
                places = [(tensor, [*tensor]), (request, ["id", "outputs"])]
                place, names = rng.choice([*places, (request["parameters"], ["symmetry", "seed", "cache", "timeout"])])
                place |= odd_fields(rng, *names)
                document = json.dumps(request).encode()
                document = rng.choice([document, altered(rng, document)])
                headers = {"Inference-Header-Content-Length": len(document)}
                client.request("POST", "/v2/models/default/infer", document + x.tobytes() * binary, headers)
                response = client.getresponse()
                answer = json.loads(response.read())
                assert response.status in (200, 400, 413, 504), answer

    def run(self, transport, seeds):
        for seed in seeds:
            try:
                getattr(self, transport)(random.Random(seed))
            except Exception as error:
                error.add_note(f"over {transport}, with seed {seed}")
                raise


def _send_in_pieces(rng, connection, data):
    while data:
        size = rng.choice([1, 7, 500, len(data)])
        connection.sendall(data[:size])
        data = data[size:]


@contextlib.contextmanager
def _scribbling(rng, memory, offsets):
    """Changes the requests at these offsets while the server reads them."""

    def scribble():
        while offsets and not done.wait(1e-4):
            at = rng.choice(offsets) + 4 * rng.randrange(rng.choice([10, 200]))
            memory[at : at + 4] = rng.choice(_WORDS).to_bytes(4, "little")

    done = threading.Event()
    with ThreadPoolExecutor(1) as thread:
        scribbler = thread.submit(scribble)
        try:
            yield
        finally:
            done.set()
        scribbler.result()


def _status(pid, field):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith(field))


def fuzz(seeds, transports=("socket", "shared_memory", "http")):
    """Raises at the first fault. Returns the bystander's answers, and the rise in the server's peak memory."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        Path(folder, "server.toml").write_text(SETTINGS)
        server = stack.enter_context(ServerProcess(NETWORK, "--config", Path(folder, "server.toml")))
        pool = stack.enter_context(clpool.BlockingClient(server.address, reconnect=0))
        fuzzer, pid, answers = Fuzzer(server), server.process.pid, 0
        resource.prlimit(pid, resource.RLIMIT_AS, (_status(pid, "VmSize") + MORE_ADDRESS_SPACE, resource.RLIM_INFINITY))
        peak = _status(pid, "VmHWM")
        with ThreadPoolExecutor(len(transports)) as threads:
            runs = [threads.submit(fuzzer.run, transport, seeds) for transport in transports]
            while not all(run.done() for run in runs):
                position = answers % len(fuzzer.inputs)
                fuzzer.check(pool.forward(fuzzer.inputs[position : position + 1], timeout=60, cache=False), position)
                answers += 1
            for run in runs:
                run.result()
        wait_until(lambda: (now := pool.statistics()).outstanding + now.backlog == 0 and now.connections == 2)
        assert pool.statistics().workers[0].restarts == 0
        rise = _status(pid, "VmHWM") - peak
        assert rise < MORE_MEMORY
        server.process.terminate()
        assert server.process.wait(60) == 0
    faults = [line for line in server.lines if json.loads(line)["level"] == "error" or "python_warning" in line]
    assert not faults, faults[0]
    return answers, rise
