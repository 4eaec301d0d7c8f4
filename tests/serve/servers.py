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
from concurrent.futures import Future

import trio

from clpool.pool.opening import open_core
from clpool.pool.settings import read_settings
from clpool.protocol import doorbell, frames, infer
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
                async with open_core(networks, read_settings(options)) as core:
                    self.server = Server(core, settings, listeners)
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
            service, shared = self.server.service, self.server._shared
            return {
                "bytes": service.memory.held,
                "connections": service.connections,
                "requests": len(service.dispatcher.requests),
                "positions": service.dispatcher.admission.rows + service.dispatcher.admission.backlog,
                "users": sum(model.users for model in service.dispatcher.models),
                "segments": len(shared.segments),
                "shared bytes": shared.used,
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
        self.segment = None
        if greet:
            self.greet()

    def greet(self):
        with contextlib.suppress(BrokenPipeError):  # a full server may have refused and hung up
            self.socket.sendall(frames.encode_hello(b""))
        kind, _, payload = self.receive()
        if kind == frames.Kind.ERROR:
            raise frames.decode_error(payload)
        self.limits, self.layouts = frames.decode_greeting(payload)

    def share_memory(self):
        """A RawSegment, which closes with this client. None if the server refuses."""
        self.socket.sendall(frames.encode_call(1, b'{"call": "negotiate", "features": ["shared_memory"]}'))
        assert self.receive()[0] == frames.Kind.REPLY
        self.socket.sendall(frames.encode_call(1, b'{"call": "share_memory"}'))
        data, files, _, _ = socket.recv_fds(self.socket, 1 << 16, 2)
        self._parser.feed(data)
        if self.receive()[0] == frames.Kind.REPLY:
            self.segment = RawSegment(*files)
        return self.segment

    def head(self, rows, **parameters):
        layout = self.layouts[0]
        return infer.make_head(layout, rows, b"\0" + b"\1" * len(layout.outputs), infer.Parameters(**parameters))

    def infer(self, number, x, **parameters):
        return frames.frame(frames.Kind.INFER, number, self.head(len(x), **parameters).encoded, x.tobytes())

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
        if self.segment is not None:
            self.segment.close()


class RawSegment:
    """A client's shared memory and doorbell, with none of a client's care."""

    def __init__(self, descriptor, bell):
        self.descriptor = descriptor
        self.memory = mmap.mmap(descriptor, 0)
        self.bell = socket.socket(fileno=bell)
        self.bell.settimeout(60)
        self._sizes = {}

    def place(self, offset, frame):
        """Writes the payload of an INFER, and returns the notice for it."""
        payload = frame[frames.HEADER.size :]
        self.memory[offset : offset + len(payload)] = payload
        self._sizes[offset] = len(payload)
        return doorbell.REQUEST.pack(offset, len(payload))

    def notice(self):
        """The server's next, or None once it has closed the doorbell."""
        with contextlib.suppress(ConnectionResetError):
            if data := self.bell.recv(doorbell.ANSWER.size):
                return doorbell.ANSWER.unpack(data)[0]
        return None

    def reply(self, offset):
        """Its kind and its payload."""
        start = doorbell.reply_offset(offset, self._sizes[offset]) + frames.HEADER.size
        size, kind, _ = frames.HEADER.unpack_from(self.memory, start - frames.HEADER.size)
        return kind, bytearray(self.memory[start : start + size])

    def close(self):
        self.bell.close()
        self.memory.close()
        os.close(self.descriptor)


def outcome(client, kind, payload, rows=1):
    """The Result or the Error in an answer to `client.infer`."""
    if kind == frames.Kind.ERROR:
        return frames.decode_error(payload)
    return infer.decode_result(payload, client.head(rows), single=False)
