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

import clpool
from clpool.protocol import frames, payloads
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
_VALUES += [[[1]], [None], {}, {"hex": "0"}, {"hex": "00"}, [{"hex": 1}], ["arenas"], [0] * 40]
_CALLS = ["negotiate", "describe", "statistics", "wait_ready", "clear_cache", "pin", "unpin", "swap", "remove"]


def altered(rng, data):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 5])):
        at = rng.randrange(1 + min(len(data), rng.choice([48, len(data)])))  # headers matter most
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

    def request(self, rng, client):
        """A record and its inputs, and the position that it asks for if it has no odd options."""
        position = rng.randrange(60)
        if rng.random() < 0.3:
            return client.encoded(1), self.inputs[position : position + 1], position
        options = json.dumps(odd_fields(rng, "symmetry", "seed", "key")).encode() if rng.random() < 0.6 else b""
        rows, timeout = rng.randrange(3), rng.choice([0, 0, 1e-9, 1e-3, np.inf])
        record = client.encoded(rows, options=options, timeout=timeout, flags=rng.randrange(2))
        return record, self.inputs[position : position + rows], None

    def frames(self, rng, client):
        """With sound headers. Also gives what each id should be answered with, as `request` does."""
        stream, wanted = b"", {}
        for number in range(1, _REQUESTS + 1):
            if rng.random() < 0.2:
                call = {"call": rng.choice(_CALLS), **odd_fields(rng, "network", "version", "features")}
                payload = frames.encode_call(0, json.dumps(call).encode())[HEADER.size :]
                stream += frames.frame(Kind.CALL, number, rng.choice([payload, altered(rng, payload)]))
                wanted[number] = None
            else:
                record, x, wanted[number] = self.request(rng, client)
                payload = record + x.tobytes()
                if wanted[number] is None and rng.random() < 0.6:
                    payload = altered(rng, payload)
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
            _finish_with(rng, client, altered(rng, self.frames(rng, client)[0]))  # and now the headers too

    def shared_memory(self, rng):
        with RawClient(self.server.address) as client:
            arena, stream, wanted = client.share_memory(_REQUESTS * _REGION), b"", {}
            for offset in range(0, _REQUESTS * _REGION, _REGION):
                record, x, wanted[offset] = self.request(rng, client)
                if wanted[offset] is None and rng.random() < 0.6:
                    record = altered(rng, record)
                arena.place(offset, x)
                stream += frames.frame(Kind.INFER_SHARED, arena.base + offset, record)
                if rng.random() < 0.2:
                    stream += frames.frame(Kind.CANCEL, arena.base + (cancelled := rng.choice(list(wanted))))
                    wanted[cancelled] = None
                if record[4:8] != len(x).to_bytes(4, "little"):  # it may run over into the next regions
                    break
            if rng.random() < 0.2:
                stream += frames.frame(Kind.UNMAP, arena.base)
            spoiled = [offset for offset, position in wanted.items() if position is None]
            with _scribbling(random.Random(rng.random()), arena.memory, spoiled):
                _send_in_pieces(rng, client.socket, stream)
                for offset, answer in arena.outcomes(len(wanted)).items():
                    if (position := wanted.pop(offset)) is not None:
                        self.check(answer, position)
                _finish_with(rng, client, self.arena_frames(rng, client, arena) + altered(rng, stream))

    def arena_frames(self, rng, client, arena):
        """With sound headers, for regions that overlap, and for arenas that come and go."""
        stream = rng.choice([b"", payloads.encode_map(rng.choice(_WORDS))])
        for offset in rng.sample(range(0, _REQUESTS * _REGION + 1024, 64), _REQUESTS):
            stream += frames.frame(Kind.INFER_SHARED, arena.base + offset, self.request(rng, client)[0])
            if rng.random() < 0.1:
                kind = rng.choice([Kind.CANCEL, Kind.UNMAP])
                stream += frames.frame(kind, arena.base + rng.choice([offset, 1 << 32, -(1 << 32)]))
        return stream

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


def _finish_with(rng, client, data):
    with contextlib.suppress(ConnectionError):
        _send_in_pieces(rng, client.socket, data)
        client.socket.shutdown(socket.SHUT_WR)
        while client.receive() is not None:
            pass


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
        server = ServerProcess(NETWORK, "--config", Path(folder, "server.toml"))
        stack.push(lambda _, error, __: error and error.add_note("".join(server.lines)))
        stack.enter_context(server)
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
        wait_until(lambda: Path(f"/proc/{pid}/maps").read_text().count("memfd:clpool-client") <= 1)  # the bystander's
        rise = _status(pid, "VmHWM") - peak
        assert rise < MORE_MEMORY
        server.process.terminate()
        assert server.process.wait(60) == 0
    faults = [line for line in server.lines if json.loads(line)["level"] == "error" or "python_warning" in line]
    assert not faults, faults[0]
    return answers, rise
