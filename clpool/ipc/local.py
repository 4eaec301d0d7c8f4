"""What a unix:PATH address is on each system: a place that only its owner can connect to.

On Linux and macOS it is a Unix socket with mode 0600. Python has no Unix sockets on Windows, so there the server
listens on a loopback port, and PATH is a port file that only its owner can read. It holds one line:

    clpool 1 PORT SECRET

1 is the format's version. A client sends the 32 characters of SECRET before anything else.
"""

import contextlib
import errno
import os
import re
import secrets
import shutil
import socket
import stat
import sys
import tempfile
from collections.abc import Iterator
from typing import NamedTuple

if sys.platform == "win32":
    from clpool.ipc import windows_files

MAX_PATH_BYTES = 103  # of a Unix socket on macOS; Linux takes 107

_LOOPBACK = "127.0.0.1"
_PORT_FILE = re.compile(rb"clpool 1 (\d{1,5}) ([0-9a-f]{32})\n")
_PORT_FILE_BYTES = 64
_TAKEN = "another server is listening there"
_NOT_A_SOCKET = "the path exists, and is not a socket"


class Endpoint(NamedTuple):
    family: socket.AddressFamily
    place: str | tuple[str, int]
    secret: bytes = b""


@contextlib.contextmanager
def private_path() -> Iterator[str]:
    """A path to listen on, in a new folder that only this user can enter, and that is removed afterwards."""
    parent = tempfile.gettempdir()
    longest = os.path.join(parent, "clpool-12345678", "socket")
    if sys.platform != "win32" and len(os.fsencode(longest)) > MAX_PATH_BYTES:
        parent = "/tmp"
    folder = tempfile.mkdtemp(prefix="clpool-", dir=parent)
    try:
        yield os.path.join(folder, "socket")
    finally:
        shutil.rmtree(folder, ignore_errors=True)


if sys.platform == "win32":

    def listen(path: str, backlog: int, cleanup: contextlib.ExitStack) -> tuple[socket.socket, bytes]:
        """A listening socket, and the secret that its clients must send. `cleanup` closes it, and removes the path."""
        with contextlib.suppress(FileNotFoundError):
            if windows_files.has_writer(path):
                raise OSError(_TAKEN)
            if not _PORT_FILE.fullmatch(windows_files.read_start(path, _PORT_FILE_BYTES)):
                raise OSError(_NOT_A_SOCKET)
            os.unlink(path)  # only a power cut leaves one
        listener = cleanup.enter_context(socket.socket())
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_EXCLUSIVEADDRUSE, 1)
        listener.bind((_LOOPBACK, 0))
        listener.listen(backlog)
        secret = secrets.token_hex(16).encode()
        port_file = cleanup.enter_context(windows_files.create_private(path))
        port_file.write(b"clpool 1 %d %s\n" % (listener.getsockname()[1], secret))
        return listener, secret

    def locate(path: str) -> Endpoint:
        found = _PORT_FILE.fullmatch(windows_files.read_start(path, _PORT_FILE_BYTES))
        if not found or not windows_files.has_writer(path):  # once its server has gone, the port may be anybody's
            raise ConnectionRefusedError(errno.ECONNREFUSED, "no server is listening there")
        return Endpoint(socket.AF_INET, (_LOOPBACK, int(found[1])), found[2])

else:

    def listen(path: str, backlog: int, cleanup: contextlib.ExitStack) -> tuple[socket.socket, bytes]:
        with contextlib.suppress(FileNotFoundError):
            if not stat.S_ISSOCK(os.lstat(path).st_mode):
                raise OSError(_NOT_A_SOCKET)
            with socket.socket(socket.AF_UNIX) as probe:
                probe.setblocking(False)
                if (answer := probe.connect_ex(path)) != errno.ECONNREFUSED:
                    raise OSError(_TAKEN if answer in (0, errno.EAGAIN) else os.strerror(answer))
            os.unlink(path)
        listener = cleanup.enter_context(socket.socket(socket.AF_UNIX))
        listener.bind(path)
        cleanup.callback(_unlink_if_ours, os.path.abspath(path), os.lstat(path))
        os.chmod(path, 0o600)  # nobody can connect before `listen`
        listener.listen(backlog)
        return listener, b""

    def locate(path: str) -> Endpoint:
        return Endpoint(socket.AF_UNIX, path)

    def _unlink_if_ours(path: str, ours: os.stat_result) -> None:
        with contextlib.suppress(FileNotFoundError):
            if os.path.samestat(os.lstat(path), ours):
                os.unlink(path)
