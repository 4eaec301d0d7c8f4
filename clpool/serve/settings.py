"""A server's settings: the shipped defaults, under a user's TOML file, under the command line."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, cast

import msgspec

from clpool.errors import RequestError
from clpool.formats import load
from clpool.network.builtin import PREFIX
from clpool.network.network import Network
from clpool.pool.opening import DEFAULT_NAME
from clpool.pool.settings import Options, Settings, checked, read_file, read_settings, shipped

NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,63}")

_Count = Annotated[int, msgspec.Meta(ge=1)]
_Bytes = Annotated[int, msgspec.Meta(ge=1, le=1 << 31)]
_Seconds = Annotated[float, msgspec.Meta(gt=0)]
_FILES = ("token_file", "tls_certificate", "tls_key")


class ServerSettings(msgspec.Struct, frozen=True, kw_only=True):
    """config/server.toml explains each field, and alone holds the defaults."""

    listen: list[str]
    http: str
    token_file: str
    tls_certificate: str
    tls_key: str
    allow_swap: bool
    watch: bool
    watch_interval: _Seconds
    log_format: Literal["console", "json"]
    log_level: Literal["debug", "info", "warning", "error"]
    max_connections: _Count
    max_request_bytes: _Bytes
    max_swap_bytes: _Bytes
    max_held_bytes: _Count
    max_shared_bytes: Annotated[int, msgspec.Meta(ge=0)]
    max_http_requests: _Count
    greeting_timeout: _Seconds
    stall_timeout: _Seconds
    drain_timeout: _Seconds


class NetworkFile(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The arguments of `clpool.load`."""

    file: str
    board: int | tuple[int, int] | None = None
    outputs: list[str] | None = None
    shapes: dict[str, list[int]] | None = None

    def load(self) -> Network:
        return load(self.file, board=self.board, outputs=self.outputs, shapes=self.shapes)


def check_name(name: str | None) -> str:
    if name is None or not NAME.fullmatch(name):
        raise RequestError(f"expected a network name of up to 64 letters, digits, '_', '.' and '-', got {name!r}")
    return name


def server_settings(**changes: Any) -> ServerSettings:
    return ServerSettings(**shipped("server.toml")["server"] | checked(changes, ServerSettings))


def read_configuration(
    config: Path | None, networks: Mapping[str, NetworkFile], server: Mapping[str, Any], pool: Options
) -> tuple[dict[str, NetworkFile], ServerSettings, Settings]:
    """None in `server` or `pool` leaves a setting as it is. Paths in the file are relative to the file."""
    listed: dict[str, NetworkFile] = {}
    for_server: dict[str, Any] = {}
    for_pool: dict[str, Any] = {}
    if config is not None:
        tables = read_file(config, ["networks", "server", "pool"])
        for name, entry in tables.get("networks", {}).items():
            listed[name] = _network_file(config, name, entry)
        for_server = checked(tables.get("server", {}), ServerSettings, f"{config}: in [server], ")
        for_server |= {key: str(config.parent / file) for key in _FILES if (file := for_server.get(key))}
        for_server["listen"] = [
            f"unix:{config.parent / text[5:]}" if text.startswith("unix:") else text
            for text in for_server.get("listen", [])
        ]
        for_pool = checked(tables.get("pool", {}), Settings, f"{config}: in [pool], ")
    for_server |= checked(server, ServerSettings)
    if not (listed := {**listed, **networks}) and not for_server.get("allow_swap"):
        raise RequestError(
            "there is no network to serve: name one, list some under [networks] in --config, or let clients add"
            " theirs with --allow-swap"
        )
    for_pool |= {key: value for key, value in pool.items() if value is not None}
    return listed, server_settings(**for_server), read_settings(cast(Options, for_pool))


def _network_file(config: Path, name: str, entry: object) -> NetworkFile:
    try:
        check_name(name)
        found = msgspec.convert({"file": entry} if isinstance(entry, str) else entry, NetworkFile)
    except (RequestError, msgspec.ValidationError) as error:
        raise RequestError(f"{config}: in [networks], {name!r}: {error}") from None
    if found.file.startswith(PREFIX):
        return found
    return msgspec.structs.replace(found, file=str(config.parent / found.file))


def name_networks(
    arguments: Sequence[str],
    board: int | tuple[int, int] | None,
    outputs: list[str] | None = None,
    shapes: dict[str, list[int]] | None = None,
) -> dict[str, NetworkFile]:
    """From `[NAME=]NET` arguments. Unnamed, a lone network is "default", and one of several has its file's name."""
    networks: dict[str, NetworkFile] = {}
    for argument in arguments:
        name, _, file = argument.partition("=")
        if not file or not NAME.fullmatch(name):
            file = argument
            name = DEFAULT_NAME if len(arguments) == 1 else Path(file.removeprefix(PREFIX)).name.split(".")[0]
        if not NAME.fullmatch(name):
            raise RequestError(f"{name!r} is not a valid network name; give the network another, as in NAME={file}")
        if name in networks:
            raise RequestError(f"two networks are called {name!r}; give them different names, as in NAME={file}")
        networks[name] = NetworkFile(file, board, outputs, shapes)
    return networks
