"""Where tuned choices are kept: those shipped in config/, and those that `clpool tune` found on this machine.

A tuning maps a tuning key to the name of a candidate. The compiler ignores a name that it does not offer, so no
tuning, however stale or edited, can make a network compute anything else.
"""

import hashlib
from collections.abc import Iterator, Mapping
from functools import cache
from importlib.resources import files
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Literal

import msgspec

from clpool.device.disk import cache_folder
from clpool.errors import Error
from clpool.files import write_atomically
from clpool.network.graph import Graph


class Key(msgspec.Struct, frozen=True):
    device: str
    """With its driver's version."""
    family: str
    precision: str
    kernels: str
    network: str

    @property
    def path(self) -> Path:
        return cache_folder() / "tunings" / f"{_digest(msgspec.json.encode(self))}.json"


class _Stored(msgspec.Struct):
    version: Literal[1]
    key: Key
    choices: dict[str, str]


class _ForDevices(msgspec.Struct):
    names: list[str]
    family: str
    choices: dict[str, str]


class _Shipped(msgspec.Struct):
    version: Literal[1]
    devices: list[_ForDevices] = []


def shipped(key: Key) -> dict[str, str]:
    choices: dict[str, str] = {}
    for entry in msgspec.toml.decode((files("clpool.config") / "tunings.toml").read_bytes(), type=_Shipped).devices:
        if entry.family == key.family and any(name in key.device for name in entry.names):
            choices |= entry.choices
    return choices


def stored(key: Key) -> dict[str, str]:
    """Nothing where there is no file, or a damaged one, or one of a later version."""
    try:
        return msgspec.json.decode(key.path.read_bytes(), type=_Stored).choices
    except (OSError, ValueError):
        return {}


def store(key: Key, choices: Mapping[str, str]) -> None:
    document = msgspec.json.format(msgspec.json.encode(_Stored(1, key, dict(choices))))
    try:
        write_atomically(key.path, document + b"\n")
    except OSError as error:
        advice = "set CLPOOL_CACHE to a folder that can be written"
        raise Error(f"cannot save a tuning in {key.path.parent}: {error.strerror}; {advice}") from None


def signature(graph: Graph) -> str:
    """The same for networks that differ in their weights alone."""
    return _digest(repr([(tensor.op, tensor.shape) for tensor in graph.tensors if not tensor.static]).encode())


@cache
def kernel_digest() -> str:
    def sources(folder: Traversable) -> Iterator[bytes]:
        for entry in sorted(folder.iterdir(), key=lambda entry: entry.name):
            yield from sources(entry) if entry.is_dir() else [entry.read_bytes()] if entry.name.endswith(".cl") else []

    return _digest(b"".join(sources(files("clpool.kernels"))))


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:24]
