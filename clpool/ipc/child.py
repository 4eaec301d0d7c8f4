"""Runs a function in a child process, where a driver may hang or crash without harm to the caller.

    with Child("some.module:main") as child:    # runs main(channel) there
        child.send(question)
        answer = child.receive(timeout=30)      # DeviceError if the child dies or stays silent

Messages are pickled: both ends are clpool's own. A child dies with the thread that started it, and Ctrl-C at the
terminal does not reach it.
"""

import contextlib
import mmap
import os
import pickle
import pkgutil
import signal
import socket
import struct
import subprocess
import sys
import threading
import traceback
from collections.abc import Mapping, Sequence
from typing import Any, BinaryIO, Self

from clpool.errors import DeviceError
from clpool.ipc import system

_LENGTH = struct.Struct("<Q")
_MAX_FILES = 64
_ALIGNMENT = 64
_OUTPUT_TAIL = 1000  # bytes of a dead child's output that go into the error
_EXIT_SECONDS = 5


class Channel:
    """Messages, with open files attached, over a stream socket. Any thread may send; one at a time may receive."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self._sending = threading.Lock()

    def send(self, message: object, files: Sequence[int] = ()) -> None:
        body = pickle.dumps(message, protocol=5)
        data = _LENGTH.pack(len(body)) + body
        with self._sending:
            sent = socket.send_fds(self.socket, [data], files) if files else 0
            if sent < len(data):
                self.socket.sendall(memoryview(data)[sent:])

    def receive(self) -> Any:
        """The next message. Raises EOFError once the other end is gone."""
        return self.receive_with_files()[0]

    def receive_with_files(self) -> tuple[Any, list[int]]:
        """The next message, and descriptors that the caller now owns."""
        start, files, _, _ = socket.recv_fds(self.socket, _LENGTH.size, _MAX_FILES)
        (length,) = _LENGTH.unpack(start + self._read(_LENGTH.size - len(start)))
        return pickle.loads(self._read(length)), files

    def _read(self, size: int) -> bytearray:
        data = bytearray(size)
        rest = memoryview(data)
        while rest:
            if not (count := self.socket.recv_into(rest)):
                raise EOFError
            rest = rest[count:]
        return data


class Child:
    """The parent's handle. `environment` goes on top of the present one."""

    def __init__(self, function: str, environment: Mapping[str, str] | None = None) -> None:
        variables = {
            **os.environ,
            # NumPy's BLAS threads spin: they take a CPU device's cores, and beside it are many times slower than one.
            "OPENBLAS_NUM_THREADS": "1",
            "PYTHONPATH": os.pathsep.join(os.path.abspath(folder) for folder in sys.path),
            **(environment or {}),
        }
        self._parent = os.getpid()
        with contextlib.ExitStack() as undo:
            self._output = undo.enter_context(system.anonymous_file("output"))
            ours, theirs = socket.socketpair()
            undo.enter_context(ours)
            with theirs:
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-m", __name__, function, str(theirs.fileno()), str(self._parent)],
                    stdin=subprocess.DEVNULL,
                    stdout=self._output,
                    stderr=self._output,
                    pass_fds=[theirs.fileno()],
                    env=variables,
                    process_group=0,
                )
            undo.pop_all()
        self.channel = Channel(ours)
        self.pid = self._process.pid

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def send(self, message: object, files: Sequence[int] = (), timeout: float = 60) -> None:
        self.channel.socket.settimeout(timeout)
        try:
            self.channel.send(message, files)
        except TimeoutError:
            raise DeviceError(f"the process read nothing for {timeout:g} s") from None
        except ConnectionError:
            raise DeviceError(self.exit_reason()) from None

    def receive(self, timeout: float) -> Any:
        """The child's next message. After a DeviceError, the child is of no more use."""
        self.channel.socket.settimeout(timeout)
        try:
            return self.channel.receive()
        except TimeoutError:
            raise DeviceError(f"the process gave no answer within {timeout:g} s") from None
        except (EOFError, ConnectionError):
            raise DeviceError(self.exit_reason()) from None

    @property
    def ended(self) -> bool:
        return self._process.poll() is not None

    def exit_reason(self) -> str:
        """How a child that has hung up ended, with the last that it printed."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(0.1)
        match self._process.returncode:
            case None:
                ending = "the process ended"
            case code if code < 0:
                ending = f"the process was ended by signal {-code} ({signal.strsignal(-code)})"
            case code:
                ending = f"the process exited with status {code}"
        size = os.fstat(self._output.fileno()).st_size
        tail = os.pread(self._output.fileno(), _OUTPUT_TAIL, max(0, size - _OUTPUT_TAIL))
        return f"{ending}, after printing {tail.decode(errors='replace').strip()!r}" if tail.strip() else ending

    def kill(self) -> None:
        """Returns at once. A forked copy of this handle leaves the child alone."""
        if os.getpid() == self._parent:
            self._process.kill()

    def close(self, wait: bool = True) -> None:
        """Kill the child, and unless told otherwise see it gone."""
        self.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):  # stuck in the kernel, it is beyond anyone's reach
            self._process.wait(_EXIT_SECONDS if wait else 0)
        self.channel.socket.close()
        self._output.close()


def pack(thing: object) -> BinaryIO:
    """`thing` in shared memory, for any number of children to `unpack` without a copy of its arrays each."""
    file = system.anonymous_file("network")
    buffers: list[pickle.PickleBuffer] = []
    body = pickle.dumps(thing, protocol=5, buffer_callback=buffers.append)
    spans, end = [], _ALIGNMENT
    with open(file.fileno(), "wb", closefd=False) as writer:
        for buffer in buffers:
            writer.seek(end)
            size = writer.write(buffer.raw())
            spans.append((end, end + size))
            end += size + -size % _ALIGNMENT
        writer.seek(end)
        pickle.dump((body, spans), writer)
        writer.seek(0)
        writer.write(_LENGTH.pack(end))
    return file


def unpack(descriptor: int) -> Any:
    """What `pack` stored, with read-only arrays."""
    memory = memoryview(mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ))
    body, spans = pickle.loads(memory[_LENGTH.unpack_from(memory)[0] :])
    return pickle.loads(body, buffers=[memory[start:end] for start, end in spans])


def _main(function: str, descriptor: str, parent: str) -> None:
    status = 0
    try:
        system.die_with_parent(int(parent))
        os.set_inheritable(int(descriptor), False)  # or a linker that a driver starts would hide this process's death
        pkgutil.resolve_name(function)(Channel(socket.socket(fileno=int(descriptor))))
    except (EOFError, ConnectionError):
        pass
    except BaseException:
        traceback.print_exc()
        status = 1
    os._exit(status)  # an orderly exit would wait on a hung driver


if __name__ == "__main__":
    _main(*sys.argv[1:])
