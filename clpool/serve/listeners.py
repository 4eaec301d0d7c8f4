"""The sockets that a server listens on."""

import contextlib
import importlib.util
import socket
import ssl
from collections.abc import Callable, Iterator
from typing import NamedTuple

from clpool.errors import RequestError
from clpool.serve.settings import ServerSettings
from clpool.transport import addresses
from clpool.transport.addresses import Address


class Listeners(NamedTuple):
    """Listening sockets, and what guards them."""

    sockets: dict[Address, socket.socket]
    token: bytes
    tls: ssl.SSLContext | None
    close: Callable[[], object]


@contextlib.contextmanager
def open_listeners(settings: ServerSettings) -> Iterator[Listeners]:
    """This comes before the pool opens, so that a mistake shows at once, and early clients wait their turn."""
    wanted = [addresses.parse_address(text) for text in settings.listen]
    if settings.http:
        if not (importlib.util.find_spec("hypercorn") and importlib.util.find_spec("starlette")):
            raise RequestError("--http needs hypercorn and starlette: install clpool with its `http` extra")
        wanted.append(addresses.parse_host("https" if settings.tls_certificate else "http", settings.http))
    if not wanted:
        raise RequestError("there is nowhere to listen: give --listen unix:PATH, --listen tcp://HOST:PORT or --http")
    if bool(settings.tls_certificate or settings.tls_key) != any(address.secure for address in wanted):
        raise RequestError("a tls:// address needs --tls-certificate, and a certificate needs tls:// or --http")
    token = addresses.read_token(settings.token_file or None)
    tls = _tls_context(settings) if any(address.secure for address in wanted) else None
    with contextlib.ExitStack() as stack:
        sockets = dict(stack.enter_context(addresses.listening(address, bool(token))) for address in wanted)
        yield Listeners(sockets, token, tls, stack.close)


def _tls_context(settings: ServerSettings) -> ssl.SSLContext:
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(settings.tls_certificate, settings.tls_key or None, password="")
    except OSError as error:
        raise RequestError(f"cannot load the certificate {settings.tls_certificate} with its key: {error}") from None
    return context
