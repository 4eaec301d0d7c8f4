"""Keeps plans beside the program binaries, so that neither a swap nor a later start lowers and plans again."""

import hashlib
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from importlib.resources import files
from importlib.resources.abc import Traversable

import msgspec

from clpool import __version__
from clpool.compiler.compile import Compiler, Planned
from clpool.compiler.plan import Plan, Schedule
from clpool.device.programs import Programs

_FORMAT = "plan 1"


def _contents(folder: Traversable) -> Iterator[bytes]:
    for entry in sorted(folder.iterdir(), key=lambda entry: entry.name) if folder.is_dir() else ():
        if entry.name.endswith((".py", ".pyc", ".cl")):
            yield entry.read_bytes()
        elif entry.name != "__pycache__":
            yield from _contents(entry)


# Taken at import, since the files may be replaced under a running process. A frozen application has only the kernels.
_SOURCE = hashlib.sha256(
    b"".join(text for name in ("compiler", "network", "kernels") for text in _contents(files(f"clpool.{name}")))
).hexdigest()


class _Stored(msgspec.Struct):
    sources: list[str]
    plan: Plan
    """Each launch has the number of its source in place of the text, which many of them share."""


def cached_plan(
    programs: Programs, compiler: Compiler, max_batch: int, tuning: Mapping[str, str], planned: Planned = lambda _: None
) -> Plan:
    """The plan with a schedule for every batch limit. The compiler must not have planned yet."""
    key = repr((_FORMAT, __version__, _SOURCE, compiler.key(), max_batch, sorted(tuning.items())))
    if stored := programs.recall(key):
        with suppress(ValueError, LookupError):
            return replace(_decode(stored), tensors=compiler.tensors)
    plan = compiler.plan(compiler.batch_limits(max_batch), tuning, planned)
    programs.remember(key, _encode(plan))
    return plan


def _encode(plan: Plan) -> bytes:
    numbers = {source: str(number) for number, source in enumerate(plan.sources())}
    return msgspec.msgpack.encode(_Stored(list(numbers), replace(_with_sources(plan, numbers), tensors=())))


def _decode(data: bytes) -> Plan:
    stored = msgspec.msgpack.decode(data, type=_Stored)
    return _with_sources(stored.plan, {str(number): sys.intern(source) for number, source in enumerate(stored.sources)})


def _with_sources(plan: Plan, new: Mapping[str, str]) -> Plan:
    schedules = (
        Schedule(schedule.limit, tuple(replace(launch, source=new[launch.source]) for launch in schedule.launches))
        for schedule in plan.schedules
    )
    return replace(plan, schedules=tuple(schedules))
