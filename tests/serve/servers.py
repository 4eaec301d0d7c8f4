"""Real servers for tests: on a thread of this process, or as the command."""

import contextlib
import json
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
from clpool.protocol import frames, infer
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
        self.socket.connect(address.removeprefix("unix:"))
        self._parser = frames.Parser(dict.fromkeys(frames.Kind, 1 << 30))
        if greet:
            self.socket.sendall(frames.encode_hello(b""))
            self.limits, self.layouts = frames.decode_greeting(self.receive()[2])

    def infer(self, number, x, **parameters):
        layout = self.layouts[0]
        choices = b"\0" + b"\1" * len(layout.outputs)
        head = infer.make_head(layout, len(x), choices, infer.Parameters(**parameters))
        return frames.frame(frames.Kind.INFER, number, head.encoded, x.tobytes())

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
