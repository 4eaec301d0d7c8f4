"""`clpool serve --private`: a server that belongs to the program that started it."""

import contextlib
import os
from collections.abc import Iterator

import msgspec
import trio

from clpool.ipc import local
from clpool.serve.settings import ServerSettings
from clpool.transport.addresses import TOKEN_VARIABLE


class Parent:
    """It holds the other ends of standard input and output. The system closes them when it ends, however it does."""

    def __init__(self) -> None:
        # Nothing else in this process may use them. On Windows, a library that so much as looked at standard input
        # would wait for the read below.
        self._input, self._output = os.dup(0), os.dup(1)
        with open(os.devnull, "r+b") as nothing:
            os.dup2(nothing.fileno(), 0)
            os.dup2(nothing.fileno(), 1)

    def tell(self, address: str) -> None:
        with contextlib.suppress(OSError), open(self._output, "wb") as output:  # it may have gone already
            output.write(os.fsencode(address) + b"\n")

    async def cancel_when_gone(self, scope: trio.CancelScope) -> None:
        await trio.to_thread.run_sync(self._read_to_the_end, abandon_on_cancel=True)
        scope.cancel()

    def _read_to_the_end(self) -> None:
        with contextlib.suppress(OSError):
            while os.read(self._input, 4096):
                pass


@contextlib.contextmanager
def private_settings(settings: ServerSettings) -> Iterator[ServerSettings]:
    """It listens only where its own user can connect, so the tokens and ports meant for other servers are dropped."""
    os.environ.pop(TOKEN_VARIABLE, None)
    with local.private_path() as path:
        yield msgspec.structs.replace(
            settings,
            listen=[f"unix:{path}"],
            http="",
            token_file="",
            tls_certificate="",
            tls_key="",
            log_level="warning" if settings.log_level == "info" else settings.log_level,
        )
