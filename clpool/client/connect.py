"""How a client reaches a server: its options, the greeting, and the one call that needs no session."""

import ssl
from collections.abc import Sequence
from typing import NamedTuple, TypedDict, Unpack

import msgspec
import trio

from clpool.api.statistics import ServerStatistics
from clpool.errors import PoolClosed, RequestError
from clpool.protocol import calls, frames
from clpool.protocol.calls import Call
from clpool.protocol.frames import Kind, Layout, Limits, ProtocolError
from clpool.transport import addresses
from clpool.transport.addresses import Address
from clpool.transport.channel import BROKEN, Channel

GREETING_SECONDS = 30.0

_FEATURES = [calls.ARENAS, calls.METADATA, calls.VERSIONS]
_STATISTICS_SECONDS = 30.0
_SERVER_LIMITS: dict[int, int] = {
    Kind.GREETING: 1 << 24,
    Kind.RESULT: (1 << 32) - 1,
    Kind.ERROR: 1 << 16,
    Kind.REPLY: (1 << 32) - 1,
    Kind.MAP: 1 << 16,
    Kind.DONE: 1 << 24,
}


class ClientOptions(TypedDict, total=False):
    token: str | None
    """By default, $CLPOOL_TOKEN."""
    tls: ssl.SSLContext | None
    """For a tls:// address. By default the system's authorities are trusted, or $SSL_CERT_FILE.

    A client that is given a context cannot be pickled.
    """
    reconnect: float
    """Seconds that requests wait for a lost server to come back before they end with PoolClosed. By default 30."""


class Route(NamedTuple):
    address: Address
    token: bytes
    tls: ssl.SSLContext | None
    reconnect: float

    def __repr__(self) -> str:
        return f"<route to {self.address}>"  # without the token


def route_to(address: str, **options: Unpack[ClientOptions]) -> Route:
    if unknown := sorted(options.keys() - ClientOptions.__optional_keys__):
        raise RequestError(f"expected options among {list(ClientOptions.__annotations__)}, got {unknown}")
    parsed = addresses.parse_address(addresses.anchored(address))
    tls, reconnect = options.get("tls"), options.get("reconnect", 30.0)
    if not isinstance(tls, ssl.SSLContext | None):
        raise RequestError(f"expected tls= to be an ssl.SSLContext, got {tls!r}; a tls:// address is enough for TLS")
    if not isinstance(token := options.get("token"), str | None):
        raise RequestError(f"expected token= to be a string, got {type(token).__name__}")
    if tls is not None and not parsed.secure:
        raise RequestError(f"tls= is for a tls:// address, and {parsed} would not be encrypted")
    if not (isinstance(reconnect, int | float) and reconnect >= 0):
        raise RequestError(f"expected reconnect= to be 0 seconds or more, got {reconnect!r}")
    if parsed.secure and tls is None:
        tls = ssl.create_default_context()
    return Route(parsed, addresses.read_token(None, token), tls, reconnect)


class ServerLink(NamedTuple):
    channel: Channel
    limits: Limits
    layouts: list[Layout]
    features: Sequence[str] = ()
    """The extensions that both ends know."""

    async def aclose(self) -> None:
        self.channel.close_files()
        await trio.aclose_forcefully(self.channel.stream)


async def dial(route: Route, seconds: float, negotiate: bool = True) -> ServerLink:
    """Raises PoolClosed if there is no server, or what the server refused the connection with."""
    stream = None
    try:
        with trio.fail_after(seconds):
            stream = await addresses.open_stream(route.address, route.tls)
            channel = Channel(stream, _SERVER_LIMITS)
            try:
                await channel.write_all(frames.encode_hello(route.token))
            except (trio.BrokenResourceError, ConnectionError):
                # A full server may have sent its refusal and hung up. Under TLS, this error holds the cause.
                if route.tls:
                    raise
            kind, _, payload = await channel.receive()
            if kind == Kind.ERROR:
                refusal = frames.decode_error(payload)
                raise type(refusal)(f"{route.address} refused the connection: {refusal}")
            if kind != Kind.GREETING:
                raise ProtocolError(f"expected a GREETING, got a {Kind(kind).name}")
            link = ServerLink(channel, *frames.decode_greeting(payload))
            if negotiate:
                link = await _negotiate(link)
        stream = None
        return link
    except trio.TooSlowError:
        raise PoolClosed(f"cannot connect to {route.address}: no greeting came within {seconds:.3g} s") from None
    except ProtocolError as error:
        raise PoolClosed(f"{route.address} is not a clpool server that this client can use: {error}") from None
    except (*BROKEN, UnicodeError) as error:
        raise PoolClosed(f"cannot connect to {route.address}: {addresses.explain(error)}") from None
    finally:
        if stream is not None:
            await trio.aclose_forcefully(stream)


class _Negotiated(msgspec.Struct):
    features: list[str]


async def _negotiate(link: ServerLink) -> ServerLink:
    await link.channel.write_all(frames.encode_call(1, msgspec.json.encode(Call("negotiate", features=_FEATURES))))
    while (frame := await link.channel.receive())[0] == Kind.GREETING:
        link = link._replace(layouts=frames.decode_greeting(frame[2])[1])
    if frame[0] != Kind.REPLY:
        raise EOFError(str(frames.decode_error(frame[2])))
    return link._replace(features=calls.decode(frame[2], _Negotiated, "the REPLY").features)


async def first_dial(route: Route, negotiate: bool = True) -> ServerLink:
    return await dial(route, max(route.reconnect, GREETING_SECONDS), negotiate)


async def ask_statistics(route: Route) -> ServerStatistics:
    channel = (await first_dial(route, negotiate=False)).channel
    try:
        with trio.fail_after(_STATISTICS_SECONDS):
            await channel.write_all(frames.encode_call(1, msgspec.json.encode(Call("statistics"))))
            while (frame := await channel.receive())[0] == Kind.GREETING:
                pass
    except BROKEN as error:
        raise PoolClosed(f"{route.address} gave no statistics: {addresses.explain(error) or 'timed out'}") from None
    finally:
        await trio.aclose_forcefully(channel.stream)
    if frame[0] == Kind.ERROR:
        raise frames.decode_error(frame[2])
    return calls.decode(frame[2], ServerStatistics, "the server's statistics")
