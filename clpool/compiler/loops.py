"""Writes a sequence of calls with its repeats as loops: a deep tower then builds as fast as a shallow one."""

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import NamedTuple

_MAX_PERIOD = 32
_MIN_LOOKUP_REPEATS = 4


class Call(NamedTuple):
    form: str
    """C, with {} for each argument."""
    arguments: tuple[str | int, ...]
    """A number, such as the offset of some weights, may step through a loop."""


def roll(calls: Sequence[Call]) -> list[str]:
    """Lines of C. Calls that repeat on other buffers, as like heads do, make a loop that looks its arguments up."""
    lines = []
    for single, loops in groupby(_loops(calls, _steps_evenly, 2), lambda loop: len(loop) == 1):
        found = list(loops)
        if single:
            found = _loops([loop[0][0] for loop in found], lambda *_: True, _MIN_LOOKUP_REPEATS)
        lines += [line for loop in found for line in _write(loop)]
    return lines


def _loops(
    calls: Sequence[Call], allowed: Callable[[Call, Call, Call, int], bool], fewest: int
) -> list[list[Sequence[Call]]]:
    """The calls as loops, each a list of its turns. A call that is in no loop is a loop of one turn."""

    def turns(start: int, period: int) -> int:
        end = start + period
        while end < len(calls):
            turn, place = divmod(end - start, period)
            first, second = calls[start + place], calls[start + period + place]
            if calls[end].form != first.form or not allowed(first, second, calls[end], turn):
                break
            end += 1
        return count if (count := (end - start) // period) >= fewest else 1

    loops, at = [], 0
    while at < len(calls):
        counts = {period: turns(at, period) for period in range(1, _MAX_PERIOD + 1)}
        period = max(counts, key=lambda p: (counts[p] - 1) * p)
        loops.append([calls[at + turn * period :][:period] for turn in range(counts[period])])
        at += period * counts[period]
    return loops


def _steps_evenly(first: Call, second: Call, later: Call, turn: int) -> bool:
    pairs = zip(first.arguments, second.arguments, strict=True)
    return later.arguments == tuple(
        a + (b - a) * turn if isinstance(a, int) and isinstance(b, int) else a for a, b in pairs
    )


def _write(turns: Sequence[Sequence[Call]]) -> list[str]:
    body = [
        calls[0].form.format(*map(_by_turn, zip(*(call.arguments for call in calls), strict=True)))
        for calls in zip(*turns, strict=True)
    ]
    if len(turns) == 1:
        return body
    return [f"ROLLED for (long block = 0; block < {len(turns)}; block++) {{", *(f"    {line}" for line in body), "}"]


def _by_turn(values: Sequence[str | int]) -> str:
    """An expression that has each value in turn."""
    if len(set(values)) == 1:
        return str(values[0])
    first, second = values[:2]
    if isinstance(first, int) and isinstance(second, int):
        step = second - first
        if all(value == first + step * turn for turn, value in enumerate(values)):
            return f"{first} + block * {step}"
    return "(" + "".join(f"block == {turn} ? {value} : " for turn, value in enumerate(values[:-1])) + f"{values[-1]})"
