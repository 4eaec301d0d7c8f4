"""The JSON in the protocol: calls other than evaluation, and a request's rarer options."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

import msgspec
import numpy as np

from clpool.errors import RequestError

T = TypeVar("T")

NO_SWAP = "the server does not let clients change its networks; it needs --allow-swap, and on a port a token"

ARENAS, METADATA, VERSIONS = "arenas", "metadata", "versions"
FEATURES = (ARENAS, METADATA, VERSIONS, "wait_ready")


class Call(msgspec.Struct, omit_defaults=True, forbid_unknown_fields=True):
    call: Literal[
        "negotiate",
        "statistics",
        "wait_ready",
        "clear_cache",
        "pin",
        "unpin",
        "swap",
        "add",
        "remove",
        "describe",
        "download",
    ]
    network: str | None = None
    version: int | None = None
    """What to unpin."""
    label: Annotated[str, msgspec.Meta(max_length=1024)] = "the network sent"
    """What messages and the network's description call a file. It is never opened."""
    weights: dict[str, list[int]] | None = None
    """For a swap of some weights: their shapes, in the order of the float32 data."""
    graph: dict[str, Any] | None = None
    """For a network that has no file. With neither this nor `weights`, the data are a file's contents."""
    parts: "list[tuple[int, Call]] | None" = None
    """For a swap of several networks at once: the size of each one's data, and its call."""
    path: str | None = None
    """For a private server: a file that it is to read, in place of the data."""
    board: int | tuple[int, int] | None = None
    outputs: list[str] | None = None
    shapes: dict[str, list[int]] | None = None
    """For "add" of a file: the options of `load`."""
    temporary: bool = False
    """For "add": the network goes once all the connections that added it so have ended."""
    features: list[str] | None = None
    """For "negotiate": the extensions that the client knows."""


class Description(msgspec.Struct):
    """The reply to "describe" and "add"."""

    network: str
    version: int
    id: int
    digest: str
    precision: str
    batch_size: int
    max_batch: int
    device: str
    description: str
    inputs: list[dict[str, Any]]
    outputs: list[dict[str, Any]]
    metadata: dict[str, Any]


class _Bytes(msgspec.Struct, forbid_unknown_fields=True):
    hex: str


_Scalar = int | float | str | bool | None


class _Options(msgspec.Struct, forbid_unknown_fields=True):
    """The pool checks the values. Nesting is refused here, since it would take many times its size in memory."""

    symmetry: _Scalar | list[_Scalar] = None
    seed: _Scalar = None
    key: _Scalar | _Bytes | list[_Scalar | _Bytes] = None


def decode(document: bytes | bytearray | memoryview, kind: type[T], what: str) -> T:
    try:
        return msgspec.json.decode(document, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise RequestError(f"cannot read {what}: {error}") from None


def encode_options(options: Mapping[str, Any]) -> bytes:
    """Their values are left for the server to check."""
    given = {name: _plain(options[name]) for name in _Options.__struct_fields__ if options.get(name) is not None}
    try:
        return msgspec.json.encode(given) if given else b""
    except (TypeError, ValueError) as error:
        raise RequestError(f"cannot send the options {list(given)}: {error}") from None


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple | range):
        return [_plain(item) for item in value]
    return {"hex": value.hex()} if isinstance(value, bytes) else value


def decode_options(document: bytes) -> dict[str, Any]:
    options = decode(document, _Options, "the request's options")
    given = {name: value for name, value in msgspec.structs.asdict(options).items() if value is not None}
    if options.key is not None:
        given["key"] = [_key(key) for key in (options.key if isinstance(options.key, list) else [options.key])]
    return given


def _key(key: _Scalar | _Bytes) -> _Scalar | bytes:
    try:
        return bytes.fromhex(key.hex) if isinstance(key, _Bytes) else key
    except ValueError:
        raise RequestError('expected each key to be a string, an integer or {"hex": digits}') from None
