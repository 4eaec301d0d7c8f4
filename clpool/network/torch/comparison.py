"""Compares a network with the module that it stands for, on a few positions."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
import torch

from clpool.errors import NetworkError, RequestError
from clpool.network.graph import FLOAT, Array
from clpool.network.interface import NetworkLike
from clpool.network.torch.arrays import to_array
from clpool.network.torch.call import Call
from clpool.network.torch.probe import Layout, another_position
from clpool.network.torch.substitutes import Substitutes

_TOLERANCE, _HALF_TOLERANCE = 1e-2, 1e-1
"""A module on a GPU multiplies in TF32. The second is for a module in fp16 or bf16."""
_NUDGES = 8


class Sample(NamedTuple):
    """One position, without a batch axis, and what the module gave for it."""

    inputs: dict[str, Array]
    outputs: dict[str, Array]
    tolerance: float


def take_samples(call: Call, rows: int, layouts: Mapping[str, Layout]) -> list[Sample]:
    """The example, a position of zeros and ones, and one of fractions. Those that the method rejects are left out."""
    generator = torch.Generator().manual_seed(0)
    planes = {name: another_position(x) for name, x in call.examples.items()}
    fractions = {n: torch.rand(x.shape, generator=generator).to(x) for n, x in planes.items() if x.is_floating_point()}
    samples = []
    for position in (call.examples, planes, planes | fractions):
        results = call.attempt(call.repeated(rows, position), run := Substitutes({}))
        if isinstance(results, Exception) or any(x[0].isnan().any() for x in position.values()):
            continue
        try:
            outputs = {name: to_array(layout.batch_first(results[name], rows)[0]) for name, layout in layouts.items()}
        except RuntimeError:
            raise NetworkError("the method's results have other shapes than the network's outputs") from None
        inputs = {name: to_array(x[0]) for name, x in position.items()}
        samples.append(Sample(inputs, outputs, _HALF_TOLERANCE if run.half else _TOLERANCE))
    return samples


def check_agreement(network: NetworkLike, samples: list[Sample]) -> None:
    if differing := disagreements(network, samples, network.outputs):
        raise NetworkError(
            f"the network would not compute what the module does: {differing} differ on a sample position. Look for"
            " state that a call changes, for random numbers from outside PyTorch, or for code that acts otherwise"
            " in an export"
        )


def disagreements(network: NetworkLike, samples: list[Sample], outputs: Iterable[str]) -> list[str]:
    """Those outputs that the network does not compute as the module did."""
    answered = [(sample, result) for sample in samples if (result := _answer(network, sample.inputs))]

    def differs(name: str) -> bool:
        wrong = [(s, r) for s, r in answered if _apart(r[name], s.outputs[name], s.tolerance)]
        if len(wrong) == len(answered):
            return bool(wrong)
        # Ties decide integers, a pool fails a request with a NaN, and rounding decides a result that is at a step.
        return network.outputs[name].dtype == FLOAT and any(
            not np.isnan(result[name]).any() and not _at_a_step(network, sample, name, result[name])
            for sample, result in wrong
        )

    return list(filter(differs, outputs))


def _answer(network: NetworkLike, inputs: Mapping[str, Array]) -> dict[str, Array]:
    """Empty if a pool would fail the request, as for a cast out of range, which is no wrong answer."""
    try:
        return network.reference({name: inputs[name] for name in network.inputs})
    except RequestError:
        return {}


def _apart(actual: Array, expected: Array, tolerance: float) -> bool:
    if expected.dtype != FLOAT:
        return not np.array_equal(actual, expected)
    scale = np.abs(expected[np.abs(expected) < 1e4]).max(initial=1)  # without masked entries
    return not (np.isclose(actual, expected, tolerance, tolerance * scale) | np.isnan(expected)).all()


def _at_a_step(network: NetworkLike, sample: Sample, name: str, result: Array) -> bool:
    """Whether changes as small as the module's own rounding move the output, as they do where an argmax has a tie."""
    rng, size = np.random.default_rng(0), sample.tolerance / 20

    def nudged(x: Array) -> Array:
        return np.asarray(x * (1 + size * rng.uniform(-1, 1, x.shape)), FLOAT)

    for _ in range(_NUDGES):
        other = network._with_arrays({key: nudged(x) for key, x in network.weights.items()})
        inputs = {k: x + size * rng.random(x.shape, FLOAT) if x.dtype == FLOAT else x for k, x in sample.inputs.items()}
        if (answer := _answer(other, inputs)) and _apart(answer[name], result, sample.tolerance):
            return True
    return False
