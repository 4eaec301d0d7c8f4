"""What the tests' children run."""

import os
import socket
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
