"""Real servers for tests: on a thread of this process, or as the command."""

import contextlib
import json
import mmap
import os
import queue
import socket
import subprocess
import tempfile
import threading
from collections import Counter
from concurrent.futures import Future

import trio

from clpool.api.record import Record
from clpool.api.signature import Signature
from clpool.pool.opening import open_session
from clpool.pool.settings import read_settings
from clpool.protocol import frames, payloads
from clpool.serve.listeners import open_listeners
from clpool.serve.server import Server
from clpool.serve.settings import ServerSettings, server_settings
from tests.cli.command import COMMAND


class ServerThread:
    """Options are those of the pool and of the server. It listens on a Unix socket unless told otherwise."""

    def __init__(self, networks, clock=None, **options):
        self._clock = clock
        own = {key: options.pop(key) for key in ServerSettings.__struct_fields__ if key in options}
        self._folder = tempfile.TemporaryDirectory()  # a socket's path must be short
        settings = server_settings(**{"listen": [f"unix:{self._folder.name}/s"], **own})
        self._started = Future()
        self._scope = trio.CancelScope()
        self._thread = threading.Thread(target=self._run, args=(networks, settings, {"devices": "numpy", **options}))
        self._failure = None
        self._thread.start()
        try:
            self._started.result()
        except BaseException:
            self._thread.join()
            self._folder.cleanup()
            raise

    def _run(self, networks, settings, options):
        async def serve():
            self._token = trio.lowlevel.current_trio_token()
            with self._scope, open_listeners(settings) as listeners:
                self.addresses = list(map(str, listeners.sockets))
                self.address = self.addresses[0]
                async with open_session(networks, read_settings(options)) as pool:
                    self.server = Server(pool, settings, listeners)
                    self._started.set_result(None)
                    await self.server.run()

        try:
            trio.run(serve, clock=self._clock)
        except BaseException as error:
            if self._started.done():
                self._failure = error
            else:
                self._started.set_exception(error)

    def call(self, function):
        """On the server's thread."""
        answer = Future()
        self._token.run_sync_soon(lambda: answer.set_result(function()))
        return answer.result(60)

    def statistics(self):
        return self.call(self.server.service.statistics)

    def holdings(self):
        """What the server keeps for its clients, where that is not zero."""

        def count():
            service = self.server.service
            return {
                "bytes": service.memory.held,
                "connections": service.connections,
                "requests": len(service.dispatcher.requests),
                "positions": service.dispatcher.admission.rows + service.dispatcher.admission.backlog,
                "users": sum(model.users for model in service.dispatcher.models),
                "regions": len(service.core.gateway.regions),
                "shared bytes": service.shared.used,
            }

        return {what: number for what, number in self.call(count).items() if number}

    def drain(self):
        self._token.run_sync_soon(self.server.stopping.set)

    def join(self):
        self._thread.join(60)
        assert not self._thread.is_alive()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with contextlib.suppress(trio.RunFinishedError):
            self._token.run_sync_soon(self._scope.cancel)
        self.join()
        self._folder.cleanup()
        if self._failure is not None:
            raise self._failure


class ServerProcess:
    """`clpool serve` with these arguments, once it listens."""

    def __init__(self, *arguments, **environment):
        command = [*COMMAND, "serve", "--log-format", "json", *map(str, arguments)]
        self.process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env={**os.environ, **environment})
        self.lines, self._events = [], queue.SimpleQueue()
        self._reader = threading.Thread(target=self._read)
        self._reader.start()
        try:
            self.addresses = self.expect("listening")["addresses"]
        except BaseException:
            self.__exit__()
            raise
        self.address = self.addresses[0]

    def _read(self):
        for line in self.process.stderr:
            self.lines.append(line)
            self._events.put(line)
        self._events.put("")

    def expect(self, event):
        while True:
            line = self._events.get(timeout=90)
            assert line.startswith("{"), "".join(self.lines)
            if (record := json.loads(line))["event"] == event:
                return record

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        self._reader.join()
        self.process.stderr.close()


class RawClient:
    """Speaks frames, well formed or not, on a blocking Unix socket."""

    def __init__(self, address, greet=True):
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.settimeout(60)
        try:
            self.socket.connect(address.removeprefix("unix:"))
        except OSError:
            self.socket.close()
            raise
        self._parser = frames.Parser(dict.fromkeys(frames.Kind, 1 << 30))
        self.arenas = []
        if greet:
            self.greet()

    def greet(self):
        with contextlib.suppress(BrokenPipeError):  # a full server may have refused and hung up
            self.socket.sendall(frames.encode_hello(b""))
        kind, _, payload = self.receive()
        if kind == frames.Kind.ERROR:
            raise frames.decode_error(payload)
        self.limits, self.layouts = frames.decode_greeting(payload)

    def share_memory(self, size=1 << 20):
        """A RawArena, which closes with this client. None if the server refuses."""
        self.socket.sendall(frames.encode_call(1, b'{"call": "negotiate", "features": ["arenas"]}'))
        assert self.receive()[0] == frames.Kind.REPLY
        self.socket.sendall(payloads.encode_map(size))
        data, files, _, _ = socket.recv_fds(self.socket, 1 << 16, 1)
        self._parser.feed(data)
        kind, base, _ = self.receive()
        assert kind == frames.Kind.MAP
        if not base:
            return None
        self.arenas.append(RawArena(self, base, *files))
        return self.arenas[-1]

    def record(self, rows):
        """For all the outputs of the first network, whose input is in its own type."""
        layout = self.layouts[0]
        model = Signature(layout.inputs, layout.outputs)
        return Record(model, model.region(b"\0" + model.all_outputs, rows), layout.outputs, False, {})

    def encoded(self, rows, **parameters):
        header = self.record(rows).region.header
        return payloads.encode_record(self.layouts[0], rows, header, payloads.Parameters(**parameters))

    def infer(self, number, x, **parameters):
        return frames.frame(frames.Kind.INFER, number, self.encoded(len(x), **parameters), x.tobytes())

    def receive(self):
        """The next frame, or None at the end of the stream."""
        while (frame := self._parser.next_frame()) is None:
            if not (data := self.socket.recv(1 << 16)):
                return None
            self._parser.feed(data)
        return frame

    def error(self):
        kind, number, payload = self.receive()
        assert kind == frames.Kind.ERROR
        return number, frames.decode_error(payload)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()
        for arena in self.arenas:
            arena.close()


class RawArena:
    """A client's shared memory, with none of a client's care."""

    def __init__(self, client, base, descriptor):
        self.base, self.descriptor = base, descriptor
        self.memory = mmap.mmap(descriptor, 0)
        self.client = client
        self._rows, self._errors = {}, {}

    def place(self, offset, x, **parameters):
        """Writes a request's input, and returns the frame for it."""
        self.memory[offset : offset + x.nbytes] = x.tobytes()
        self._rows[offset] = len(x)
        return frames.frame(frames.Kind.INFER_SHARED, self.base + offset, self.client.encoded(len(x), **parameters))

    def outcomes(self, count):
        """By offset and in the order of their DONEs, the Result or the Error of the next so many requests."""
        found = {}
        while len(found) < count:
            kind, number, payload = self.client.receive()
            if kind == frames.Kind.ERROR:
                assert number not in self._errors
                self._errors[number] = frames.decode_error(payload)
                continue
            version, addresses = payloads.decode_done(payload)
            for address in addresses:
                offset = address - self.base
                assert offset not in found
                found[offset] = self._errors.pop(address, None) or self._read(offset, version)
        return found

    def _read(self, offset, version):
        with memoryview(self.memory) as memory:
            return self.client.record(self._rows.get(offset, 1)).read(memory, offset, version)

    def close(self):
        self.memory.close()
        os.close(self.descriptor)


def count_frames(monkeypatch):
    """From now on, how many frames of each kind this process reads. A run of like INFER_SHAREDs counts once."""
    seen, next_frame = Counter(), frames.Parser.next_frame

    def counting(parser):
        if (frame := next_frame(parser)) is not None:
            seen[frame[0]] += 1
        return frame

    monkeypatch.setattr(frames.Parser, "next_frame", counting)
    return seen


def outcome(client, kind, payload, rows=1):
    """The Result or the Error in an answer to `client.infer`."""
    if kind == frames.Kind.ERROR:
        return frames.decode_error(payload)
    return payloads.decode_result(payload, client.record(rows))
