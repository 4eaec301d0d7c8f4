"""A Network as the code behind its methods sees it. That code cannot import the class, whose module imports it."""

from collections.abc import Mapping
from typing import Protocol, Self

from clpool.network.arrays import Inputs
from clpool.network.graph import Array, Graph, TensorSpec
from clpool.network.load_options import LoadOptions
from clpool.network.symmetry import Symmetries


class NetworkLike(Protocol):
    description: str
    inputs: dict[str, TensorSpec]
    outputs: dict[str, TensorSpec]
    _graph: Graph
    _symmetries: Symmetries | None
    _load_options: LoadOptions

    @property
    def metadata(self) -> Mapping[str, object]: ...

    @property
    def weights(self) -> Mapping[str, Array]: ...

    def sample_inputs(self, rows: int) -> dict[str, Array]: ...

    def reference(self, inputs: Inputs) -> dict[str, Array]: ...

    def _with_arrays(self, weights: Mapping[str, Array]) -> Self: ...
