"""Marks the outputs of a position whose results cannot be trusted, so that the pool runs it again or refuses it.

A marked float output is NaN. Integers and bools have no NaN, so they are filled with the bytes of `_MARK`. A true
result of a byte or two matches those now and then, which costs it only a second run.
"""

from collections.abc import Sequence
from functools import reduce

import numpy as np

from clpool.network import layers
from clpool.network.graph import BOOL, FLOAT, Array, Graph, Tensor, constant

_MARK = np.frombuffer(bytes.fromhex("a55ac396e17bd2b4"), np.uint8)


def alarm_unless(sound: Tensor) -> Tensor:
    """An alarm is one float for a position: 0 where all is well, and otherwise NaN."""
    return any_alarm(layers.apply("where", sound, 0, np.nan))


def any_alarm(alarms: Tensor) -> Tensor:
    return layers.reduce("sum", alarms, range(alarms.rank)) if alarms.size > 1 else layers.reshape(alarms)


def with_marks(graph: Graph, alarms: Sequence[Tensor]) -> Graph:
    """The graph, with all outputs marked where any alarm is NaN. Its bool outputs become the same bytes as uint8.

    The alarms are computed first, in the order given.
    """
    if not alarms:
        return graph
    alarm = reduce(layers.add, alarms)

    def marked(y: Tensor) -> Tensor:
        if y.dtype == FLOAT:
            return layers.add(alarm, y)
        y = layers.cast(y, np.uint8) if y.dtype == BOOL else y
        mark = np.resize(_MARK, y.size * y.dtype.itemsize).view(y.dtype).reshape(y.shape)
        return layers.apply("where", layers.apply("equal", alarm, alarm), y, constant(mark))

    return Graph(graph.inputs, {name: marked(y) for name, y in graph.outputs.items()})


def marked_rows(output: Array) -> Array:
    """For each position of an integer or bool output, whether it is marked."""
    start = np.ascontiguousarray(output.reshape(len(output), -1)[:, : len(_MARK) // output.itemsize]).view(np.uint8)
    return np.asarray((start == _MARK[: start.shape[1]]).all(axis=1))
