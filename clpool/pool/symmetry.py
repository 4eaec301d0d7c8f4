"""Turns a request's boards on the way in, and its results back on the way out."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from clpool.api.options import Symmetry, seeded
from clpool.api.result import Result
from clpool.errors import RequestError
from clpool.network.graph import FLOAT, Array
from clpool.network.network import Network
from clpool.network.symmetry import Symmetries, permute

Choices = Array | Literal["random", "all"]
"""An array has each position's place among the network's transforms."""


def read_symmetry(network: Network, symmetry: Symmetry, positions: int, seed: object) -> Choices:
    transforms = _symmetries(network).transforms
    rng = None if seed is None else seeded(seed)
    if isinstance(symmetry, str) and symmetry in ("all", "random"):
        return symmetry if symmetry == "all" or rng is None else rng.integers(len(transforms), size=positions)
    try:
        given = list(symmetry) if isinstance(symmetry, list | tuple | range) else np.ravel(symmetry).tolist()
        if len(given) in (1, positions) and not any(isinstance(t, bool) for t in given):
            return np.broadcast_to(np.array([transforms.index(t) for t in given], int), positions)
    except (TypeError, ValueError):
        pass
    raise RequestError(
        f'expected symmetry to be "random", "all", one of {list(transforms)}, or one of those for each position,'
        f" got {symmetry!r}"
    )


def copies_under(network: Network, choices: Choices) -> int:
    """How many rows each position becomes."""
    return len(_symmetries(network).transforms) if isinstance(choices, str) and choices == "all" else 1


def _symmetries(network: Network) -> Symmetries:
    if network._symmetries is None:
        raise RequestError("the network has no symmetries; declare them with Network.with_symmetries")
    return network._symmetries


class SymmetryTransform:
    """The transform of each row of one request. Under "all", each position becomes a run of `copies` rows."""

    def __init__(self, network: Network, choices: Choices, positions: int, rng: np.random.Generator) -> None:
        self._network = network
        self._symmetries = _symmetries(network)
        self.copies = copies_under(network, choices)
        self.choices: Array
        """For each row, a place among the network's transforms."""
        if not isinstance(choices, str):
            self.choices = choices
        elif choices == "all":
            self.choices = np.tile(np.arange(self.copies), positions)
        else:
            self.choices = rng.integers(len(self._symmetries.transforms), size=positions)

    def apply(self, arrays: Sequence[Array]) -> list[Array]:
        turned = []
        for name, array in zip(self._network.inputs, arrays, strict=True):
            if self.copies > 1:
                array = array.repeat(self.copies, axis=0)
            table = self._symmetries.inputs.get(name)
            turned.append(array if table is None else permute(array, table, self.choices))
        return turned

    def invert(self, result: Result) -> Result:
        for name, array in result.items():
            if (table := self._symmetries.outputs.get(name)) is not None:
                array = permute(array, table, self.choices)
            if self.copies > 1:
                runs = array.reshape(-1, self.copies, *array.shape[1:])
                array = _mean(runs) if array.dtype == FLOAT else runs[:, 0].copy()
            result[name] = array
        return result


def _mean(runs: Array) -> Array:
    """In float64, since a sum of masks such as finfo(float32).min overflows float32."""
    with np.errstate(all="ignore"):
        mean: Array = runs.mean(axis=1, dtype=np.float64).astype(FLOAT)
    if np.isnan(mean).any():
        raise RequestError('under symmetry="all", an output has no mean: the transforms give it opposite infinities')
    return mean
