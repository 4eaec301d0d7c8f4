"""Turns a request's boards on the way in, and its results back on the way out."""

from collections.abc import Sequence

import numpy as np

from clpool.api.options import Symmetry
from clpool.api.result import Result
from clpool.errors import RequestError
from clpool.network.graph import FLOAT, Array
from clpool.network.network import Network
from clpool.network.symmetry import permute


class SymmetryTransform:
    """The transform of each row of one request. Under "all", each position becomes a run of `copies` rows."""

    def __init__(
        self, network: Network, symmetry: Symmetry, positions: int, single: bool, rng: np.random.Generator
    ) -> None:
        if network._symmetries is None:
            raise RequestError("the network has no symmetries; declare them with Network.with_symmetries")
        self._network = network
        self._symmetries = network._symmetries
        self._single = single
        transforms = network._symmetries.transforms
        self.copies = 1
        self.choices: Array
        """For each row, a place among the network's transforms."""
        if isinstance(symmetry, str) and symmetry == "all":
            self.copies = len(transforms)
            self.choices = np.tile(np.arange(self.copies), positions)
        elif isinstance(symmetry, str) and symmetry == "random":
            self.choices = rng.integers(len(transforms), size=positions)
        else:
            given = list(symmetry) if isinstance(symmetry, list | tuple | range) else np.ravel(symmetry).tolist()
            if len(given) not in (1, positions) or any(isinstance(t, bool) or t not in transforms for t in given):
                raise RequestError(
                    f'expected symmetry to be "random", "all", one of {list(transforms)}, or one of those for each'
                    f" position, got {symmetry!r}"
                )
            self.choices = np.broadcast_to(np.array([transforms.index(t) for t in given], int), positions)

    @property
    def transforms(self) -> list[int]:
        """Each row's."""
        return [self._symmetries.transforms[choice] for choice in self.choices]

    def apply(self, arrays: Sequence[Array]) -> list[Array]:
        turned = []
        for (name, spec), array in zip(self._network.inputs.items(), arrays, strict=True):
            array = array.reshape(-1, *spec.shape)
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
            result[name] = array[0, ...] if self._single else array
        return result


def _mean(runs: Array) -> Array:
    """In float64, since a sum of masks such as finfo(float32).min overflows float32."""
    with np.errstate(all="ignore"):
        mean: Array = runs.mean(axis=1, dtype=np.float64).astype(FLOAT)
    if np.isnan(mean).any():
        raise RequestError('under symmetry="all", an output has no mean: the transforms give it opposite infinities')
    return mean
