"""The requests of a load test, and the answers that they should get."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from clpool.bench.load import Plan
from clpool.device.audit import finite_reference
from clpool.network.accuracy import TOLERANCE, Precision
from clpool.network.graph import FLOAT, Array, TensorSpec
from clpool.network.network import Network
from clpool.network.ties import tie_allowance

_REQUESTS = 16
_MOST_BYTES = 1 << 26  # of all the requests together
_REFERENCE_FLOPS = 1e11
# Promised errors are over many positions. One answer in half precision can be out by more, and a wrong one is by far.
_LIMITS: Mapping[Precision, float] = {"fp32": TOLERANCE["fp32"], "fp16": 5 * TOLERANCE["fp16"]}


def random_plan(inputs: Mapping[str, TensorSpec], rows: int, **fields: Any) -> Plan:
    """For a network of which only the inputs are known: sparse zeros and ones."""
    rng = np.random.default_rng(1)
    positions = {
        name: (rng.random((64, *spec.shape)) < 0.2).astype(np.uint8 if spec.dtype == FLOAT else spec.dtype)
        for name, spec in inputs.items()
    }
    return Plan([_pick(positions, picks) for picks in _draw(positions, rows)], **fields)


def checked_plan(network: Network, rows: int, precision: Precision, **fields: Any) -> Plan:
    """Each request is another draw from some positions whose answers are known."""
    count = int(np.clip(_REFERENCE_FLOPS // max(1, network._graph.flops), 4, 64))
    samples = network.sample_inputs(count, seed=1)
    answers = finite_reference(network, samples)
    positions = {name: narrowed(x) for name, x in samples.items()}
    draws, allowance = _draw(positions, rows), tie_allowance(network, samples, answers)
    requests, expected = ([_pick(arrays, picks) for picks in draws] for arrays in (positions, answers))
    return Plan(requests, expected=expected, tolerance=_LIMITS[precision], allowance=allowance, **fields)


def narrowed(array: Array) -> Array:
    """As an engine would send it: in uint8, where that holds its values."""
    narrow = array.astype(np.uint8)
    return narrow if array.dtype.kind == "f" and np.array_equal(narrow, array) else array


def _draw(positions: Mapping[str, Array], rows: int) -> Array:
    count = np.clip(_MOST_BYTES // (rows * sum(x[0].nbytes for x in positions.values())), 1, _REQUESTS)
    return np.random.default_rng(2).integers(len(next(iter(positions.values()))), size=(count, rows))


def _pick(arrays: Mapping[str, Array], picks: Array) -> dict[str, Array]:
    return {name: x[picks] for name, x in arrays.items()}
