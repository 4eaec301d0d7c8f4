"""Runs a function in a child process, where a driver may hang or crash without harm to the caller.

    with Child("some.module:main") as child:    # runs main(channel) there
        child.send(question)
        answer = child.receive(timeout=30)      # DeviceError if the child dies or stays silent

Messages are pickled: both ends are clpool's own. A child dies with its parent, and Ctrl-C at the terminal does not
reach it.
"""

import array
import contextlib
import errno
import io
import os
import pickle
import pkgutil
import socket
import struct
import subprocess
import sys
import threading
import traceback
from collections.abc import Mapping, Sequence
from typing import Any, BinaryIO, Self

import numpy as np

from clpool.errors import DeviceError
from clpool.ipc import system, windows
from clpool.network.arrays import in_memory_order

Files = Sequence[int | socket.socket]
"""Descriptors and sockets. On Windows a socket's number is not a descriptor, so sockets go as objects."""

_LENGTH = struct.Struct("<Q")
_MAX_FILES = 64
_ALIGNMENT = 64
_OUTPUT_TAIL = 1000  # bytes of a dead child's output that go into the error
_EXIT_SECONDS = 5
_ARGUMENTS = ["-P", "-m", "clpool.ipc.subprocess"]


def working_folder() -> str:
    """The working directory, or the root if that has been deleted."""
    try:
        return os.getcwd()
    except OSError:
        return os.sep


_FOLDER_AT_IMPORT = working_folder()  # what relative entries of sys.path meant when clpool was found


class ControlChannel:
    """Messages, with open files attached, over a stream socket. Any thread may send; one at a time may receive.

    `peer` is the process at the other end. Keep attached files open until it replies, or macOS may drop them.
    """

    def __init__(self, connection: socket.socket, peer: int = 0) -> None:
        self.socket = connection
        self._peer = peer
        self._sending = threading.Lock()

    def send(self, message: object, files: Files = ()) -> None:
        if sys.platform == "win32":
            message = message, [windows.export_file(file, self._peer) for file in files]
        body = pickle.dumps(message, protocol=5)
        data, sent = memoryview(_LENGTH.pack(len(body)) + body), 0
        with self._sending:
            if sys.platform != "win32" and files:  # not socket.send_fds, which drops its flags
                numbers = array.array("i", [file if isinstance(file, int) else file.fileno() for file in files])
                rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, numbers
                sent = self.socket.sendmsg([data[: _LENGTH.size]], [rights], system.SEND_FLAGS)
            self.socket.sendall(data[sent:], system.SEND_FLAGS)

    def receive(self) -> Any:
        """The next message. Raises EOFError once the other end is gone."""
        return self.receive_with_files()[0]

    def receive_with_files(self) -> tuple[Any, list[int]]:
        """The next message, and the numbers of its files, which the caller now owns and no child will inherit."""
        if sys.platform == "win32":
            message, exported = self._read_message(b"")
            return message, [windows.import_file(file) for file in exported]
        start, files, flags, _ = socket.recv_fds(self.socket, _LENGTH.size, _MAX_FILES)
        if flags & socket.MSG_CTRUNC:
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        for file in files:
            os.set_inheritable(file, False)
        return self._read_message(start), files

    def _read_message(self, start: bytes) -> Any:
        (length,) = _LENGTH.unpack(start + self._read(_LENGTH.size - len(start)))
        return pickle.loads(self._read(length))

    def _read(self, size: int) -> bytearray:
        data = bytearray(size)
        rest = memoryview(data)
        while rest:
            if not (count := self.socket.recv_into(rest)):
                raise EOFError
            rest = rest[count:]
        return data


class Child:
    """The parent's handle. `environment` goes on top of the present one, and `folder` is the working directory.

    A child may die with the thread that started it. With `any_thread` it lives as long as this process, and on Linux
    and macOS then gets SIGTERM a few seconds before it is killed.
    """

    def __init__(
        self,
        function: str,
        environment: Mapping[str, str] | None = None,
        *,
        folder: str | None = None,
        any_thread: bool = False,
    ) -> None:
        if _is_unclaimed_child():  # it would start copies of itself without end
            raise DeviceError("a frozen application must call clpool.freeze_support() before anything else")
        variables = {
            **os.environ,
            # NumPy's BLAS threads spin: they take a CPU device's cores, and beside it are many times slower than one.
            "OPENBLAS_NUM_THREADS": "1",
            "PYTHONPATH": os.pathsep.join(os.path.join(_FOLDER_AT_IMPORT, entry) for entry in sys.path),
            **(environment or {}),
        }
        self._parent = os.getpid()
        arguments = [*_ARGUMENTS, function, str(self._parent)]
        with contextlib.ExitStack() as undo:
            self._output = undo.enter_context(system.anonymous_file("output"))
            ours, theirs = system.socket_pair()
            undo.enter_context(ours)
            with theirs:
                self._native = system.Process(arguments, variables, folder, theirs, self._output, any_thread)
            undo.pop_all()
        self._process = self._native.popen
        self.pid = self._process.pid
        self.channel = ControlChannel(ours, self.pid)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def send(self, message: object, files: Files = (), timeout: float = 60) -> None:
        self.channel.socket.settimeout(timeout)
        try:
            self.channel.send(message, files)
        except TimeoutError:
            raise DeviceError(f"the process read nothing for {timeout:g} s") from None
        except OSError as error:
            if isinstance(error, ConnectionError) or self.ended:
                raise DeviceError(self.exit_reason()) from None
            raise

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
        # The status is 0 where the host ignores SIGCHLD, or has reaped the child itself.
        status = self._process.returncode
        ending = f"the process {system.describe_exit(status) if status else 'ended'}"
        tail = b""
        if size := os.fstat(self._output.fileno()).st_size:
            self._output.seek(max(0, size - _OUTPUT_TAIL))
            tail = self._output.read().strip()
        return f"{ending}, after printing {tail.decode(errors='replace')!r}" if tail else ending

    def terminate(self) -> None:
        """Send SIGTERM. On Windows this is `kill`."""
        if os.getpid() == self._parent:
            self._process.terminate()

    def kill(self) -> None:
        """Returns at once. A forked copy of this handle leaves the child alone."""
        if os.getpid() == self._parent:
            self._process.kill()

    def close(self, wait: bool = True) -> None:
        """Kill the child, and unless told otherwise see it gone."""
        self.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):  # stuck in the kernel, it is beyond anyone's reach
            self._process.wait(_EXIT_SECONDS if wait else 0)
        if os.getpid() == self._parent:
            self._native.close()
        self.channel.socket.close()
        self._output.close()


class _Packer(pickle.Pickler):
    def reducer_override(self, thing: Any) -> Any:
        """NumPy would put a strided array inside the pickle, of which each reader makes a copy."""
        if type(thing) is not np.ndarray or thing.flags.c_contiguous:
            return NotImplemented
        array, order = in_memory_order(thing)
        return np.transpose, (np.ascontiguousarray(array), order)


def pack(thing: object) -> BinaryIO:
    """`thing` in shared memory, for any number of processes to `unpack` without a copy of its arrays each."""
    file = system.anonymous_file("network")
    buffers: list[pickle.PickleBuffer] = []
    _Packer(body := io.BytesIO(), protocol=5, buffer_callback=buffers.append).dump(thing)
    pieces, end = {}, _ALIGNMENT
    for buffer in buffers:
        piece = pieces[end] = buffer.raw()
        end += _ALIGNMENT + len(piece) - len(piece) % _ALIGNMENT
    spans = [(start, start + len(piece)) for start, piece in pieces.items()]
    system.fill_file(file, {0: _LENGTH.pack(end), **pieces, end: pickle.dumps((body.getvalue(), spans))})
    return file


def unpack(descriptor: int) -> Any:
    """What `pack` stored, with read-only arrays. They keep the memory mapped, and no file open."""
    memory = system.map_to_read(descriptor)
    body, spans = pickle.loads(memory[_LENGTH.unpack_from(memory)[0] :])
    return pickle.loads(body, buffers=[memory[start:end] for start, end in spans])


def freeze_support() -> None:
    """Call this first in an application that is frozen, as with PyInstaller. Elsewhere it does nothing.

    clpool's child processes are then copies of the application. In those, this does their work and never returns.
    """
    if _is_unclaimed_child():
        del sys.argv[1 : 1 + len(_ARGUMENTS)]
        _main(*sys.argv[1:])


def _is_unclaimed_child() -> bool:
    """Python would have taken these arguments for itself, but a frozen application passes them on."""
    return sys.argv[1 : 1 + len(_ARGUMENTS)] == _ARGUMENTS


def _main(function: str, parent: str, guard: str) -> None:
    status = 0
    try:
        connection = system.enter_child(int(parent), guard)
        connection.setblocking(True)
        pkgutil.resolve_name(function)(ControlChannel(connection, int(parent)))
    except (EOFError, ConnectionError):
        pass
    except BaseException:
        traceback.print_exc()
        status = 1
    os._exit(status)  # an orderly exit would wait on a hung driver


if __name__ == "__main__":
    _main(*sys.argv[1:])
