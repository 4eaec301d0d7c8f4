"""Addresses and tokens, and the sockets that listen and connect."""

import contextlib
import hmac
import ipaddress
import os
import socket
import ssl
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import trio

from clpool.errors import RequestError
from clpool.ipc import local, system
from clpool.protocol.frames import MAX_TOKEN_BYTES

TOKEN_VARIABLE = "CLPOOL_TOKEN"
SCHEMES = ("unix:", "tcp://", "tls://")

_BACKLOG = 4096
_OTHER_FILES = 1024
_SEND_BUFFER_BYTES = 1 << 18  # most frames go in one write, and few can grow old there under overload
_KEEPALIVE_SECONDS = 30
_SECRET_SECONDS = 30


class Address(NamedTuple):
    scheme: str
    host: str
    """Or a Unix socket's path."""
    port: int = 0
    secret: bytes = b""
    """What clients send first, once a unix: address is listening on Windows."""

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"unix:{self.host}" if self.scheme == "unix" else f"{self.scheme}://{host}:{self.port}"

    @property
    def secure(self) -> bool:
        return self.scheme in ("tls", "https")


def parse_address(text: str) -> Address:
    if isinstance(text, str) and text.startswith(SCHEMES) and "\0" not in text:
        scheme, rest = text.split(":", 1)
        if scheme != "unix":
            return parse_host(scheme, rest[2:])
        if rest:
            return Address(scheme, rest)
    raise RequestError(f"expected an address like unix:PATH, tcp://HOST:PORT or tls://HOST:PORT, got {text!r}")


def anchored(text: str) -> str:
    """A client's address, so that it means the same after a change of directory. A socket's path has to be short."""
    if (address := parse_address(text)).scheme == "unix":
        with contextlib.suppress(OSError):  # the working directory has been deleted
            if len(os.fsencode(path := os.path.join(os.getcwd(), address.host))) <= local.MAX_PATH_BYTES:
                return f"unix:{path}"
    return text


def parse_host(scheme: str, text: str) -> Address:
    with contextlib.suppress(ValueError):
        parts = urlsplit(f"//{text}")
        if parts.hostname and parts.port is not None and parts.netloc == text and "@" not in text:
            return Address(scheme, parts.hostname, parts.port)
    raise RequestError(f"expected HOST:PORT, such as 127.0.0.1:7700 or [::1]:7700, got {text!r}")


def is_loopback(host: str) -> bool:
    """For a numeric address."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def read_token(file: str | os.PathLike[str] | None, given: str | None = None) -> bytes:
    """From `file`, or `given`, or the environment. Empty where there is none. No message ever holds it."""
    if file is None:
        token = os.fsencode(os.environ.get(TOKEN_VARIABLE, "") if given is None else given).strip()
    else:
        try:
            with Path(file).open("rb") as opened:
                token = opened.read(2 * MAX_TOKEN_BYTES).strip()
        except OSError as error:
            raise RequestError(f"{file}: cannot read the token: {error.strerror}") from None
        if not token:
            raise RequestError(f"{file}: the token file is empty")
    if len(token) > MAX_TOKEN_BYTES or not all(0x20 < byte < 0x7F for byte in token):
        raise RequestError(f"expected a token of at most {MAX_TOKEN_BYTES} ASCII characters, without spaces")
    return token


@contextlib.contextmanager
def listening(address: Address, has_token: bool) -> Iterator[tuple[Address, socket.socket]]:
    """A listening socket, and its address with the port that it got."""
    with contextlib.ExitStack() as cleanup:
        try:
            if address.scheme == "unix":
                listener, secret = local.listen(address.host, _BACKLOG, cleanup)
                address = address._replace(secret=secret)
            else:
                found = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
                family, _, _, _, place = min(found)  # IPv4, where a name has both kinds
                if not has_token and not is_loopback(str(place[0])):
                    raise RequestError(
                        f"other machines can reach {address}, so it needs a token: give --token-file, or set"
                        f" ${TOKEN_VARIABLE}"
                    )
                listener = cleanup.enter_context(socket.create_server(place, family=family, backlog=_BACKLOG))
                address = address._replace(port=listener.getsockname()[1])
        except (OSError, UnicodeError) as error:
            raise RequestError(f"cannot listen on {address}: {_reason(error)}") from None
        yield address, listener


def allow_files(connections: int) -> None:
    """The usual limit of 1,024 open files is a soft one."""
    system.allow_files(connections + _OTHER_FILES)


def prepare(stream: trio.SocketStream) -> None:
    system.suppress_sigpipe(stream.socket)
    if stream.socket.family in (socket.AF_INET, socket.AF_INET6):
        system.keep_alive(stream.socket, _KEEPALIVE_SECONDS)  # to notice a machine that vanishes without closing
    else:  # TCP sizes its own buffer
        stream.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)


async def check_secret(address: Address, stream: trio.SocketStream) -> None:
    """Raises PermissionError unless a new connection starts with the address's secret, if it has one."""
    received = b""
    with trio.move_on_after(_SECRET_SECONDS):
        while (missing := len(address.secret) - len(received)) and (part := await stream.receive_some(missing)):
            received += part
    if not hmac.compare_digest(received, address.secret):
        raise PermissionError(f"{address} is open to its owner only")


class WithoutSigpipe(trio.abc.Stream):
    """For TLS to write to. trio's own stream would kill a host that has restored SIGPIPE's default."""

    def __init__(self, stream: trio.SocketStream) -> None:
        self.stream = stream

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        rest = memoryview(data)
        try:
            while rest:
                rest = rest[await self.stream.socket.send(rest, system.SEND_FLAGS) :]
        except OSError as error:
            raise trio.BrokenResourceError from error

    async def wait_send_all_might_not_block(self) -> None:
        await self.stream.wait_send_all_might_not_block()

    async def receive_some(self, max_bytes: int | None = None) -> bytes | bytearray:
        return await self.stream.receive_some(max_bytes)

    async def aclose(self) -> None:
        await self.stream.aclose()


async def open_stream(address: Address, context: ssl.SSLContext | None) -> trio.abc.Stream:
    if address.scheme == "unix":
        stream = await _open_local_stream(local.locate(address.host))
    else:
        stream = await trio.open_tcp_stream(address.host, address.port)
    prepare(stream)
    if context is None:
        return stream
    return trio.SSLStream(WithoutSigpipe(stream), context, server_hostname=address.host, https_compatible=True)


async def _open_local_stream(endpoint: local.Endpoint) -> trio.SocketStream:
    with contextlib.ExitStack() as undo:
        connection = undo.enter_context(trio.socket.socket(endpoint.family))
        await connection.connect(endpoint.place)
        stream = trio.SocketStream(connection)
        if endpoint.secret:
            await stream.send_all(endpoint.secret)
        undo.pop_all()
    return stream


def _reason(error: BaseException) -> str:
    return getattr(error, "strerror", None) or str(error)


def explain(error: BaseException) -> str:
    """The first cause of a failure to connect, which trio wraps."""
    while True:
        if isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        elif error.__cause__ is not None:
            error = error.__cause__
        else:
            return _reason(error)
