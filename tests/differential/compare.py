"""Compares ONNX Runtime, the NumPy reference and a device on one random model."""

import numpy as np
import onnxruntime

import clpool
from clpool.network.accuracy import TOLERANCE, error
from clpool.network.arrays import suspect_rows
from clpool.network.masks import maskable_outputs
from tests.differential.graphs import RandomModel

ROUNDING = {"fp32": 2e-6, "fp16": 2e-3}
"""About what a few layers' rounding comes to, relative to their values."""


def differences(seed, run=None, precision="fp32", operators=8):
    """What disagrees, and how many outputs were compared. `run(network, inputs)` gives a device's outputs."""
    case = RandomModel(seed, operators)
    data = case.model.SerializeToString()
    network = clpool.load(data)
    inputs = {name: case.inputs[name] for name in network.inputs}
    expected = network.reference(inputs)
    found, compared = [], 0
    for who, actual, kind in answers(case, data, network, inputs, run, precision):
        for name, rows in comparable(case, network, inputs, expected, kind).items():
            # In fp16 a large position may overflow, provided that it shows: the pool then runs it again.
            rows = rows & ~(overflowed(network, actual) & large(case) & (kind == "fp16"))
            for part in (rows & large(case), rows & ~large(case)):  # or the large ones would set the scale for all
                if part.any():
                    compared += 1
                    if (off := distance(actual[name][part], expected[name][part], kind)) > TOLERANCE[kind]:
                        found.append(f"seed {seed}: {who} is {off:.2g} from the reference in {name} ({kind})")
    return found, compared


def answers(case, data, network, inputs, run, precision):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    results = onnxruntime.InferenceSession(data, options).run(list(network.outputs), case.inputs)
    yield "ONNX Runtime", dict(zip(network.outputs, results, strict=True)), "fp32"
    if run:
        yield "the device", run(network, inputs), precision


def large(case):
    return (np.arange(case.rows) % 2 == 1) & (case.scale > 1)


def overflowed(network, actual):
    maskable = maskable_outputs(network._graph)
    return np.any([suspect_rows(y, name in maskable) for name, y in actual.items()], axis=0)


def distance(actual, expected, precision):
    """Integers must be equal. In fp16, a few numbers near zero are not held to their own small size."""
    if expected.dtype.kind != "f":
        return np.inf if (actual != expected).any() else 0
    return error(np.append(actual, [1]), np.append(expected, [1]), precision)


def comparable(case, network, inputs, expected, precision):
    """By output, the positions at which no rounding of the board or of the weights would move the answer much."""
    rng, steady = np.random.default_rng(0), {name: np.ones(case.rows, bool) for name in expected}

    def jittered(x):
        return x * (1 + ROUNDING[precision] * rng.standard_normal(x.shape)).astype(np.float32)

    for _ in range(3):
        weights = {name: jittered(w) for name, w in network.weights.items() if w.ndim > 1 and w.min() < 0}
        moved = network.with_weights(weights).reference(inputs | {"x0": jittered(inputs["x0"])})
        for name, y in expected.items():
            steady[name] &= [
                distance(a, b, precision) < TOLERANCE[precision] / 2 for a, b in zip(moved[name], y, strict=True)
            ]
    return steady
