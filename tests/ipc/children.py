"""What the tests' children run, and how the tests watch a process on any system."""

import os
import socket
import subprocess
import sys
import time

from clpool.ipc import system
from clpool.ipc.subprocess import unpack

SERVE = f"{__name__}:serve"


def serve(channel):
    while True:
        command, files = channel.receive_with_files()
        if command == "unpack":
            channel.send({name: array.sum() for name, array in unpack(files[0]).items()})
        elif command == "share":
            system.map_file(files[0], 1 << 20)[-5:] = b"hello"
            os.close(files[0])
            with socket.socket(fileno=files[1]) as connection:
                channel.send(connection.get_inheritable())
                connection.sendall(b"written")
        elif command == "environment":
            channel.send(dict(os.environ))
        elif command == "pid":
            channel.send(os.getpid())
        elif command == "hang":
            time.sleep(600)
        elif command == "hold the GIL":
            channel.send(os.getpid())
            sum(range(1 << 40))
        elif command == "raise":
            raise KeyError("last words")
        else:
            channel.send((command, os.environ["EXTRA"], "trio" in sys.modules))


def alive(pid):
    if sys.platform == "win32":
        import _winapi

        try:
            handle = _winapi.OpenProcess(_winapi.SYNCHRONIZE, False, pid)
        except OSError:
            return False
        running = _winapi.WaitForSingleObject(handle, 0) == _winapi.WAIT_TIMEOUT
        _winapi.CloseHandle(handle)
        return running
    if sys.platform == "linux":
        try:
            with open(f"/proc/{pid}/stat") as file:
                return file.read().rpartition(")")[2].split()[0] != "Z"
        except OSError:
            return False
    return subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True).stdout[:1] not in (b"", b"Z")


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
