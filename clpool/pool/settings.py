"""A pool's settings: the shipped defaults, under a user's TOML file, under arguments."""

import difflib
import os
import tomllib
from collections.abc import Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Annotated, Any, Literal, TypedDict, get_args, get_origin

import msgspec
import numpy as np

from clpool.compiler.targets import TargetName
from clpool.errors import RequestError, os_errors_as

FORMAT_VERSION = 1

Auto = Literal["auto"]
_Count = Annotated[int, msgspec.Meta(ge=1)]
_Natural = Annotated[int, msgspec.Meta(ge=0)]
_Seconds = Annotated[float, msgspec.Meta(gt=0)]


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    """config/default.toml explains each field, and alone holds the defaults."""

    devices: int | str | Annotated[list[int | str], msgspec.Meta(min_length=1)]
    queues: Annotated[int, msgspec.Meta(ge=1, le=16)] | Auto
    precision: Literal["auto", "fp32", "fp16"]
    kernels: TargetName
    max_batch: Annotated[int, msgspec.Meta(ge=1, le=1 << 16)] | Auto
    max_outstanding: _Count
    max_outstanding_bytes: _Count
    cache_bytes: _Natural
    seed: _Natural | Literal["random"]
    spin: Annotated[float, msgspec.Meta(ge=0, le=0.01)]
    start_timeout: _Seconds
    build_timeout: _Seconds
    batch_timeout: _Seconds
    restart_delay: Annotated[float, msgspec.Meta(ge=0)]
    max_failures: _Count
    quarantine_time: _Seconds
    audit_interval: _Seconds


class Options(TypedDict, total=False):
    """The same, as keyword arguments. None leaves a setting as it is."""

    config: str | os.PathLike[str] | None
    devices: int | str | Sequence[int | str] | None
    queues: int | Auto | None
    precision: str | None
    kernels: str | None
    max_batch: int | Auto | None
    max_outstanding: int | None
    max_outstanding_bytes: int | None
    cache_bytes: int | None
    seed: int | Literal["random"] | None
    spin: float | None
    start_timeout: float | None
    build_timeout: float | None
    batch_timeout: float | None
    restart_delay: float | None
    max_failures: int | None
    quarantine_time: float | None
    audit_interval: float | None


def read_settings(options: Options) -> Settings:
    """Raises RequestError, naming the file and the key, for anything unknown or out of range."""
    values = shipped("default.toml")["pool"]
    if (path := options.get("config")) is not None:
        values |= checked(read_file(path).get("pool", {}), Settings, f"{path}: ")
    values |= checked({key: value for key, value in options.items() if key != "config"}, Settings)
    return Settings(**values)


def shipped(name: str) -> dict[str, Any]:
    with os_errors_as(RequestError, f"cannot read clpool's own {name}"):
        return tomllib.loads((resources.files("clpool.config") / name).read_text("utf-8"))


def read_file(path: str | os.PathLike[str], tables: Sequence[str] = ("pool",)) -> dict[str, Any]:
    """The tables of a settings file, whose keys are still to be checked."""
    if not isinstance(path, str | os.PathLike):
        raise RequestError(f"expected config= to be the path of a TOML file, got {path!r}")
    try:
        document = tomllib.loads(Path(path).read_text("utf-8-sig"))
    except OSError as error:
        raise RequestError(f"{path}: cannot read the settings: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise RequestError(f"{path}: settings must be saved as UTF-8 ({error})") from None
    except tomllib.TOMLDecodeError as error:
        raise RequestError(f"{path}: not valid TOML: {error}") from None
    if (version := document.pop("version", FORMAT_VERSION)) != FORMAT_VERSION:
        raise RequestError(f"{path}: expected settings of version {FORMAT_VERSION}, got {version!r}")
    for key, value in document.items():
        if key not in tables or not isinstance(value, dict):
            expected = ", ".join(f"[{table}]" for table in tables)
            hint = "put it under [pool]" if key in Settings.__struct_fields__ else f"expected {expected}"
            raise RequestError(f"{path}: unknown key {key!r} at the top level; {hint}")
    return document


def checked(values: Mapping[str, Any], table: type[msgspec.Struct], source: str = "") -> dict[str, Any]:
    """Those that are not None, as fields of `table`. An error's message begins with `source`."""
    kinds = {field.name: field.type for field in msgspec.structs.fields(table)}
    fields = {}
    for key, value in values.items():
        if key not in kinds:
            close = difflib.get_close_matches(key.lower(), kinds, 1)
            hint = f"did you mean {close[0]!r}?" if close else f"expected one of {', '.join(kinds)}"
            raise RequestError(f"{source}unknown setting {key!r}; {hint}")
        if value is not None:
            try:
                fields[key] = msgspec.convert(value.item() if isinstance(value, np.generic) else value, kinds[key])
            except msgspec.ValidationError as error:
                raise RequestError(f"{source}{key} cannot be {value!r}: {error}{_words(kinds[key])}") from None
    return fields


def _words(kind: object) -> str:
    """The words that a setting takes, which msgspec's message leaves out."""
    options = [kind, *get_args(kind)]
    words = [repr(word) for option in options if get_origin(option) is Literal for word in get_args(option)]
    return f" (it takes {', '.join(words)})" if words else ""
